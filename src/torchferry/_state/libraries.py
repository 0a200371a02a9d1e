"""Gives a rank the caller's state where the payload cannot carry it: in libraries, and in values that cannot cross.

    caller: the slots to look at, in the payload ----> rank, which is a fresh import
            compares them with its own        <------- an outline of each slot, once its module is imported
            the edits, and a warning for the rest ---> applies them in place

The user's objects that a library holds go in the payload itself, so that a hook still shares its closure with the
launched function. A slot on which both sides agreed is not asked about again until it changes.
"""

import contextlib
import dataclasses
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchferry import _context
from torchferry._compat import import_hooks, python_pickling
from torchferry._graph import code_refs, ownership, variables
from torchferry._graph.referents import Referents
from torchferry._pickling import names, packing, registry, unpack_context, unpacking
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route
from torchferry._pickling.remote import RemoteRef
from torchferry._state import delivery, destination, fingerprints, reachable, sender, top_level
from torchferry._state.fingerprints import ATTRIBUTE, CONTENT, ELEMENT, ENTRY, Fingerprinter, Node, Outline
from torchferry._state.inference import library_variables, per_rank, settings
from torchferry._state.inference.library_variables import Absent, Evidence, Slot
from torchferry._state.namespaces import Namespaces
from torchferry._util import objects, user_warnings

_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Edit:
    #: The labels that lead from the slot's value to the part. Without any, the slot itself is meant.
    labels: tuple[str, ...]
    key: Any
    #: `Absent` removes the part.
    value: Any


@registry.adapter(f"{__name__}.Edit")
def reduce_edit(edit: Edit, ctx: PackContext) -> Reduced:
    if not edit.labels and type(edit.value) in variables.METHODS:
        # Under its name, the rank has the function that this one is to replace.
        wrappers = (each for each in (edit.value, *code_refs.code_inside(edit.value)) if hasattr(each, "__wrapped__"))
        ctx.state(names.Names).by_value.update(map(id, wrappers))
    return Edit, (edit.labels, edit.key, edit.value)


class _Described(dict[Slot, tuple[Node, Referents]]):
    """Caches the description of each slot of a library, with what shows that it still holds."""


def _describe(slot: Slot, unique: Iterable[int] = ()) -> tuple[Node, Mapping[int, object]]:
    """Also returns the user's objects in it. In the user's modules no instance is patched: it may be half native."""
    value, known = slot.read(), _context.process.state(_Described)
    if slot in known and known[slot][0].value is value and known[slot][1].are_unchanged():
        return known[slot][0], {}
    # A getter makes a new dictionary each time, which no cache can recognize. It is set whole, so it needs no parts.
    if slot.setter and type(value) is dict and objects.SCALARS.issuperset(map(type, [*value, *value.values()])):
        return Node(value, None, "", repr(value)), {}
    is_library = not (slot.setter or ownership.is_users(slot.module))
    fingerprinter = Fingerprinter(into_instances=is_library, unique={*unique})
    try:
        node = fingerprinter.describe(value)
    except fingerprints.TooLarge:
        fingerprinter = Fingerprinter(unique={*unique}, is_shallow=True)
        node = fingerprinter.describe(value)
    node.parts = None if slot.setter else node.parts
    if is_library and fingerprinter.opened is not None and not node.has_user_code:
        known[slot] = node, Referents(fingerprinter.opened)
    else:
        known.pop(slot, None)
    return node, fingerprinter.user_objects


class _Agreed(dict[tuple[Slot, bool], str]):
    """The digest with which each slot last needed no edit, in ranks that did or did not run the script's top level."""


class _Synchronized(dict[Slot, tuple[str, Evidence]]):
    """For ranks that stay up: the digest that each slot had when they last compared it."""


class _ImportedByEdits(dict[Slot, set[str]]):
    """The modules that each slot's last edits needed. The template imports them ahead of the next launch."""


