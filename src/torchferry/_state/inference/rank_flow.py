"""Follows the rank through a module's top level, from the expressions that ask for it to the values made from those.

Those values are named by dotted *paths*: "SEED" for a global, "Config.seed" for a class attribute, and "CONFIG.rank"
for one entry of a dictionary or one attribute of an object. Taking all of `CONFIG` for the rank's would not do, since
its other entries, such as a random split or what the guarded block has set, must still be the caller's.

`per_rank` says which expressions ask, and what becomes of the values.
"""

import argparse
import ast
import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry._graph import edges, fields, ownership, variables
from torchferry._state.inference import sources
from torchferry._util import objects

#: What `find` returns for a path that leads nowhere.
MISSING = object()
#: Calling one of these classes stores each keyword, and computes nothing from it.
_RECORDS = (dict, types.SimpleNamespace, argparse.Namespace)


def find(root: Any, path: Iterable[str]) -> Any:
    """Returns the entry or the attribute that the keys of `path` lead to. None of the objects' own code runs."""
    for key in path:
        parts = {} if root is MISSING else edges.of(root)
        parts |= fields.defaults(root) if issubclass(type(root), type) else {}
        root = parts.get((key,), parts.get(key, MISSING))
    return root


def put(root: Any, path: list[str], value: object) -> None:
    """Replaces what `find` returns."""
    holder, key = find(root, path[:-1]), path[-1]
    edges.assign(holder, (key,) if (key,) in edges.items(holder) else key, value)


