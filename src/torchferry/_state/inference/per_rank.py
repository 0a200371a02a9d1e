"""Finds the globals that a top level computes from the rank, such as `SEED = 42 + int(os.environ["RANK"])`.

A rank gets the caller's globals, but the caller's `SEED` would give every rank the same seed. Names do not show which
globals those are: `LORA["RANK"]` is not the rank, and `from torchferry import rank as me` is. So a rank *observes* on
which lines the top level really asks for the rank, and follows the answer from there through the later statements.

A fork of the caller runs no top level, and so would keep the caller's value. The caller could observe nothing, since
its top level has run already. It therefore *suspects* each statement that looks as if it may ask, and does not fork if
the launch reaches such a value. A wrong suspicion only costs the slower start, which then observes.
"""

import ast
import functools
import inspect
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import code_refs, edges, ownership, variables
from torchferry._pickling import names
from torchferry._state import main_script
from torchferry._state.inference import settings, sources
from torchferry._util import objects

VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
_ASKING = (_context.rank, _context.local_rank, _context.world_size, _context.device)
#: How libraries name the functions that tell the rank, and the attributes that hold it.
_FUNCTION = re.compile(r"(.*_)?(rank|world_size|main_process)|device")
_ATTRIBUTE = re.compile(r"(local|global)_rank|world_size|(local_)?process_index|num_processes|is_(local_)?main_process")
_CLASSES = ("Accelerator", "PartialState")
#: A source without any of these words cannot ask by itself.
_HINT = re.compile(r"(?i:rank)|WORLD_SIZE|world_size|process_index|_process|torchferry|Accelerator|PartialState")
#: The names under which a library may keep what it read as it was imported.
_KEPT_AS = frozenset({form for name in VARIABLES for each in (name, name.lower()) for form in (each, f"_{each}")})


def can_stay(value: object) -> bool:
    """Whether a rank may keep its own value of this kind. A model that was moved to the rank's device must not stay."""
    if isinstance(value, variables.CODE):
        return not isinstance(value, types.ModuleType)
    is_plain = variables.is_value(type(value)) or (type(value) is not dict and variables.is_plain(value))
    return is_plain or rng.is_generator(value)


