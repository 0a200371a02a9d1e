"""Reads from its source what some code may change among the user's globals and class attributes.

Only the drop-ins ask. They must tell a setting that the parent has changed from a total that each worker keeps, and
the values alone do not show which is which.
"""

import ast
import builtins
import dataclasses
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchferry._graph import code_refs, ownership
from torchferry._graph.variables import Key
from torchferry._state.inference import sources
from torchferry._util import objects

#: In place of a name that is computed.
ANY_NAME = "*"

_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "extendleft", "fill", "insert"}
    | {"intersection_update", "move_to_end", "pop", "popitem", "popleft", "put", "remove", "reverse", "rotate"}
    | {"setdefault", "sort", "subtract", "update", "write", "__setitem__", "__setattr__"}
)
#: These change their first argument.
_MUTATING_FUNCTIONS = frozenset(
    {"next", "shuffle", "heappush", "heappop", "heapreplace", "heapify", "insort"} | {"at", "copyto"}
)
_DEEPEST_CALL = 12


@dataclasses.dataclass
class Effects:
    #: The globals and class attributes that it assigns or deletes, and the keys that it assigns in their values.
    rebound: set[Key] = dataclasses.field(default_factory=set)
    #: The ids of those of their values that it changes in place.
    changed: set[int] = dataclasses.field(default_factory=set)
    #: The ids of those that it hands to a library, which may change them.
    handed_over: set[int] = dataclasses.field(default_factory=set)

    def add(self, other: "Effects") -> None:
        self.rebound |= other.rebound
        self.changed |= other.changed
        self.handed_over |= other.handed_over

    def rebinds(self, key: Key) -> bool:
        return key in self.rebound or (key[0], ANY_NAME) in self.rebound


class _Ref(NamedTuple):
    """What an expression may give: "value" itself, a "part" of it, an "instance" of it, or its "variables"."""

    value: Any
    what: str = "value"


#: What each positional argument may be, and the same for variables or arguments that have names.
_Arguments = Sequence[list[_Ref]]
_Variables = Mapping[str, list[_Ref]]


def of_function(function: types.FunctionType) -> Effects:
    """What calling `function` may change. A method counts as called on an instance of its class."""
    owner: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split(".")[:-1]:
        owner = objects.namespace(owner).get(name) if not isinstance(owner, type) else vars(owner).get(name)
    first = function.__code__.co_varnames[:1]
    reader = _CallReader()
    is_method = isinstance(owner, type) and first in (("self",), ("cls",))
    reader.call(function, [[_Ref(owner, "instance" if first == ("self",) else "value")]] if is_method else [], {})
    return reader.effects


def of_code(code: types.CodeType, values: dict[str, Any]) -> Effects:
    """The same for a function that is running, of which only the code and the globals are known."""
    reader = _CallReader()
    reader.run(code, values, {})
    return reader.effects


def of_statements(statements: Sequence[ast.stmt], values: dict[str, Any], *, binds: bool = True) -> Effects:
    """What running `statements` may change, at the top level of the module whose globals are `values`.

    Without `binds`, the names that the statements themselves assign do not count.
    """
    reader = _CallReader()
    _Body(reader, values, statements, None).run(binds=binds)
    return reader.effects


class _CallReader:
    def __init__(self) -> None:
        self.effects = Effects()
        #: What each function returns, for the arguments that it was read with.
        self._results: dict[object, list[_Ref]] = {}
        #: What constructors and methods store on their instances, by the id of the class and the attribute.
        self.fields: dict[Key, list[_Ref]] = {}
        self._depth = 0

    def call(self, function: Any, args: _Arguments, kwargs: _Variables) -> list[_Ref] | None:
        """Reads what is called, and returns what that may. None if it is not the user's."""
        if type(function) is types.MethodType:
            return self.call(function.__func__, [[_Ref(function.__self__)], *args], kwargs)
        if type(function) is types.BuiltinFunctionType and function.__name__ in _MUTATING_METHODS:
            self.effects.changed.add(id(function.__self__))  # as after `push = items.append`
        if (inner := objects.namespace(function).get("__wrapped__")) is not None and inner is not function:
            return self.call(inner, args, kwargs)
        if not ownership.is_user_code(function):
            return None
        if type(function) is types.FunctionType:
            code, cells = function.__code__, code_refs.cell_values(function)
            given = {name: [_Ref(value)] for name, value in cells.items()}
            given.update(zip(code.co_varnames[: code.co_argcount], args, strict=False))
            return self.run(code, function.__globals__, {**given, **kwargs})
        is_class = issubclass(type(function), type)
        method = inspect.getattr_static(function, "__init__" if is_class else "__call__", None)
        own = _Ref(function, "instance" if is_class else "value")
        result = self.call(method, [[own], *args], kwargs) if type(method) is types.FunctionType else None
        return [own] if is_class and result is not None else result

    def run(self, code: types.CodeType, values: dict[str, Any], given: _Variables) -> list[_Ref]:
        """Reads a function whose globals are `values`, and returns what it may return."""
        case = code, frozenset((name, id(ref.value), ref.what) for name, refs in given.items() for ref in refs)
        if case not in self._results and self._depth < _DEEPEST_CALL:
            result = self._results[case] = []
            self._depth += 1
            # The functions inside a definition are taken to be called, so their nodes count too.
            for definition in sources.definitions(code, sources.text_of(code.co_filename)):
                _extend(result, _Body(self, values, ast.walk(definition), given).run())
            self._depth -= 1
        return self._results.get(case, [])