class Flow:
    """Follows the rank through one module's top level. `flows` has the other modules', and says what asks."""

    def __init__(self, module: str, flows: "Flows") -> None:
        #: The paths of the values that depend on the rank, such as "SEED" and "train.__defaults__".
        self.derived: set[str] = set()
        #: The lines of the statements that depend on the rank.
        self.lines: set[int] = set()
        #: The environment variables that are given a value which depends on the rank.
        self.environment: set[str] = set()
        self._module, self._values, self._flows = module, objects.namespace(sys.modules.get(module)), flows
        #: The functions and classes, whose code depends on the rank only once it is called.
        self._definitions: dict[str, ast.AST] = {}
        #: The module and the name that each imported name comes from.
        self._imported: dict[str, tuple[str, ...]] = {}
        self._entered: set[tuple[str, str]] = set()
        self._is_inside = False

    def read(self) -> None:
        self._read(sources.top_level(self._module).statements, "", True)

    def below(self, path: str) -> list[str]:
        """Returns `path` if it depends on the rank, and the paths of its parts that do."""
        return sorted(each for each in self.derived if f"{each}.".startswith(f"{path}."))

    @functools.cached_property
    def carriers(self) -> set[str]:
        """The globals through which another module can get something that depends on the rank."""
        names = {*(path.partition(".")[0] for path in self.derived), *self._definitions, *self._imported}
        return {name for name in names if self._carries(name, "", set())}

    def value_at(self, path: str) -> Any:
        name, *keys = path.split(".")
        return find(self._values.get(name, MISSING), keys)

    def _carries(self, name: str, key: str, seen: set[tuple[int, str]]) -> bool:
        """Whether using this global, or with a `key` only that part of it, gives something that depends on the rank."""
        if name in self.derived or self.below(f"{name}.{key}"):
            return True
        if self.below(name) and self.value_at(f"{name}.{key}") is MISSING:  # It is used whole, or through a method.
            return not isinstance(self._values.get(name), types.ModuleType)
        if (id(self), name) in seen:
            return False
        seen.add((id(self), name))
        if name in self._imported:
            return self._flows[self._imported[name][0]]._carries(self._imported[name][1], key, seen)
        return name in self._definitions and self.depends(self._definitions[name], seen)

    def depends(self, node: ast.AST, seen: set[tuple[int, str]], prefix: str = "") -> bool:
        """Whether `node` reads something that depends on the rank, or asks for the rank itself."""
        return self._reads_derived(node, seen, prefix) or self._flows.asks(self._module, node, self._is_inside)

    def _reads_derived(self, node: ast.AST, seen: set[tuple[int, str]], prefix: str) -> bool:
        for name, key in globals_read(node):
            if prefix + name in self.derived or self._carries(name, key, seen):
                return True
            module = self._values.get(name)
            if type(module) is types.ModuleType and self._flows[module.__name__]._carries(key, "", seen):
                return True
        return False

    def _read(self, statements: Iterable[ast.stmt], prefix: str, is_certain: bool) -> None:
        """`is_certain` says that the statements have run, so that what they assign no longer has its earlier value."""
        for node in statements:
            parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, _BLOCKS)]
            if isinstance(node, ast.ImportFrom):
                self._import(node)
            elif isinstance(node, sources.SCOPES) or isinstance(getattr(node, "value", None), ast.Lambda):
                self._define(node, prefix, is_certain)
            elif any(self.depends(part, set(), prefix) for part in parts):
                self.lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
                self._derive(node, prefix)
                self._read_calls(parts)
            else:
                if is_certain and not isinstance(node, ast.AugAssign):
                    self.derived -= {path for name in sources.names_bound(parts) for path in self.below(prefix + name)}
                self._read(_inner_statements(node), prefix, is_certain and isinstance(node, ast.With))

    def _derive(self, node: ast.stmt, prefix: str) -> None:
        """Notes what a statement that depends on the rank assigns or changes."""
        value = node.value if isinstance(node, (ast.Assign, ast.AnnAssign)) else None
        for path in (*(prefix + name for name in sources.names_bound([node])), *self._changed_in_place(node)):
            self.derived.update(self._narrowed(path, value, prefix))
        if isinstance(node, ast.Assign) and self.depends(node.value, set(), prefix):
            targets = (str(_path(target)).partition("environ.") for target in node.targets)
            self.environment.update(name for _, _, name in targets if name)

    def _narrowed(self, path: str, node: ast.expr | None, prefix: str) -> list[str]:
        """Returns the entries that depend on the rank, if `node` makes a record such as a dictionary. Else `path`."""

        def depends(part: ast.expr) -> bool:
            asks = self._flows.asks(self._module, part, self._is_inside, is_part=True)
            return asks or self._reads_derived(part, set(), prefix)

        cls, found = type(self.value_at(path)), list[str]()
        is_record = cls in _RECORDS or (dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__"))
        given: list[tuple[str | None, ast.expr]]
        if isinstance(node, ast.Dict):
            given = list(zip(map(_key, node.keys), node.values, strict=True))
        elif isinstance(node, ast.Call) and is_record and sources.last_name(node.func) == cls.__name__:
            given = [(None, each) for each in node.args] + [(each.arg, each.value) for each in node.keywords]
            defaults = {each.partition(".")[2] for each in self.below(cls.__name__)} - {key for key, _ in given}
            found += (f"{path}.{key}" for key in defaults if key)
        else:
            return [path]
        for key, part in given:
            if depends(part):
                if key is None:
                    return [path]
                found += self._narrowed(f"{path}.{key}", part, prefix)
        return found or [path]

    def _read_calls(self, parts: Iterable[ast.AST]) -> None:
        """Follows the rank into the functions that a statement names, for the globals that they assign."""
        for name, _ in {each for part in parts for each in globals_read(part)} - self._entered:
            self._entered.add((name, _))
            if isinstance(function := self._definitions.get(name), ast.FunctionDef):
                declared = {each for node in ast.walk(function) if isinstance(node, ast.Global) for each in node.names}
                before, is_inside, self._is_inside = self.derived.copy(), self._is_inside, True
                self._read(function.body if declared else (), "", False)
                self.derived, self._is_inside = before.union(*map(self.below, declared)), is_inside

    def _import(self, node: ast.ImportFrom) -> None:
        for name, (module, original) in sources.imports(node, self._values.get("__package__")).items():
            theirs = self._flows[module]
            everything = (*(path.partition(".")[0] for path in theirs.derived), *theirs._definitions, *theirs._imported)
            listed = {each: each for each in everything} if name == "*" else {name: original}
            self._imported.update({here: (module, there) for here, there in listed.items()})
            for here, there in listed.items():
                self.derived.update(here + path.removeprefix(there) for path in theirs.below(there))

    def _define(self, node: Any, prefix: str, is_certain: bool) -> None:
        function = getattr(node, "value", node)
        for name in sources.names_bound([node]):
            self._definitions[prefix + name] = function
            if any(self.depends(each, set()) for each in getattr(node, "decorator_list", ())):
                self.derived.add(prefix + name)
            if isinstance(node, ast.ClassDef):
                self._read(node.body, f"{prefix}{name}.", is_certain)
                continue
            for field, given in ("__defaults__", function.args.defaults), ("__kwdefaults__", function.args.kw_defaults):
                if any(self.depends(each, set()) for each in filter(None, given)):
                    self.derived.add(f"{prefix}{name}.{field}")

    def _changed_in_place(self, statement: ast.stmt) -> Iterator[str]:
        """Yields the "x" of `x.append(...)` and of `x[0] = ...`, and the "x.a" of `x.a = ...` and of `x["a"] = ...`."""
        for node in sources.same_scope([statement]):
            target = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
            is_changed = target is not node or isinstance(getattr(node, "ctx", None), ast.Store)
            if is_changed and isinstance(target, (ast.Attribute, ast.Subscript)) and (holder := _path(target.value)):
                path, root = _path(node), self._values.get(holder.partition(".")[0])
                if not isinstance(root, variables.CODE):
                    yield path or holder
                elif path and isinstance(target.value, ast.Name):
                    yield path


_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _BLOCKS):
            yield from [child] if isinstance(child, ast.stmt) else _inner_statements(child)


