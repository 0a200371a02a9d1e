"""TrialPack packs, for an adapter whose answer depends on whether something else can cross."""

from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._state.sender import attempt
from torchferry._util.objects import SCALARS


def crosses(value: object, route: Route) -> bool:
    return type(value) in SCALARS or attempt(route, is_only_a_question=True).crosses(value)


class TrialPack:
    """Tries the parts of `owner`, which is being reduced and so must not be entered again."""

    def __init__(self, owner: object, ctx: PackContext) -> None:
        self._owner, self._ctx = owner, ctx
        #: Whether anything tried so far refers to the owner.
        self.led_back = False

    def crosses(self, value: object) -> bool:
        if type(value) in SCALARS:
            return True
        plan = attempt(self._ctx.route, is_only_a_question=True)
        plan.substitutes = {**self._ctx.substitutes, id(self._owner): (tuple, ((self,),))}
        return plan.crosses(value)

    def __reduce__(self) -> Reduced:
        self.led_back = True
        return tuple, ()