class _Flow:
    """Follows the rank through one module's top level. `flows` has the other modules', and says what asks."""

    def __init__(self, module: str, flows: "_Flows") -> None:
        #: Such as "SEED", "Config.seed" and "train.__defaults__".
        self.derived: set[str] = set()
        #: The lines of the statements that depend on the rank.
        self.lines: set[int] = set()
        self._module, self._values, self._flows = module, objects.namespace(sys.modules.get(module)), flows
        #: The functions and classes, whose code depends on the rank only once it is called.
        self._definitions: dict[str, ast.AST] = {}
        #: The module and the name that each imported name comes from.
        self._imported: dict[str, tuple[str, ...]] = {}
        self._entered: set[tuple[str, str]] = set()
        self._is_inside = False

    def read(self) -> None:
        self._read(sources.top_level(self._module).statements, "", True)

    def carries(self, name: str, seen: set[tuple[int, str]]) -> bool:
        """Whether using this global gives something that depends on the rank."""
        if name in self.derived or (id(self), name) in seen:
            return name in self.derived
        seen.add((id(self), name))
        if name in self._imported:
            return self._flows[self._imported[name][0]].carries(self._imported[name][1], seen)
        return name in self._definitions and self._depends(self._definitions[name], seen)

    def _depends(self, node: ast.AST, seen: set[tuple[int, str]], prefix: str = "") -> bool:
        for name, attribute in _globals_read(node):
            if {prefix + name, f"{name}.{attribute}"} & self.derived or self.carries(name, seen):
                return True
            module = self._values.get(name)
            if type(module) is types.ModuleType and self._flows[module.__name__].carries(attribute, seen):
                return True
        return self._flows.asks(self._module, node, self._is_inside)

    def _read(self, statements: Iterable[ast.stmt], prefix: str, is_certain: bool) -> None:
        """`is_certain` says that the statements have run, so that what they assign no longer has its earlier value."""
        for node in statements:
            parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, _BLOCKS)]
            if isinstance(node, ast.ImportFrom):
                self._import(node)
            elif isinstance(node, sources.SCOPES) or isinstance(getattr(node, "value", None), ast.Lambda):
                self._define(node, prefix, is_certain)
            elif any(self._depends(part, set(), prefix) for part in parts):
                self.lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
                self.derived.update(prefix + name for name in sources.names_bound([node]))
                self.derived.update(self._changed_in_place(node))
                self._read_calls(parts)
            else:
                if is_certain and not isinstance(node, ast.AugAssign):
                    self.derived -= {prefix + name for name in sources.names_bound(parts)}
                self._read(_inner_statements(node), prefix, is_certain and isinstance(node, ast.With))

    def _read_calls(self, parts: Iterable[ast.AST]) -> None:
        """Follows the rank into the functions that a statement names, for the globals that they assign."""
        for name, _ in {each for part in parts for each in _globals_read(part)} - self._entered:
            self._entered.add((name, _))
            if isinstance(function := self._definitions.get(name), ast.FunctionDef):
                declared = {each for node in ast.walk(function) if isinstance(node, ast.Global) for each in node.names}
                before, is_inside, self._is_inside = self.derived.copy(), self._is_inside, True
                self._read(function.body if declared else (), "", False)
                self.derived, self._is_inside = before | (self.derived & declared), is_inside

    def _import(self, node: ast.ImportFrom) -> None:
        for name, (module, original) in sources.imports(node, self._values.get("__package__")).items():
            theirs = self._flows[module]
            everything = (*theirs.derived, *theirs._definitions, *theirs._imported)
            listed = {each: each for each in everything} if name == "*" else {name: original}
            self._imported.update({here: (module, there) for here, there in listed.items()})
            self.derived.update(here for here, there in listed.items() if there in theirs.derived)

    def _define(self, node: Any, prefix: str, is_certain: bool) -> None:
        function = getattr(node, "value", node)
        for name in sources.names_bound([node]):
            self._definitions[prefix + name] = function
            if any(self._depends(each, set()) for each in getattr(node, "decorator_list", ())):
                self.derived.add(prefix + name)
            if isinstance(node, ast.ClassDef):
                self._read(node.body, f"{prefix}{name}.", is_certain)
                continue
            for field, given in ("__defaults__", function.args.defaults), ("__kwdefaults__", function.args.kw_defaults):
                if any(self._depends(each, set()) for each in filter(None, given)):
                    self.derived.add(f"{prefix}{name}.{field}")

    def _changed_in_place(self, statement: ast.stmt) -> Iterator[str]:
        """Yields the `x` of `x.append(...)` and of `x[key] = ...`, and the `Config.x` of `Config.x = ...`."""
        for node in sources.same_scope([statement]):
            target = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
            is_changed = target is not node or isinstance(getattr(node, "ctx", None), ast.Store)
            if is_changed and isinstance(target, (ast.Attribute, ast.Subscript)) and isinstance(target.value, ast.Name):
                is_code = isinstance(self._values.get(target.value.id), variables.CODE)
                if not is_code or target is node:
                    yield ast.unparse(target) if is_code else target.value.id


_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _BLOCKS):
            yield from [child] if isinstance(child, ast.stmt) else _inner_statements(child)


@functools.lru_cache(1 << 14)
def _globals_read(node: ast.AST) -> set[tuple[str, str]]:
    """Returns each name that `node` reads and does not bind, with any attribute that it takes from that."""
    nodes = list(ast.walk(node))
    own = sources.local_names(nodes)
    attributes = {id(each.value): each.attr for each in nodes if isinstance(each, ast.Attribute)}
    read = (each for each in nodes if isinstance(each, ast.Name) and each.id not in own)
    return {(each.id, attributes.get(id(each), "")) for each in read}


class _Flows(dict[str, _Flow]):
    """Holds the flow through each of the user's modules, which it reads on first use."""

    def asks(self, module: str, node: ast.AST, is_inside: bool) -> bool:
        """Whether `node` itself asks for the rank. With `is_inside`, it is in a function that was called."""
        raise NotImplementedError

    def __missing__(self, module: str) -> _Flow:
        # It is entered before it is read, for modules that import one another.
        flow = self[module] = _Flow(module, self)
        if ownership.is_users(module):
            flow.read()
        return flow


# In a rank


class _Observed(_Flows):
    def __init__(self) -> None:
        #: The lines that have asked, each with its module and with whether it is inside a function.
        self.asking: set[tuple[str, bool, int]] = set()

    def asks(self, module: str, node: ast.AST, is_inside: bool) -> bool:
        parts = (each for each in ast.walk(node) if isinstance(each, ast.expr))
        return any((module, is_inside, each.lineno) in self.asking for each in parts)


def note_question(frames: Iterable[types.FrameType]) -> None:
    """Records that these frames, of a top level and of the user's code that it has called, are asking for the rank."""
    (observed := _context.process.state(_Observed)).clear()
    for frame in frames:
        is_inside = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        observed.asking.add((variables.Variable(frame.f_globals, "", None).module, is_inside, frame.f_lineno))