def _key(node: ast.AST | None) -> str | None:
    """Returns the text of a string that is written out, if a path can hold that."""
    return node.value if isinstance(node, ast.Constant) and type(node.value) is str and "." not in node.value else None


def _step(node: ast.AST) -> tuple[ast.expr, str] | None:
    """Returns the `x` and the "a" of `x.a`, of `x["a"]` and of `x.get("a")`."""
    match node:
        case ast.Attribute(holder, name):
            return holder, name
        case ast.Subscript(holder, given) | ast.Call(ast.Attribute(holder, "get"), [given, *_]) if key := _key(given):
            return holder, key
    return None


def _path(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return f"{holder}.{step[1]}" if (step := _step(node)) and (holder := _path(step[0])) else None


@functools.lru_cache(1 << 14)
def globals_read(node: ast.AST) -> set[tuple[str, str]]:
    """Returns each name that `node` reads and does not bind, with the key of any part that it takes from that."""
    nodes = list(ast.walk(node))
    own = sources.local_names(nodes)
    # The walk goes from the outside in, and the "a" of `x.get("a")` is to win over the "get".
    keys = {id(holder): key for holder, key in filter(None, map(_step, reversed(nodes)))}
    read = (each for each in nodes if isinstance(each, ast.Name) and each.id not in own)
    return {(each.id, keys.get(id(each), "")) for each in read}


class Flows(dict[str, Flow]):
    """Holds the flow through each of the user's modules, which it reads on first use."""

    def asks(self, module: str, node: Any, is_inside: bool, *, is_part: bool = False) -> bool:
        """Whether `node` itself asks for the rank.

        Args:
            is_inside: The node is in a function that was called.
            is_part: The node is one entry of a record, and another entry on its line may be the one that asks.
        """
        raise NotImplementedError

    def __missing__(self, module: str) -> Flow:
        # It is entered before it is read, for modules that import one another.
        flow = self[module] = Flow(module, self)
        if ownership.is_users(module):
            flow.read()
        return flow