class _Inherited(dict[Slot, Evidence]):
    """In a rank: the slots that the caller has edited, which the rank's own launches pass on."""


class Comparison:
    """Compares the caller's libraries with those of one launch's ranks, and answers each rank with edits."""

    def __init__(self, ctx: PackContext) -> None:
        self._runs_script = ctx.state(Namespaces).script is not None
        self._receivers = destination.current() or destination.Destination()
        # What agrees with a fresh import may still differ from what a fork has inherited.
        self._agreed = _Agreed() if self._receivers.has_forks else _context.process.state(_Agreed)
        self._synchronized, self._are_fresh = self._receivers.state(_Synchronized), not self._receivers.has_running
        self._evidence: dict[Slot, Evidence] = {}
        self._warned: set[str] = set()
        self._modules = ctx.modules
        #: The ids of the values that are sure to differ from a rank's, whatever their outlines say.
        self._different: set[int] = set()
        self.user_objects: dict[int, object] = {}
        of_libraries = ctx.state(reachable.Reach).of_libraries
        self._found = found = library_variables.find()
        earlier = {slot: evidence for slot, (_, evidence) in self._synchronized.items()}
        for slot, evidence in {**earlier, **_context.process.state(_Inherited), **found.slots}.items():
            node = self._add(slot, evidence)
            if not (evidence is Evidence.NEARBY or slot.owner or node.parts is None or registry.find(type(node.value))):
                of_libraries.setdefault(id(node.value), (slot.module, slot.name))

    def _add(self, slot: Slot, evidence: Evidence) -> Node:
        node, user_objects = _describe(slot, self._different)
        # The rest have names in modules, which a rank imports only if it turns out to need them.
        shared = {key: obj for key, obj in user_objects.items() if not (_has_a_name(obj) and _is_importable(obj))}
        shared = {} if ownership.is_users(slot.module) else shared
        self.user_objects.update(shared)
        # What new ranks have, and what the running ones do.
        agreed = self._agreed.get((slot, self._runs_script))
        digests = [agreed] if self._receivers.has_new else []
        if self._receivers.has_running:
            digests.append(self._synchronized.get(slot, [agreed])[0])
        if slot in self._synchronized and not node.has_user_code:  # it may have held a patch that is now undone
            evidence = max(evidence, Evidence.NAMED)
        if (shared or set(digests) != {node.digest}) and (evidence > Evidence.NEARBY or node.has_user_code):
            self._evidence[slot] = evidence
            self._modules.update(_context.process.state(_ImportedByEdits).get(slot, ()))
        return node

    def commit(self, ctx: PackContext) -> None:
        """Settles what to compare. It must wait until the variables that the payload itself carries are known."""
        reached = ctx.state(reachable.Reach)
        rule = settings.Settings(ctx.state(Namespaces).script, starting=True)
        compared = {} if ctx.inherited else reached.compared  # a fork has the caller's own
        for variable in compared.values():
            # What the caller has done to a generator or to a native object does not show in its outline.
            if type(variable.value) not in variables.METHODS and rule.was_changed(variable):
                self._different.add(id(variable.value))
            self._add(Slot(variable.module, variable.qualname.rpartition(".")[0], variable.name), Evidence.WRITTEN)
        unsent = sorted(ownership.user_modules().keys() - reached.whole_modules)
        ctx.prelude["comparison"] = Call(_RankSide, ctx.leave(self), [*self._evidence], unsent, reached.imports_by_name)

    def edits_for(self, outlines: Mapping[Slot, Outline], arrived: Iterable[int]) -> dict[Slot, tuple[Evidence, bytes]]:
        """The packed edits for the slots that differ in a rank. `arrived` has the ids of the user's objects there."""
        substitutes = {key: (_find_user_object, (key,)) for key in arrived}
        # The rank's top level may have made an equal hook, but the payload's objects refer to the one that was sent.
        unique = {key for key in substitutes if not _has_a_name(self.user_objects[key])} | self._different
        packed, lost = {}, []
        for slot, theirs in outlines.items():
            node, evidence = _describe(slot, unique)[0], self._evidence[slot]
            edits = list(_differences(node, theirs, (), evidence))
            if not ownership.is_users(slot.module):
                edits = [edit for edit in edits if not _is_from_an_import(slot, edit, self._found)]
            if edits or not self._are_fresh:
                self._synchronized[slot] = node.digest, evidence
                if edits:  # It may have agreed until this rank imported one of the user's modules.
                    self._agreed.pop((slot, self._runs_script), None)
            else:
                self._agreed[slot, self._runs_script] = node.digest
            if not edits:
                continue
            plan = dataclasses.replace(sender.with_script(Route.CALL, None), substitutes=substitutes)
            failed = [edit for edit in edits if variables.has_address(edit.value) or not plan.crosses(edit)]
            lost += [_path(slot, node, edit) for edit in failed if not _is_private(edit)]
            # Removing the rank's own version of what cannot be sent would leave it with neither.
            kept = [e for e in edits if not any(e is f for f in failed) and not (failed and e.value is Absent)]
            with contextlib.closing(packing.pack(kept, plan)) as payload:
                packed[slot] = evidence, payload.data
                _context.process.state(_ImportedByEdits)[slot] = payload.ctx.modules
        if packed:
            logging.getLogger("torchferry").debug("A rank gets the caller's %s.", ", ".join(map(str, packed)))
        self.warn(lost)
        return packed

    def warn(self, lost: list[str]) -> None:
        if new := [path for path in lost if path not in self._warned]:
            self._warned.update(new)
            more = f" and {len(new) - _NAMED} more" if len(new) > _NAMED else ""
            listed = ", ".join(f"`{path}`" for path in new[:_NAMED]) + more
            user_warnings.warn(
                f"torchferry cannot send {listed}, so the ranks have what a fresh import gives there, and not the "
                "caller's value. Set it inside the launched function, or ask torchferry.explain what is in the way."
            )


