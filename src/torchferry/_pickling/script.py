"""The rule for the main script: whether workers run its top level, and what its guarded block has changed since."""

import ast
import builtins
import dataclasses
import functools
import marshal
import pathlib
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator

from torchferry import _context
from torchferry._compat import bytecode
from torchferry._util.walk import Walk

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclasses.dataclass(frozen=True)
class Script:
    #: The code that this process is running, marshalled. The file may be edited while it runs.
    code: bytes
    #: The names that a worker has once it has run the top level.
    top_level: frozenset[str]
    #: The names that may stand for another object here than there.
    rebound: frozenset[str]
    #: The names whose objects the guarded block may have changed in place.
    touched: frozenset[str]
    #: The attributes that the guarded block sets, as (name, attribute).
    attributes: frozenset[tuple[str, str]]

    def defines(self, name: str) -> bool:
        return name in self.top_level and name not in self.rebound

    def note_start(self) -> None:
        """Remembers what the names that the guarded block may change stand for, as a worker starts."""
        main, values = vars(sys.modules["__main__"]), _context.process.state(_ValuesAtStart)
        values.clear()
        for name in self.top_level & (self.rebound | self.touched) & main.keys():
            try:
                values[name] = weakref.ref(main[name])  # `del model` must still free it
            except TypeError:
                values[name] = (main[name],)

    def at_start(self, name: str) -> tuple[object, ...]:
        """That value, or nothing if it is gone."""
        kept = _context.process.state(_ValuesAtStart).get(name, ())
        if isinstance(kept, tuple):
            return kept
        return () if (value := kept()) is None else (value,)


@dataclasses.dataclass
class ScriptDecisions:
    """What this process has decided about its main script."""

    #: In a worker, its parent's answer to `current`.
    inherited: tuple[Script | None, ...] = ()
    #: The answer when the last worker was started, which holds for the messages to it.
    at_last_start: tuple[Script | None, ...] = ()
    #: Set once a worker was started from outside the guard. A worker that ran the top level would start one too.
    started_unguarded: bool = False


class _ValuesAtStart(dict[str, weakref.ref[object] | tuple[object]]):
    """What `Script.note_start` remembers."""


def decisions() -> ScriptDecisions:
    return _context.process.state(ScriptDecisions)


def inherit(script: Script | None) -> None:
    """In a new worker: takes on its parent's answer to `current`."""
    decisions().inherited = (script,)


def current(*, starting: bool) -> Script | None:
    """The script whose top level workers run, or None if `__main__` crosses by value."""
    decided = decisions()
    if decided.inherited:
        return decided.inherited[0]
    if not starting and decided.at_last_start:
        return decided.at_last_start[0]
    frames = _main_frames()
    found = None
    if frames and not decided.started_unguarded:
        top = frames[-1]
        found = _read(top.f_code, top.f_lineno, frozenset(frame.f_code.co_name for frame in frames))
    if starting:
        decided.started_unguarded = found is None and bool(frames)
        decided.at_last_start = (found,)
    return found


def _main_frames() -> list[types.FrameType]:
    """The main script's frames on the main thread, its top level last."""
    main = vars(sys.modules["__main__"])
    # multiprocessing leaves a package's `__main__.py` alone too: few of them have a guard.
    if getattr(main.get("__spec__"), "name", "").rpartition(".")[2] == "__main__":
        return []
    frames = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals is main:
            frames.append(frame)
        frame = frame.f_back
    return frames if frames and frames[-1].f_code.co_filename == main.get("__file__") else []


@functools.cache
def _parse(code: types.CodeType) -> ast.Module | None:
    try:
        tree = ast.parse(pathlib.Path(code.co_filename).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    return tree if compile(tree, code.co_filename, "exec", dont_inherit=True) == code else None


@functools.cache
def _read(code: types.CodeType, line: int, running: frozenset[str]) -> Script | None:
    tree = _parse(code)
    if tree is None or not bytecode.is_readable():
        return None
    guards = [node for node in _same_scope(tree.body) if isinstance(node, ast.If) and _is_guard(node.test)]
    guarded = [statement for guard in guards for statement in guard.body]
    guarded_lines = {n for statement in guarded for n in range(_first_line(statement), (statement.end_lineno or 0) + 1)}
    if line not in guarded_lines:
        return None

    stores = list(bytecode.names_bound(code))
    top_level = {name for name, at in stores if at not in guarded_lines}
    rebound = {name for name, at in stores if at in guarded_lines or at > line}
    called = [node for function in _called_from(guarded, tree, running) for node in ast.walk(function)]
    rebound.update(name for node in called if isinstance(node, ast.Global) for name in node.names)

    nodes = [*_same_scope(guarded), *called]
    attributes = {
        (node.value.id, node.attr)
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name)
    }
    touched = {name for node in nodes for name in _changed_by(node)}
    return Script(marshal.dumps(code), *map(frozenset, (top_level, rebound, touched, attributes)))  # type: ignore[arg-type]


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def _is_guard(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_guard, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (*_SCOPES, ast.Lambda)):
            yield from _same_scope(ast.iter_child_nodes(node))


def _called_from(guarded: list[ast.stmt], tree: ast.Module, running: frozenset[str]) -> list[ast.AST]:
    """The script's functions and classes that the guarded block calls, directly or not."""
    defined = {node.name: node for node in _same_scope(tree.body) if isinstance(node, _SCOPES)}

    def callees(nodes: Iterable[ast.AST], *more: str) -> dict[str, ast.AST]:
        called = [name for node in nodes if isinstance(node, ast.Call) for name in _root(node.func)]
        return {name: defined[name] for name in (*more, *called) if name in defined}

    return list(Walk(callees(_same_scope(guarded), *running), lambda function: callees(ast.walk(function)).values()))


def _changed_by(node: ast.AST) -> list[str]:
    """The names whose objects `node` could change: by storing into them, calling their methods or passing them on."""
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return _root(node)
    if not isinstance(node, ast.Call):
        return []
    if isinstance(node.func, ast.Name) and node.func.id in vars(builtins).keys() - {"setattr", "delattr", "vars"}:
        return []
    parts = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
    return [name for part in parts for name in _root(part)]


def _root(node: ast.expr) -> list[str]:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []
