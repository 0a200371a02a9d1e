"""Decides which of the variables that the sent code reaches go in the payload, and how.

Where the receiver makes a value itself, by an import or by running the script, the sender's is *offered*: it is sent
after the object if it can cross. A launch offers every such value, and the drop-ins only those that `settings` picks.
"""

import dataclasses
import functools
import importlib
import os
import types

from torchferry import _context
from torchferry._devices import rng
from torchferry._pickling import delivery, names, registry, settings, sources, unpack_context, variables
from torchferry._pickling.delivery import Root
from torchferry._pickling.namespaces import Namespaces
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, identity
from torchferry._pickling.variables import Key, Variable


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Puts a variable's value in place as it arrives."""

    variable: Variable
    action: Call

    def __reduce__(self) -> Reduced:
        return self.action.__reduce__()


Part = Assignment | Call


class SentRoots:
    """A pool's tasks use the same globals again and again. Only the first message has them, and a worker asks once."""

    def __init__(self) -> None:
        self.version = 0
        self.sent: set[Root] = set()
        #: What was sent, and must be sent again once its name is bound to something else.
        self.watched: dict[Key, Variable] = {}

    def refresh(self) -> None:
        if any(each.holder.get(each.name) is not each.value for each in list(self.watched.values())):  # type: ignore[union-attr]
            self.version, self.sent, self.watched = self.version + 1, set(), {}


class Offers:
    """Those of one crossing."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._names = ctx.state(names.Names)
        self._waiting: list[Part] = []
        #: The variables that have been dealt with.
        self.taken: set[Key] = set()
        #: For the drop-ins: the variables to judge once all the code is known, and that code.
        self._undecided: dict[Key, tuple[Variable, bool]] = {}
        self.worker_code: list[types.FunctionType] = []
        #: Whether the receiver is to see the sender's value of every variable.
        self.everything = ctx.route is Route.LAUNCH
        #: Whether the state of each root is left to `delivery.fetch`, after the first message.
        self.by_root = ctx.route is Route.MESSAGE
        #: The values that are sent if they can cross, and those of them that were found not to.
        self.offered: dict[Key, object] = {}
        self.left_out: set[Key] = set()
        #: For a launch: the variables that are not sent, and that a rank compares with its own instead.
        self.compared: dict[Key, Variable] = {}
        #: For a launch: the variables that each rank's top level computes from its rank.
        self.per_rank: list[Variable] = []
        #: For a launch: the objects that libraries hold as globals, by id, with the module and the name of each.
        self.of_libraries: dict[int, tuple[str, str]] = {}
        if ctx.route is Route.PROCESS:
            ctx.on_commit(functools.partial(settings.note_start, self._names.script))
            # The first task for a new worker tells the sender if a global can no longer cross.
            ctx.on_commit(_context.process.state(SentRoots).sent.clear)
        elif self.by_root:
            _context.process.state(SentRoots).refresh()

    def offer(self, variable: Variable, owner: object, *, once: bool = False) -> list[Part]:
        """Deals with a variable that the receiver has too. Returns what to send at once."""
        value = variable.value
        # A bare `object` is a sentinel: only its identity counts.
        if variable.key in self.taken or self._ctx.route.is_exchange or type(value) is object:
            return []
        script = self._names.script
        is_rebound = script is not None and variable.module == "__main__" and variable.qualname in script.rebound
        if variables.is_as_defined(variable) and not is_rebound:
            return []
        if not self.everything:
            self._undecided[variable.key] = settings.at_start(variable) if once else variable, once
            return []
        self.taken.add(variable.key)
        if not is_rebound and self._is_per_rank(variable):
            self.per_rank.append(variable)
            return []
        if not is_rebound and variables.is_decorated(variable):
            if type(value) in variables.METHODS:  # a compiled kernel differs by what it has compiled
                self.compared[variable.key] = variable
        elif variables.has_address(value):  # the receiver's own object holds one that is good there
            self.compared[variable.key] = variable
        elif variables.is_plain(value) and id(value) not in self.of_libraries:
            return [self.assignment(variable, owner)]  # ahead of the objects whose unpacking may read it
        else:
            self.put_aside(self.assignment(variable, owner), again=True)
        return []

    def _is_per_rank(self, variable: Variable) -> bool:
        """Whether it is a value such as `int(os.environ["RANK"])`, of which the caller's would be wrong in a rank."""
        value = variable.value
        is_simple = variables.is_plain(value) or registry.type_name(type(value)) == "torch.device"
        if not (is_simple or isinstance(value, variables.CODE) or rng.is_generator(value)) or type(value) is dict:
            return False
        is_derived = variable.qualname in _context.process.state(sources.PerRankNames)[variable.module]
        return is_derived and not self._ctx.state(_settings).was_rebound(variable)

    def assignment(
        self, variable: Variable, owner: object, sender: int | None = None, once: bool = False
    ) -> Assignment:
        is_sent_once = self._ctx.route is Route.MESSAGE and not (once or self.by_root)
        if is_sent_once and isinstance(variable.holder, dict) and delivery.is_replaceable(variable.value):
            _context.process.state(SentRoots).watched[variable.key] = variable
        if (place := self.of_libraries.get(id(variable.value))) is not None:
            return Assignment(variable, Call(_deliver_from_library, owner, variable.name, *place))
        sender = os.getpid() if sender is None else sender
        return Assignment(variable, Call(delivery.deliver, owner, variable.name, variable.value, sender, once))

    def offer_ambient(self) -> None:
        for source in registry.AMBIENT if self._ctx.route.starts else ():
            for number, value in enumerate(source(self._ctx)):
                if (key := (id(source), str(number))) not in self.left_out:
                    self.offered[key] = value
                    self._waiting.append(Call(identity, value))

    def put_aside(self, entry: Assignment, *, again: bool = False) -> None:
        variable = entry.variable
        if variable.key in self.left_out:
            reason = f"`{variable.name}` cannot cross. The worker has the value that its own import gives, if any."
            self._ctx.note(entry, "left-behind", reason, "pass it as an argument, to be told what is in the way")
            if again and not isinstance(variable.holder, types.FunctionType):
                self.compared[variable.key] = variable
        elif variable.key not in self.offered and (again or variable.key not in self.taken):
            self.offered[variable.key] = entry.action.args
            self._waiting.append(entry)

    def take_optional(self, *, all_code_is_known: bool = True) -> list[Part]:
        if self._undecided and all_code_is_known:
            self._decide()
        waiting, self._waiting = self._waiting, []
        return waiting

    def _decide(self) -> None:
        rule = self._ctx.state(_settings)
        rule.add_worker_code(self.worker_code)
        undecided, self._undecided, self.worker_code = self._undecided, {}, []
        for variable, once in undecided.values():
            self.taken.add(variable.key)
            owner = (
                self._ctx.state(Namespaces).of(variable.holder)
                if isinstance(variable.holder, dict)
                else variable.holder
            )
            if rule.is_workers_own(variable):
                self._waiting.append(Call(delivery.keep_own, owner, variable.name, os.getpid()))
            elif rule.was_changed(variable) and not variables.has_address(variable.value):
                self.put_aside(self.assignment(variable, owner, once=once), again=True)


def _settings(ctx: PackContext) -> settings.Settings:
    return settings.Settings(ctx.state(names.Names).script, starting=ctx.route.starts)


def _deliver_from_library(owner: object, name: str, module: str, attribute: str) -> None:
    """The global is the library's own object there too, once the library has been given the caller's state."""
    library = importlib.import_module(module)
    unpack_context.current().afterwards.append(
        lambda: delivery.deliver(owner, name, getattr(library, attribute), 0, False)
    )
