"""Decides which of the variables that the sent code reaches go in the payload, and how.

Where the receiver makes a value itself, by an import or by running the script, the sender's is *offered*: it is sent
after the object if it can cross. A launch offers every such value, and the drop-ins only those that `settings` picks.
"""

import ctypes
import dataclasses
import functools
import importlib
import os
import sys
import types
from typing import Any

from torchferry import _context
from torchferry._compat import caches
from torchferry._graph import digest, edges, fields, ownership, variables
from torchferry._graph.variables import Key, Variable
from torchferry._pickling import names, registry, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, identity
from torchferry._state import definitions, delivery, destination
from torchferry._state.delivery import Root
from torchferry._state.inference import mentions, per_rank, rank_flow, settings
from torchferry._state.namespaces import Namespace, Namespaces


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
    """Collects the user's globals for one payload, and decides which of them must arrive and which may be left out."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._spaces = ctx.state(Namespaces)
        self._waiting: list[Part] = []
        #: For a launch: the functions and classes that a rank defines itself, and has yet to be told to check.
        self._defined: list[Variable] = []
        #: The variables that have been dealt with.
        self.taken: set[Key] = set()
        #: For the drop-ins: the variables to judge once all the code is known, and that code.
        self._undecided: dict[Key, tuple[Variable, bool]] = {}
        self.worker_code: list[types.FunctionType] = []
        #: Whether the receiver is to see the sender's value of every variable.
        self.everything = ctx.route is Route.LAUNCH
        #: Whether the state of each root is left to `delivery.fetch`, after the first message.
        self.by_root = ctx.route is Route.MESSAGE
        #: For a launch: the variables that are not sent, and that a rank compares with its own instead.
        self.compared: dict[Key, Variable] = {}
        #: For a launch: the objects that libraries hold as globals, by id, with the module and the name of each.
        self.of_libraries: dict[int, tuple[str, str]] = {}
        if ctx.route is Route.PROCESS:
            ctx.on_commit(functools.partial(settings.note_start, self._spaces.script))
            # The first task for a new worker tells the sender if a global can no longer cross.
            ctx.on_commit(_context.process.state(SentRoots).sent.clear)
        elif self.by_root:
            _context.process.state(SentRoots).refresh()

    def offer(self, variable: Variable, owner: object, *, once: bool = False) -> list[Part]:
        """Deals with a variable that the receiver has too. Returns what to send at once."""
        value = variable.value
        if variable.key in self.taken or self._ctx.route.is_exchange or self._defines_sentinel(variable):
            return []
        script = self._spaces.script
        is_rebound = script is not None and variable.module == "__main__" and variable.qualname in script.rebound
        if variables.is_as_defined(variable) and not is_rebound:
            if self.everything:
                self.taken.add(variable.key)
                self._defined.append(variable)
            return []
        if not self.everything:
            self._undecided[variable.key] = settings.at_start(variable) if once else variable, once
            return []
        self.taken.add(variable.key)
        is_data = not issubclass(type(value), variables.CODE)  # Most globals are code, which is not worth searching.
        if not (is_rebound or variable.field) and variables.is_decorated(variable):
            if type(value) in variables.METHODS:  # a compiled kernel differs by what it has compiled
                self.compared[variable.key] = variable
        elif is_data and variables.has_address(value):  # the receiver's own object holds one that is good there
            self.compared[variable.key] = variable
        elif is_data and variables.is_plain(value) and id(value) not in self.of_libraries:
            return [self.assignment(variable, owner)]  # ahead of the objects whose unpacking may read it
        else:
            self.put_aside(self.assignment(variable, owner), again=True)
        return []

    def take_checks(self) -> list[Part]:
        defined, self._defined = self._defined, []
        return [definitions.checked_together(defined)] if defined else []

    def _defines_sentinel(self, variable: Variable) -> bool:
        """Only the identity of a bare `object` counts, so the receiver keeps its own. Another name for it is sent."""
        if type(variable.value) is not object:
            return False
        place = self._ctx.state(names.Names).as_global(variable.value) if self.everything else None
        return place is None or (id(vars(sys.modules[place[0]])), place[1]) == variable.key

    def offer_cache(self, cached: Any) -> bool:
        """A function behind `lru_cache` may hand out settings that the caller has changed since."""
        entries, receivers = list(edges.remembered(cached).values()), destination.current()
        # Ranks that stay up have filled theirs. The caller's `cache_clear()` leaves no trace but an empty cache.
        is_used_there = receivers is not None and receivers.has_running and ownership.is_user_code(cached.__wrapped__)
        is_cleared = is_used_there and mentions.is_cleared(getattr(cached, "__name__", ""))
        if not (self.everything and (entries or is_cleared)):
            return False
        results = [result for _, _, result in entries]
        # Such a function often loads a library or opens a handle, which the worker does for itself on its first call.
        if is_sent := not (per_rank.may_be_asked_by(cached.__wrapped__) or any(map(_is_process_bound, results))):
            variable = Variable(cached.__wrapped__, "<cache>", results)
            self.put_aside(Assignment(variable, Call(_fill_cache, cached, entries, is_cleared)))
        return is_sent

    def assignment(self, variable: Variable, owner: object, *, replaces: bool = True, once: bool = False) -> Assignment:
        """With `replaces`, the value is to take the place of one that the receiver has made itself."""
        is_sent_once = self._ctx.route is Route.MESSAGE and not (once or self.by_root)
        if is_sent_once and isinstance(variable.holder, dict) and delivery.is_replaceable(variable.value):
            _context.process.state(SentRoots).watched[variable.key] = variable
        if (place := self.of_libraries.get(id(variable.value))) is not None:
            return Assignment(variable, Call(_deliver_from_library, owner, variable.name, *place))
        sender = os.getpid() if replaces else 0
        # A function that the top level has called may have made a global that the top level itself does not bind.
        is_made_there = replaces or (isinstance(owner, Namespace) and owner.is_made_there)
        is_doubtful = self.everything and is_made_there and not issubclass(type(variable.value), types.ModuleType)
        deliver = _deliver_unless_per_rank if is_doubtful else delivery.deliver
        return Assignment(variable, Call(deliver, owner, variable.name, variable.value, sender, once))

    def offer_library_state(self) -> None:
        for source in registry.AMBIENT if self._ctx.route.starts else ():
            for number, value in enumerate(source(self._ctx)):
                if (key := (id(source), str(number))) not in self._ctx.left_out:
                    self._ctx.offered[key] = value
                    self._waiting.append(Call(identity, value))

    def put_aside(self, entry: Assignment, *, again: bool = False) -> None:
        variable = entry.variable
        if variable.key in self._ctx.left_out:
            reason = f"`{variable.name}` cannot cross. The worker has the value that its own import gives, if any."
            self._ctx.note(entry, "left-behind", reason, "pass it as an argument, to be told what is in the way")
            if again and not isinstance(variable.holder, types.FunctionType):
                self.compared[variable.key] = variable
        elif variable.key not in self._ctx.offered and (again or variable.key not in self.taken):
            self._ctx.offered[variable.key] = entry.action.args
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
            owner = self._spaces.of(variable.holder) if isinstance(variable.holder, dict) else variable.holder
            if rule.is_workers_own(variable):
                self._waiting.append(Call(delivery.keep_own, owner, variable.name, os.getpid()))
            elif rule.was_changed(variable) and not variables.has_address(variable.value):
                self.put_aside(self.assignment(variable, owner, once=once), again=True)


def _settings(ctx: PackContext) -> settings.Settings:
    return settings.Settings(ctx.state(Namespaces).script, starting=ctx.route.starts)


def _deliver_unless_per_rank(owner: Any, name: str, value: object, sender: int, once: bool) -> None:
    """The caller's `int(os.environ["RANK"])` would be wrong here. Only this rank has seen which values those are."""
    variable = Variable(vars(owner) if isinstance(owner, types.ModuleType) else owner, name, value)
    if [] in (parts := per_rank.own_parts(variable.module, variable.qualname)):
        return
    own = fields.defaults(owner).get(variable.field) if variable.field else vars(owner).get(name)
    # A class's attributes and a function's defaults arrive as variables of their own.
    for keys in () if issubclass(type(value), variables.CODE) else parts:
        rank_flow.put(value, keys, rank_flow.find(own, keys))
    if not variable.field:
        return delivery.deliver(owner, name, value, sender, once)
    fields.set_default(owner, variable.field, value)
    # Rebuilding takes milliseconds, and nearly every default is the same in all processes.
    if own is not value and "pydantic" in sys.modules and (digest.of(own) or object()) != digest.of(value):
        fields.rebuild_validators(owner)


def _is_process_bound(result: object) -> bool:
    return isinstance(result, ctypes.CDLL) or variables.has_address(result)


def _fill_cache(cached: Any, entries: list[caches.Entry], is_cleared: bool) -> None:
    """Fills the cache once all has arrived. The arguments of the calls cannot be hashed until they are whole."""
    if is_cleared:
        cached.cache_clear()
    unpack_context.current().afterwards.insert(0, functools.partial(caches.fill, cached, entries))


def _deliver_from_library(owner: object, name: str, module: str, attribute: str) -> None:
    """The global is the library's own object there too, once the library has been given the caller's state."""
    library = importlib.import_module(module)
    unpack_context.current().afterwards.append(lambda: delivery.deliver(owner, name, getattr(library, attribute)))
