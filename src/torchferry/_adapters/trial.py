"""Packs a value on trial, for an adapter whose answer depends on whether something else can cross."""

from collections.abc import Mapping

from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._state.sender import attempt
from torchferry._util.objects import SCALARS


def crosses(value: object, route: Route, substitutes: Mapping[int, Reduced] = {}) -> bool:
    """Whether `value` can be packed for `route`. `substitutes` says what to pack in place of some objects, by id."""
    if type(value) in SCALARS:
        return True
    plan = attempt(route, is_only_a_question=True)
    plan.substitutes = dict(substitutes)
    return plan.crosses(value)


class TrialPack:
    """Tries whether parts of `owner` can cross. The owner is being reduced, so a trial must not enter it again."""

    def __init__(self, owner: object, ctx: PackContext) -> None:
        self._owner, self._ctx = owner, ctx
        #: Whether anything tried so far refers to the owner.
        self.led_back = False

    def crosses(self, value: object) -> bool:
        # The owner is packed as a tuple that holds this object, whose `__reduce__` then records the visit.
        return crosses(value, self._ctx.route, {**self._ctx.substitutes, id(self._owner): (tuple, ((self,),))})

    def __reduce__(self) -> Reduced:
        self.led_back = True
        return tuple, ()
