"""Packs a launch for ranks that are forks of the caller, and so have its objects already.

Nothing needs to be copied for a fork, and whatever pickling would lose or refuse is simply there. But some objects
belong to one process. A copy of a database connection must not be used, a held lock would never be released, a copy of
a temporary file would delete the caller's, and `torch.device("cuda:0")` must become the rank's own.

So the caller searches all that the launch can reach for objects with an adapter that forks need too, or with pickling
that the user has written. Only those are pickled, as for any worker, except that all their other parts are named by id.
The rank *renews* each of them: inside the old object if that is a plain instance, or else by putting a new one wherever
the old one is held. Most launches have no such object, and their payload is one id.
"""

import contextlib
import dataclasses
import functools
import gc
import io
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import caches
from torchferry._diagnosis.causes import CURED_BY_A_FORK
from torchferry._graph import code_refs, digest, edges, ownership, replacing, search
from torchferry._pickling import classes, lossy, packing, pickler, registry, unpack_context, unpacking
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._sending.inheriting import NotSafe
from torchferry._state import sender
from torchferry._state.inference import per_rank
from torchferry._util import collection, objects

_CODE = (type, types.FunctionType, types.ModuleType, caches.Cache)
#: What the checks in a rank look for among all its objects.
_LOOKED_FOR = (torch.nn.Module, torch.optim.lr_scheduler.LRScheduler)


class Reached:
    """All that a launch can reach. It does not enter the objects to renew, whose adapters say what counts of them."""

    def __init__(self, root: object, as_they_are: dict[int, object]) -> None:
        self.code: list[Any] = []
        self.renewed: dict[int, object] = {}
        #: What a rank has to do once it has the object.
        self.steps: list[Call] = []
        rule = functools.partial(_rule, self.code, self.renewed, self.steps, as_they_are)
        self.search = search.Search(rule, records_rows=False)
        #: The caller's own records of the launch. A rank empties them, or they would keep its GPU memory in use.
        self.records: list[object] = []
        self.listed: list[object] = []
        try:
            self.search.add([root])
            if self.renewed:  # a rank has to find all their holders, and a row may be one
                self.search.record_rows(lambda each: id(each) in self.renewed or replacing.is_immutable(each))
        except Refusal as refusal:
            raise NotSafe(f"they could not share an object: {refusal.reason.rstrip('.')}") from None

    def finish(self) -> None:
        """Lets go of what a rank does not need to find. Doing that in the rank would copy each page that has one."""
        self.listed = self.search.of_classes(lambda cls: issubclass(cls, _LOOKED_FOR))
        if not self.renewed:
            self.search.objects.clear()

    def check_holders(self) -> None:
        """Raises `NotSafe` if a rank could not put a renewed object in the place of the caller's."""
        replaced = {key for key, each in self.renewed.items() if not _is_plain_instance(type(each))}
        for holder in self.search.of_classes(digest.has_native_state) if replaced else ():
            if id(holder) not in self.renewed and replacing.is_stuck_in(holder, replaced):
                raise NotSafe(f"a {type(holder).__name__} holds an object that each rank needs its own of")

    def check_ranks(self, *, is_only_call: bool) -> None:
        """Raises `NotSafe` if a fork would have a value that each rank is to compute from its rank."""
        if name := per_rank.first_suspect(self.code if is_only_call else None):
            how = "Compute it inside the launched function"
            raise NotSafe(f"`{name}` is computed from the rank on import, which a fork does not repeat. {how}")


def _rule(
    code: list[Any], renewed: dict[int, object], steps: list[Call], as_they_are: dict[int, object], cls: type
) -> search.Parts | None:
    def of_code(obj: Any) -> list[object]:
        if cls is caches.Cache:
            if edges.remembered(obj) and per_rank.may_be_asked_by(obj.__wrapped__):
                steps.append(Call(operator.methodcaller("cache_clear"), obj))
            return list(edges.of_code(obj).values())
        if cls is types.FunctionType and (magic := code_refs.notebook_magic(obj)):
            raise NotSafe(f"only the notebook's own process can run `{magic}`")
        code.append(obj)
        return list((edges.with_code(cls) or search.nothing)(obj))

    def of_reference(reference: Any) -> list[object]:
        target = weakref.ref.__call__(reference)
        if ownership.is_user_code(reference.__callback__):  # it is the caller's clean-up, so the target must not die
            steps.append(Call(_hold, target))
        return [*gc.get_referents(reference), target]

    def unless_renewed(obj: object) -> list[object]:
        if id(obj) in as_they_are or not (is_tied and is_tied(obj)):
            return gc.get_referents(obj)
        renewed[id(obj)] = obj
        steps.append(Call(_note_renewed, id(obj), obj))
        return [cls]

    if issubclass(cls, _CODE):
        return None if issubclass(cls, types.ModuleType) else of_code
    if issubclass(cls, weakref.ref):
        return of_reference
    return unless_renewed if (is_tied := _test_for_renewal(cls)) else None


def _test_for_renewal(cls: type) -> Callable[[Any], bool] | None:
    """The user's own `__getstate__` may be there to leave a connection behind, which a fork cannot tell."""
    methods = (getattr(cls, name, None) for name in (*registry.PICKLE_METHODS, "__setstate__"))
    if registry.find_registered(cls) or any(
        type(m) is types.FunctionType and ownership.is_user_code(m) for m in methods
    ):
        return registry.every
    return adapter.in_forks if (adapter := registry.find_adapter(cls)) else None


class _ForkPickler(pickler.Pickler):
    def __init__(self, file: io.BytesIO, ctx: PackContext, reached: Reached) -> None:
        super().__init__(file, ctx)
        # The fork has what an object to renew holds. Any other object that the pickler meets, a reducer has just made.
        inside, usual = search.Search(lambda cls: None, reached.search.objects), self.reducer_override
        self._ctx, self._reached, self._inside = ctx, reached, inside

        def reduce(obj: Any) -> Reduced:
            if id(obj) not in reached.renewed:
                return usual(obj)
            inside.add([*gc.get_referents(obj), objects.namespace(obj)])
            if (reduced := usual(obj)) is NotImplemented:
                reduced = obj.__reduce_ex__(pickler.PROTOCOL)
            ctx.inherited[id(obj)] = obj
            is_named = isinstance(reduced, str)
            return (_inherited, (id(obj),)) if is_named else (_renew, (id(obj), *reduced[:2]), *reduced[2:])

        self.reducer_override = reduce  # type: ignore[method-assign]

    def persistent_id(self, obj: object) -> int | None:
        key, reached = id(obj), self._reached
        if key in self._inside.objects and key not in reached.search.objects:
            reached.search.add([obj])
        if key in reached.renewed or not (key in reached.search.objects or issubclass(type(obj), _CODE)):
            return None
        self._ctx.inherited[key] = obj
        return key


@dataclasses.dataclass
class _ForkAttempt(packing.Attempt):
    reached: Reached = dataclasses.field(kw_only=True)
    _steps_taken: int = 0

    def pickler(self, stream: io.BytesIO, ctx: PackContext, *, in_bulk: bool = True) -> Any:
        ctx.inherits_all = True
        return _ForkPickler(stream, ctx, self.reached)

    def take_optional(self, ctx: PackContext, *, is_last: bool) -> list[Any]:
        if not is_last:  # the rank first joins its group, which the objects of some libraries ask for
            return ctx.program.take_optional()
        steps, self._steps_taken = self.reached.steps[self._steps_taken :], len(self.reached.steps)
        return steps + ctx.program.take_optional()


def pack(obj: object, reached: Reached, as_they_are: dict[int, object], records: list[object]) -> packing.Payload:
    """Raises `NotSafe` if `obj` holds what forks would fight over, such as a connection."""
    usual = sender.attempt(Route.LAUNCH)
    for cls in objects.instances(type, reached.code):
        if objects.namespace(sys.modules.get(objects.module_of(cls))).get(cls.__name__) is not cls:
            classes.token_of(cls)  # so that its instances come back as instances of the caller's class
    while True:
        plan = _ForkAttempt(usual.route, usual.program, inline=True, reached=reached)
        ctx = plan.begin()
        try:
            ctx.inherited[id(reached)], reached.records = reached, records
            ctx.prelude["renewals"] = Call(_begin, id(reached))
            stream = plan.dump(obj, ctx)
            # An object whose own pickling loses its native state is whole only as the fork has it.
            losing = (note.obj for note in ctx.notes if note.code in lossy.codes(doubtful=True))
            if not (failed := {id(each): each for each in losing if id(each) in reached.renewed}):
                reached.check_holders()
                # These are flushed before the fork, or each rank would write what their buffers hold once more.
                files = reached.search.of_classes(lambda cls: io.IOBase.__base__ in cls.__mro__)
                ctx.inherited.update((id(file), file) for file in files)
                payload = packing.finish(ctx, stream)
                reached.finish()
                return payload
            ctx.close()
        except (packing.NoRoom, NotSafe):
            ctx.close()
            raise
        except Exception as error:
            ctx.close()
            tried = reached.renewed.copy()  # A trial may find more.
            if not (failed := {key: each for key, each in tried.items() if not _can_be_renewed(each, plan)}):
                raise NotSafe(f"an object could not be renewed for them: {error}") from None
        as_they_are.update(failed)
        reached = Reached(obj, as_they_are)


def _can_be_renewed(obj: object, plan: _ForkAttempt) -> bool:
    """If not, the fork's own copy is the best that there is, as it is for a generator or an unknown native handle."""
    with contextlib.closing(plan.begin(is_trial=True)) as ctx, packing.reducing(ctx):
        ctx.is_optional = True
        try:
            plan.pickler(io.BytesIO(), ctx).dump(obj)
        except Exception as error:
            if isinstance(error, Refusal) and error.code not in CURED_BY_A_FORK:
                raise NotSafe(f"they could not share a {type(obj).__name__}") from None
            return False
    return True


# In a rank


class _Renewals:
    def __init__(self) -> None:
        #: The new objects, by the ids of the old ones.
        self.new: dict[int, object] = {}
        #: What must never be freed: a finalizer would close what the caller, or the renewed object, still uses.
        self.held: list[object] = []


def _inherited(key: int) -> Any:
    return _context.process.state(unpacking.InheritedObjects)[key]


def _hold(obj: object) -> None:
    _context.process.state(_Renewals).held.append(obj)


def _begin(key: int) -> None:
    def finish() -> None:
        reached: Reached = _inherited(key)
        if new := _context.process.state(_Renewals).new:
            replacing.replace(reached.search.objects.values(), new)
        collection.keep_listed(reached.listed)
        _hold(reached.renewed)
        for record in (*reached.records, reached.search, reached):
            vars(record).clear()

    unpack_context.current().after_object = finish


def _renew(key: int, make: Callable[..., object], args: tuple[object, ...]) -> object:
    """A plain instance takes the class and the attributes of the new object, so that all its holders have that."""
    ctx = unpack_context.current()
    ctx.renewing = key
    old, new = _inherited(key), make(*args)
    ctx.renewing = None
    ctx.renewed |= {id(new): key, key: key}
    is_plain = _is_plain_instance(type(old)) and _is_plain_instance(type(new))
    if not is_plain or sys.getrefcount(new) > 2:  # something else knows the new one by its identity
        return new
    _context.process.state(_Renewals).held += new, objects.namespace(old)
    try:
        object.__setattr__(old, "__dict__", objects.namespace(new))
        object.__setattr__(old, "__class__", type(new))
    except (AttributeError, TypeError):  # a base class in C has the attributes, or the two are laid out differently
        return new
    return old


def _is_plain_instance(cls: type) -> bool:
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return bool(cls.__dictoffset__) and not (has_slots or objects.container_of(cls) or digest.has_native_state(cls))


def _note_renewed(key: int, new: object) -> None:
    if id(new) != key:
        _context.process.state(_Renewals).new[key] = new