def depends_on_rank(module: str, line: int) -> bool:
    observed = _context.process.state(_Observed)
    return bool(observed.asking) and line in observed[module].lines


def is_own(module: str, qualname: str) -> bool:
    """Whether this rank has computed the variable from its rank, and the caller has not assigned it since."""
    process = _context.process
    if not (observed := process.state(_Observed)).asking or qualname not in observed[module].derived:
        return False
    assert process.parent is not None
    return bool(process.parent.ask(process.ancestors[0], _is_left_to_ranks, (module, qualname)))


# In the caller


def _is_left_to_ranks(module: str, qualname: str) -> bool:
    script, (owner, _, name) = main_script.current(starting=False), qualname.rpartition(".")
    if module == "__main__" and (script is None or qualname in script.rebound_by_script):
        return False
    try:
        holder = names.load(module, owner) if owner else vars(sys.modules[module])
        value = getattr(holder, name) if owner else holder[name]
    except (AttributeError, KeyError):
        return False
    if not can_stay(value) or (id(holder), name) in settings.Settings(script, starting=True).of_parent.rebound:
        return False
    logging.getLogger("torchferry").debug("Each rank computes its own %s.%s.", module, qualname)
    return True


class _Suspected(_Flows):
    def asks(self, module: str, node: ast.AST, is_inside: bool) -> bool:
        values = objects.namespace(sys.modules.get(module))
        return any(_looks_like_asking(each, values) for each in ast.walk(node))


def _looks_like_asking(node: ast.AST, values: dict[str, Any]) -> bool:
    if isinstance(node, ast.Name):
        return any(values.get(node.id) is each for each in _ASKING)
    if isinstance(node, ast.Attribute):
        return bool(_ATTRIBUTE.fullmatch(node.attr))
    if isinstance(node, ast.Call):
        name = sources.last_name(node.func)
        return name in _CLASSES or (not node.args and bool(_FUNCTION.fullmatch(name)))
    return isinstance(node, ast.Constant) and node.value in VARIABLES


def may_be_asked_by(function: types.FunctionType) -> bool:
    """Whether the function's result may depend on the rank, so that a rank must not get what the caller has cached."""
    flow = _context.process.state(_Suspected)[variables.Variable(function.__globals__, "", None).module]
    found = sources.definitions(function.__code__, sources.text_of(function.__code__.co_filename))
    return any(flow._depends(each, set()) for each in found) or bool(VARIABLES & code_refs.words(function.__code__))


def first_suspect(reached: Iterable[Any] | None) -> str | None:
    """Names a variable whose value a fork would have wrong.

    Args:
        reached: The functions and classes that the ranks can run. None stands for all, as later calls may bring any.
    """
    modules = [*ownership.user_modules(), *(["__main__"] if main_script.current(starting=False) else [])]
    if not any(_has_hint(str(ownership.source_file(sys.modules[name]))) for name in modules):
        return _in_libraries(len(sys.modules))
    suspected = _context.process.state(_Suspected)
    if reached is None:
        candidates = {(module, name) for module in modules for name in suspected[module].derived}
    else:
        candidates = {(each.module, each.qualname) for code in reached for each in _variables_of(code)}
        candidates = {(module, name) for module, name in candidates if name in suspected[module].derived}
    found = (f"{module}.{name}" for module, name in sorted(candidates) if _is_left_to_ranks(module, name))
    return next(found, "").removeprefix("__main__.") or _in_libraries(len(sys.modules))


@functools.lru_cache(4096)
def _has_hint(file: str) -> bool:
    return bool(_HINT.search(sources.text_of(file)))


def _variables_of(code: Any) -> list[variables.Variable]:
    if not ownership.is_user_code(code):
        return []
    if isinstance(code, type):
        return variables.of_class(code)
    used = [variables.Variable(values, name, None) for values, name in edges.globals_of(code).values()]
    return used + variables.of_function(code)


@functools.lru_cache(1)
def _in_libraries(module_count: int) -> str | None:
    """A library may read the rank as it is imported, as ultralytics does. Only a new import gives it the rank's.

    The answer holds for as long as the number of loaded modules stays the same.
    """
    for name, module in sys.modules.copy().items():
        values = objects.namespace(module)
        kept = [key for key in _KEPT_AS if key in values and type(values[key]) in objects.SCALARS]
        if kept and not ownership.is_users(name):
            (flow := _Flow(name, _Suspected())).read()
            if derived := flow.derived.intersection(kept):
                return f"{name}.{min(derived)}"
    return None
