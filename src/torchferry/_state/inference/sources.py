"""The source of the user's program, and what a module's top level says about the values that it makes."""

import ast
import contextlib
import functools
import importlib.util
import linecache
import re
import sys
import threading
import types
import warnings
from collections.abc import Iterable, Iterator

from torchferry._graph.ownership import is_users, source_file

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

#: The calls whose answer is another in each process.
_PER_PROCESS = re.compile(
    r"pid\b|time|\bnow\b|rand|uuid|token_|temp|current_process|ident\b|perf_counter|monotonic", re.IGNORECASE
)


@functools.lru_cache(4096)
def text_of(file: str) -> str:
    """A file or a notebook's cell. That of `python -c` is on the command line."""
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(file))


def user_frames() -> list[types.FrameType]:
    """Returns the frames of the user's code in this thread and in the main one."""
    found = []
    for thread in {threading.get_ident(), threading.main_thread().ident}:
        frame = sys._current_frames().get(thread or 0)
        while frame is not None:
            if is_users(str(frame.f_globals.get("__name__"))):
                found.append(frame)
            frame = frame.f_back
    return found


def cells() -> list[str]:
    """Returns the names of the sources that have no file, such as a notebook's cells."""
    return [name for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None]


@functools.lru_cache(1024)
def parse(text: str) -> ast.Module:
    """Empty if the text is not Python, as when a file has been edited since it ran."""
    try:
        with warnings.catch_warnings():  # it has warned about its escape sequences once already
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (*SCOPES, ast.Lambda)):
            yield from same_scope(ast.iter_child_nodes(node))


def first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])


def last_name(called: ast.expr) -> str:
    """Returns the `f` of `f` and of `module.f`, and an empty string for any other expression."""
    return getattr(called, "attr", None) or getattr(called, "id", "")


def is_guard(node: ast.AST) -> bool:
    """Whether it is an `if __name__ == "__main__":`."""
    if not isinstance(node, ast.If):
        return False
    is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
    tests = node.test.values if is_and else [node.test]  # type: ignore[attr-defined]
    return any(ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__") for test in tests)


def guarded(tree: ast.Module) -> list[ast.stmt]:
    return [statement for node in same_scope(tree.body) if is_guard(node) for statement in node.body]  # type: ignore[attr-defined]


def definitions(code: types.CodeType, text: str) -> list[Function]:
    """Finds the definition of `code` in `text`. There may be several, since lambdas can share a line."""
    return _functions(text).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(1024)
def _functions(text: str) -> dict[tuple[str, int], list[Function]]:
    found: dict[tuple[str, int], list[Function]] = {}
    for node in ast.walk(parse(text)):
        if isinstance(node, Function):
            found.setdefault((getattr(node, "name", "<lambda>"), first_line(node)), []).append(node)
    return found


class TopLevel:
    """Describes what importing a module does. It names variables in the form "LR" or "Config.lr"."""

    def __init__(self, text: str) -> None:
        self.statements = [part for node in parse(text).body for part in (node.orelse if is_guard(node) else [node])]  # type: ignore[attr-defined]
        #: The variables that are only ever bound to one literal, with its value.
        self.literals: dict[str, object] = {}
        #: Those that it computes from the process, the time or chance.
        self.volatile: set[str] = set()
        self._names = set(_qualified_names(self.statements, ""))
        self._read(self.statements, "")

    def binds(self, name: str) -> bool:
        """After a `from module import *`, or without the source, any name may be bound."""
        return name in self._names or "*" in self._names or not self.statements

    def _read(self, statements: list[ast.stmt], prefix: str) -> None:
        bound, direct = names_bound(statements), set(statements)
        for statement in _simple_statements(statements):
            if isinstance(statement, ast.ClassDef):
                self._read(statement.body, f"{prefix}{statement.name}.")
            elif any(map(self._is_volatile, same_scope([statement]))):
                self.volatile.update(prefix + name for name in names_bound([statement]))
            elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value and statement in direct:
                for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                    for name, value in _assigned(target, statement.value):
                        with contextlib.suppress(ValueError, TypeError):
                            if bound.count(name) == 1:
                                self.literals[prefix + name] = ast.literal_eval(value)

    def _is_volatile(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return bool(_PER_PROCESS.search(ast.unparse(node.func)))
        return isinstance(node, ast.Name) and node.id in self.volatile


_top_level = functools.lru_cache(1024)(TopLevel)


def top_level(module: str) -> TopLevel:
    return _top_level(text_of(str(source_file(sys.modules.get(module)))))


def _qualified_names(statements: list[ast.stmt], prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in names_bound(statements))
    for node in same_scope(statements):
        yield from (prefix + name for name in imports(node))
        if isinstance(node, ast.ClassDef):
            yield from _qualified_names(node.body, f"{prefix}{node.name}.")


def imports(node: ast.AST, package: str | None = None) -> dict[str, tuple[str, ...]]:
    """Returns each name that an import binds, with its module and, for a `from` import, its name there.

    A relative import keeps its leading dots unless it can be resolved from `package`.
    """
    if isinstance(node, ast.Import):
        modules = {each: each.name if each.asname else each.name.partition(".")[0] for each in node.names}
        return {each.asname or module: (module,) for each, module in modules.items()}
    if not isinstance(node, ast.ImportFrom):
        return {}
    module = "." * node.level + (node.module or "")
    with contextlib.suppress(ImportError):
        module = importlib.util.resolve_name(module, package)
    return {each.asname or each.name: (module, each.name) for each in node.names}


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _assigned(*pair)


def local_names(nodes: list[ast.AST]) -> set[str]:
    """Returns the parameters among `nodes`, and the names that they assign or delete."""
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def names_bound(statements: Iterable[ast.AST]) -> list[str]:
    """Returns the names that these assign in their own scope. The variable of a comprehension is not among them."""
    nodes = list(same_scope(statements))
    inner = {id(each) for node in nodes if isinstance(node, ast.comprehension) for each in ast.walk(node.target)}
    stored = [node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Load) and id(node) not in inner]
    return [
        node.id if isinstance(node, ast.Name) else node.name for node in stored if isinstance(node, (ast.Name, *SCOPES))
    ]


def _simple_statements(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """A `with` or a `try` does not make its statements depend on one another, as an `if` does."""
    for statement in statements:
        if isinstance(statement, (ast.With, ast.Try)):
            yield from _simple_statements(statement.body)
        else:
            yield statement