def first_patch() -> str | None:
    """Names a library's variable that holds the user's code, or a function that the program has put there."""
    for slot, evidence in library_variables.find().slots.items():
        node = _describe(slot)[0]
        if not ownership.is_users(slot.module) and (
            node.has_user_code or (evidence is Evidence.WRITTEN and callable(node.value))
        ):
            return str(slot)
    return None


def note_forks(receivers: destination.Destination) -> None:
    """Records the libraries' state as ranks that stay up have inherited it, so that later calls send what changes."""
    receivers.has_forks = True
    for slot, evidence in library_variables.find().slots.items():
        receivers.state(_Synchronized)[slot] = _describe(slot)[0].digest, evidence


def _has_a_name(obj: Any) -> bool:
    is_code = isinstance(obj, (type, types.FunctionType))
    return is_code and names.holds(sys.modules.get(objects.module_of(obj)), obj.__qualname__, obj)


def _is_importable(obj: object) -> bool:
    return objects.module_of(obj) not in ownership.MAIN_NAMES and ownership.is_users(objects.module_of(obj))


def _is_from_an_import(slot: Slot, edit: Edit, found: library_variables.Findings) -> bool:
    """Whether it is an entry that another library has made for its own classes, which the user's source never names."""
    parts = [*variables.nearest(edit.key), *variables.nearest(edit.value)]
    if not edit.labels or edit.value is Absent or any(map(ownership.is_user_code, parts)):
        return False
    code = [part for part in parts if isinstance(part, (type, types.FunctionType))]
    foreign = [each for each in code if objects.package_of(each) != slot.module.partition(".")[0]]
    is_named = any(each.__name__ in words for each in foreign for words in found.words.get(slot, {}).values())
    return slot in found.words and bool(foreign) and not is_named