class _Body:
    """One function, or one top level. A variable stands for all that is ever assigned to it."""

    def __init__(
        self, reader: _CallReader, values: dict[str, Any], nodes: Iterable[ast.AST], given: _Variables | None
    ) -> None:
        """`given` has a function's arguments and its closure. It is None for a top level."""
        self._reader, self._effects, self._values = reader, reader.effects, values
        self._is_top_level = given is None
        self._nodes = list(sources.same_scope(nodes) if self._is_top_level else nodes)
        for node in list(self._nodes) if self._is_top_level else ():
            inside = [node.body] if isinstance(node, ast.Lambda) else getattr(node, "decorator_list", [])
            self._nodes += (part for each in inside for part in ast.walk(each))
        self._results: dict[int, list[_Ref]] = {}
        self._declared = {name for node in self._nodes if isinstance(node, ast.Global) for name in node.names}
        self._locals: dict[str, list[_Ref]] = {name: [] for name in sources.local_names(self._nodes)}
        self._locals.update((name, list(refs)) for name, refs in (given or {}).items())

    def _is_global(self, name: str) -> bool:
        return self._is_top_level or name in self._declared

    def run(self, *, binds: bool = True) -> list[_Ref]:
        """Records which globals this code may change. Returns the objects that the code may return."""
        for _ in range(2):  # an alias may be made from one that is assigned further down
            for node in self._nodes:
                self._note_alias(node)
        for node in self._nodes:
            match node:
                case ast.Call(called, positional, keywords):
                    self._call(called, positional, keywords)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    for decorator in node.decorator_list:
                        self._call(decorator, [], [])
                    if binds and self._is_top_level:
                        self._effects.rebound.add((id(self._values), node.name))
                case ast.AugAssign(target):  # `+=` changes a list in place
                    self._change(self._refs(target))
                case ast.Name(name, ast.Store() | ast.Del()) if binds and self._is_global(name):
                    self._effects.rebound.add((id(self._values), name))
                case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                    self._set_attribute(self._refs(owner), name)
                case ast.Subscript(owner, key, ast.Store() | ast.Del()):
                    self._change(self._refs(owner), _name_in(key))
        results = (node.value for node in self._nodes if isinstance(node, ast.Return) and node.value is not None)
        return [ref for result in results for ref in self._refs(result)]

    def _note_alias(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
            for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                self._bind(target, self._refs(node.value))
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._bind(node.target, _parts(self._refs(node.iter)))
        for name, (module, *member) in sources.imports(node, self._values.get("__package__")).items():
            ref = _Ref(sys.modules.get(module))
            self._bind(ast.Name(name), list(_attribute(ref, *member)) if member else [ref])

    def _bind(self, target: ast.expr, refs: list[_Ref]) -> None:
        if isinstance(target, ast.Name):
            _extend(self._locals.setdefault(target.id, []), refs)
        elif isinstance(target, ast.Attribute):
            for owner in self._refs(target.value):
                if owner.what == "instance":
                    _extend(self._reader.fields.setdefault((id(owner.value), target.attr), []), refs)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for element in target.elts:
                self._bind(element, _parts(refs))

    def _refs(self, node: ast.AST) -> list[_Ref]:
        if isinstance(node, ast.Name):
            is_global = node.id in self._values and (node.id not in self._locals or self._is_global(node.id))
            return [*self._locals.get(node.id, ()), *([_Ref(self._values[node.id])] if is_global else ())]
        if isinstance(node, ast.Attribute):
            owners = self._refs(node.value)
            found = [part for ref in owners for part in _attribute(ref, node.attr)]
            instances = (ref.value for ref in owners if ref.what == "instance")
            return found + [part for cls in instances for part in self._reader.fields.get((id(cls), node.attr), ())]
        if isinstance(node, ast.Subscript):
            return _parts(self._refs(node.value))
        if isinstance(node, (ast.Tuple, ast.List, ast.BoolOp, ast.IfExp)):
            return [ref for child in ast.iter_child_nodes(node) for ref in self._refs(child)]
        if not isinstance(node, ast.Call):
            return []
        name, first = sources.last_name(node.func), self._refs(node.args[0]) if node.args else []
        if isinstance(node.func, ast.Attribute) and name in ("get", "setdefault", "values", "items"):
            return _parts(self._refs(node.func.value))
        if name == "globals":
            return [_Ref(self._values, "variables")]
        if name in ("vars", "type"):
            return [found for ref in first for found in _attribute(ref, "__dict__" if name == "vars" else "__class__")]
        if name in ("getattr", "enumerate", "zip", "reversed"):
            return _parts(first)
        if id(node) not in self._results:
            self._results[id(node)] = self._call(node.func, node.args, node.keywords)
        return self._results[id(node)]

    def _set_attribute(self, refs: list[_Ref], name: str) -> None:
        for ref in refs:
            if (holder := _holder(ref)) is not None:
                self._effects.rebound.add((id(holder), name))
            else:
                self._change([ref], name)

    def _change(self, refs: list[_Ref], key: str = ANY_NAME) -> None:
        for value, what in refs:
            if what == "variables":
                self._effects.rebound.add((id(value), key))
            elif what != "instance" and type(value) not in objects.SCALARS:
                self._effects.changed.add(id(value))
                self._effects.rebound.add((id(value), key))

    def _call(self, callee: ast.expr, positional: list[ast.expr], keywords: list[ast.keyword]) -> list[_Ref]:
        name, args = sources.last_name(callee), [self._refs(each) for each in positional]
        kwargs = {each.arg: self._refs(each.value) for each in keywords if each.arg}
        passed = [ref for refs in (*args, *kwargs.values()) for ref in refs]
        for ref in passed:
            if type(ref.value) is types.FunctionType:  # a thread's target, or a callback
                self._reader.call(ref.value, [], {})
        if name in ("setattr", "delattr") and len(args) > 1:
            self._set_attribute(args[0], _name_in(positional[1]))
            return []
        if isinstance(callee, ast.Attribute):
            results = [self._call_method(ref, name, args, kwargs) for ref in self._refs(callee.value)]
        else:
            results = [self._reader.call(ref.value, args, kwargs) for ref in self._refs(callee)]
        if all(result is None for result in results):
            self._change([*kwargs.get("out", ()), *(args[0] if name in _MUTATING_FUNCTIONS and args else ())])
            if not (isinstance(callee, ast.Name) and name in vars(builtins)):
                self._effects.handed_over.update(id(ref.value) for ref in passed)
        return [ref for result in results for ref in result or ()]

    def _call_method(self, on: _Ref, name: str, args: _Arguments, kwargs: _Variables) -> list[_Ref] | None:
        if on.what in ("value", "instance"):
            member: Any = inspect.getattr_static(on.value, name, None)
            cls = on.value if issubclass(type(on.value), type) else type(on.value)
            if type(member) in (classmethod, staticmethod):
                member, own = member.__func__, [[_Ref(cls)]] if type(member) is classmethod else []
            else:
                own = [] if _holder(on) is not None else [[on]]
            if member is not None and (result := self._reader.call(member, [*own, *args], kwargs)) is not None:
                return result
        if name in _MUTATING_METHODS or (name.endswith("_") and not name.endswith("__")):  # as in torch
            self._change([on])
        elif on.what != "instance" and not (on.what == "value" and objects.container_of(type(on.value))):
            self._effects.handed_over.add(id(on.value))
        return None


def _extend(known: list[_Ref], refs: list[_Ref]) -> None:
    for ref in list(refs):
        if not any(ref.value is value and ref.what == what for value, what in known):
            known.append(ref)


def _name_in(node: ast.expr) -> str:
    return str(node.value) if isinstance(node, ast.Constant) else ANY_NAME


def _holder(ref: _Ref) -> object:
    """What the first half of a `Key` stands for, if `ref` is a module or a class."""
    if ref.what == "value" and issubclass(type(ref.value), types.ModuleType):
        return objects.namespace(ref.value)
    return ref.value if ref.what == "value" and issubclass(type(ref.value), type) else None


def _parts(refs: list[_Ref]) -> list[_Ref]:
    """A module or a class among them came from a display such as `[Config, Model]`."""
    return [ref if _holder(ref) is not None else _Ref(ref.value, "part") for ref in refs if ref.what != "instance"]


def _attribute(ref: _Ref, name: str) -> Iterator[_Ref]:
    holder = _holder(ref)
    if name == "__dict__":
        yield ref if holder is None else _Ref(holder, "variables")
    elif name == "__class__" and holder is None and ref.what in ("value", "instance"):
        yield _Ref(ref.value if ref.what == "instance" else type(ref.value))
    elif holder is not None or ref.what == "instance":
        if (value := inspect.getattr_static(ref.value, name, None)) is not None:
            yield _Ref(value)
    elif ref.what != "variables":
        yield _Ref(ref.value, "part")
        if ref.what == "value" and name not in objects.namespace(ref.value):
            yield from _attribute(_Ref(type(ref.value)), name)