def _differences(node: Node, theirs: Outline | None, labels: tuple[str, ...], evidence: Evidence) -> Iterator[Edit]:
    kind, digest, parts = theirs or ("", "", None)
    if digest == node.digest:
        return
    if node.parts is None or parts is None or kind != node.kind:
        if _is_users_doing(node, evidence):
            yield Edit(labels, node.key, node.value)
        return
    for label in parts.keys() - node.parts.keys() if evidence > Evidence.NEARBY else ():
        yield Edit((*labels, label), None, Absent)
    for label, part in node.parts.items():
        yield from _differences(part, parts.get(label), (*labels, label), evidence)


def _is_users_doing(node: Node, evidence: Evidence) -> bool:
    if node.has_user_code or evidence is Evidence.NEARBY:
        return node.has_user_code
    if issubclass(type(node.value), types.ModuleType):  # a library's note of what it has imported
        return False
    closures = (part for part in variables.nearest(node.value) if type(part) is types.FunctionType and part.__closure__)
    return evidence is Evidence.WRITTEN or all(map(_has_a_name, closures))


def _is_private(edit: Edit) -> bool:
    return bool(edit.labels) and edit.labels[-1].startswith(f"{ATTRIBUTE}_") and not ownership.is_user_code(edit.value)


def _path(slot: Slot, node: Node, edit: Edit) -> str:
    path = str(slot)
    for label in edit.labels:
        node = (node.parts or {})[label]
        shown = repr(node.key) if variables.is_constant(node.key) else getattr(node.key, "__name__", "...")
        path += label if label[0] == ATTRIBUTE else ".get()" if label == CONTENT else f"[{shown}]"
    return path


def _offer(ctx: PackContext) -> list[object]:
    if ctx.route is not Route.LAUNCH or ctx.inherits_all:
        return []
    comparison = Comparison(ctx)
    ctx.on_commit(functools.partial(comparison.commit, ctx))
    return [Call(_keep_user_object, key, obj) for key, obj in comparison.user_objects.items()]


registry.AMBIENT.append(_offer)


class _UserObjects(dict[int, object]):
    """In a rank: the user's objects that the caller's libraries hold, by their ids there."""


def _keep_user_object(key: int, obj: object) -> None:
    _context.process.state(_UserObjects)[key] = obj


def _find_user_object(key: int) -> object:
    return _context.process.state(_UserObjects)[key]


class _Originals(dict[Slot, object]):
    """Remembers, in a rank, what each slot held before its first edit."""


class _Watch:
    #: Removes the import hook of the last payload.
    stop: Callable[[], object] = bool


def _imported(modules: Iterable[str]) -> set[str]:
    """In a fork, going through the thousands of names in `sys.modules` would copy as many pages of memory."""
    return {name for name in modules if name in sys.modules}


class _RankSide:
    """Making one has the payload that is being unpacked compare `slots` with the caller's.

    Args:
        modules: The user's modules whose state the payload does not have. It is fetched for those that an edit imports,
            and for those that the rank imports later.
        imports_by_name: Whether the code computes names of modules, and so may also use those that are here already.
    """

    def __init__(self, caller: RemoteRef, slots: list[Slot], modules: list[str], imports_by_name: bool) -> None:
        self._caller, self._slots = caller, set(slots)
        self._modules, self._imports_by_name = set(modules), imports_by_name
        self._from_edits: set[str] = set()
        self._watched: set[str] = set()
        self._compared: set[Slot] = set()
        top_level.guard_libraries(self._restoring)
        delivery.become_rank()
        _context.process.state(_Watch).stop()
        _context.process.state(_UserObjects).clear()
        ctx = unpack_context.current()
        ctx.before_object, ctx.after_object = self.start, self.watch

    def start(self) -> None:
        """Libraries come first, since rebuilding an object may look in a registry."""
        before = _imported(self._modules)
        self.compare([slot for slot in self._slots if not ownership.is_users(slot.module)])
        self._from_edits = _imported(self._modules) - before

    def watch(self) -> None:
        """Catches up now, and again whenever the rank's code imports a module that is still to do."""
        if not self._imports_by_name:
            self._modules -= _imported(self._modules) - self._from_edits
        self._catch_up()
        paths = [name.split(".") for name in {*self._modules, *(slot.module for slot in self._slots)}]
        packages = {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}
        self._watched = packages - _imported(packages)
        if self._watched:
            _context.process.state(_Watch).stop = import_hooks.watch(self._watched, self._catch_up)

    def _catch_up(self, finished: str = "") -> None:
        # A package that is still running its top level has yet to fill its registries.
        specs = (objects.namespace(sys.modules.get(name)).get("__spec__") for name in self._watched - {finished})
        if not any(map(python_pickling.is_being_imported, specs)):
            self.compare(list(self._slots))
            for name in sorted(_imported(self._modules)):
                self._modules.discard(name)
                delivery.fetch(delivery.Root(name, ""), 0, self._caller.key[:1])

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """Compares again what the import of a user's module has set, since the caller may have changed that later."""
        before = {slot: _describe(slot)[0].digest for slot in self._compared if not ownership.is_users(slot.module)}
        yield
        self.compare([slot for slot, digest in before.items() if _describe(slot)[0].digest != digest])

    def compare(self, slots: list[Slot]) -> None:
        ready = [slot for slot in sorted(slots) if slot.module in sys.modules]
        self._slots.difference_update(ready)
        stay = {slot: per_rank.own_parts(slot.module, f"{slot.owner}.{slot.name}".lstrip(".")) for slot in ready}
        outlines = {slot: _describe(slot)[0].outline() for slot in ready if [] not in stay[slot]}
        if not outlines:
            return
        arrived = _context.process.state(_UserObjects)
        for slot, (evidence, data) in self._caller.call(Comparison.edits_for, outlines, list(arrived)).items():
            try:
                edits = unpacking.unpack(memoryview(data))
                own = _describe(slot)[0]  # anew, since another slot that shares a part with it may have been edited
                for edit in edits:
                    if not any(len(keys) == len(edit.labels) and keys[-1] == edit.key for keys in stay[slot]):
                        _apply(slot, own, edit)
            except Exception:
                self._caller.call(Comparison.warn, [str(slot)])
            if not ownership.is_users(slot.module):
                _context.process.state(_Inherited)[slot] = evidence
        self._compared.update(outlines)


def _apply(slot: Slot, root: Node, edit: Edit) -> None:
    holder, own = root, root
    for label in edit.labels:
        holder, own = own, (own.parts or {}).get(label) or Node(Absent, None, "", "")
    value, obj, how = edit.value, holder.value, edit.labels[-1][0] if edit.labels else ""
    base = objects.container_of(type(obj))
    is_removal, is_there = value is Absent, own.value is not Absent
    if (is_removal and not is_there) or (how == ELEMENT and is_there and not is_removal):
        return  # it is done already
    if type(own.value) is type(value) and type(value) in (dict, list, set) and not slot.setter:
        objects.fill(own.value, value, objects.contents(value))  # other modules may have imported the container
    elif not edit.labels:
        original = _context.process.state(_Originals).setdefault(slot, own.value)
        # A library's own function comes by name, and so arrives as the patch that the caller has since undone.
        slot.write(original if value is own.value and callable(value) else value)
    elif how == CONTENT:
        obj.set(value)
    elif how == ATTRIBUTE and is_removal:
        fingerprints.namespace(obj).pop(own.key, None)
    elif how == ATTRIBUTE:
        (setattr if isinstance(obj, threading.local) else objects.put)(obj, edit.key, value)
    elif how == ENTRY:
        base.__delitem__(obj, own.key) if is_removal else base.__setitem__(obj, edit.key, value)
    elif base is set:
        set.discard(obj, own.value) if is_removal else set.add(obj, value)
    elif is_removal:
        base.__delitem__(obj, next(at for at, each in enumerate(objects.contents(obj)) if each is own.value))
    else:
        base.insert(obj, edit.key, value)
