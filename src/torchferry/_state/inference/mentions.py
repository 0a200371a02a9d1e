"""What the user's program says about libraries: the dotted names that it reads, calls and assigns."""

import ast
import dataclasses
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchferry._compat import bytecode, cpython
from torchferry._graph import ownership
from torchferry._state.inference import sources

#: A name, and the attributes taken from it in turn.
Chain = tuple[str, ...]


@dataclasses.dataclass(eq=False)
class Mentions:
    """Those of one source. Every name in it has one meaning, whichever function it stands in."""

    #: For each chain, whether the source assigns it or stores into it.
    chains: dict[Chain, bool] = dataclasses.field(default_factory=dict)
    #: What a name was imported or assigned from. A chain that starts with "" goes on with the name of a module.
    aliases: dict[str, set[Chain]] = dataclasses.field(default_factory=dict)
    #: The attributes that it assigns on a class that it does not name, as in `type(model).forward = ...`.
    on_any_class: set[str] = dataclasses.field(default_factory=set)

    def add(self, chain: Chain | None, is_written: bool = False) -> None:
        if chain:
            self.chains[chain] = is_written or self.chains.get(chain, False)


def of_program() -> list[tuple[Mentions, dict[str, Any]]]:
    """Those of the script, the notebook's cells, the user's modules and a prompt's lines, each with its globals."""
    main = vars(sys.modules["__main__"])
    modules = (sys.modules["__main__"], *ownership.user_modules().values())
    found = [(_of_file(file), vars(module)) for module in modules if (file := ownership.source_file(module))]
    found += ((_of_file(cell), main) for cell in sources.cells())
    frames = list(sources.user_frames())
    running = [(frame.f_code, frame.f_globals) for frame in frames]
    running += ((each.__code__, main) for each in list(main.values()) if type(each) is types.FunctionType)
    for frame in frames:
        variables = cpython.local_variables(frame) if frame.f_code.co_name != "<module>" else {}
        if held := {name: value.__name__ for name, value in variables.items() if type(value) is types.ModuleType}:
            found.append((_of_variables(frozenset(held.items())), frame.f_globals))
    return found + [(_of_code(code), values) for code, values in running if code.co_filename.startswith("<")]


@functools.lru_cache(1024)
def _of_variables(modules: frozenset[tuple[str, str]]) -> Mentions:
    """For the modules that a function was given, or got in a way that its source does not show."""
    return Mentions(aliases={variable: {("", name)} for variable, name in modules})


@functools.lru_cache(1024)
def _of_code(code: types.CodeType) -> Mentions:
    if sources.text_of(code.co_filename):
        return _of_file(code.co_filename)
    found = Mentions()
    for chain, is_written in bytecode.attribute_chains(code):
        found.add(chain, is_written)
    return found


@functools.lru_cache(4096)
def _of_file(file: str) -> Mentions:
    found = Mentions()
    for node in ast.walk(sources.parse(sources.text_of(file))):
        for name, chain in _aliases(node):
            found.aliases.setdefault(name, set()).add(chain)
        is_stored = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        if isinstance(node, ast.Attribute):
            found.add(_chain(node), is_stored)
            if is_stored and re.fullmatch(r".*\.__class__|type\(.*\)", ast.unparse(node.value)):
                found.on_any_class.add(node.attr)
        elif isinstance(node, ast.Name) and not is_stored:
            found.add((node.id,))
        elif isinstance(node, ast.Subscript) and is_stored:
            found.add(_chain(node.value), is_written=True)
        elif isinstance(node, ast.Call):
            found.add(_patched(node), is_written=True)
    return found


def _chain(node: ast.expr) -> Chain | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*inner, node.attr) if (inner := _chain(node.value)) else None
    if not isinstance(node, ast.Call) or not node.args:
        return None
    if name := _text(node.args[0]):  # it may be `import_module`, or something like it
        return ("", name)
    is_lookup = _chain(node.func) == ("getattr",) and len(node.args) > 1
    inner, name = (_chain(node.args[0]), _text(node.args[1])) if is_lookup else (None, None)
    return (*inner, name) if inner and name else None


def _text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _patched(call: ast.Call) -> Chain | None:
    """What a call of `setattr`, of `mock.patch` or of pytest's `monkeypatch` assigns."""
    called = (_chain(call.func) or ("",))[-1]
    if called not in ("setattr", "setitem", "patch", "object", "dict") or not call.args:
        return None
    if path := _text(call.args[0]):
        return ("", *path.split("."))
    holder, name = _chain(call.args[0]), _text(call.args[1]) if len(call.args) > 1 else None
    return holder and ((*holder, name) if name and called in ("setattr", "object") else holder)


def _aliases(node: ast.AST) -> Iterator[tuple[str, Chain]]:
    if isinstance(node, ast.Import):
        for each in node.names:
            package = each.name.partition(".")[0]
            yield each.asname or package, ("", each.name if each.asname else package)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield from ((each.asname or each.name, ("", node.module or "", each.name)) for each in node.names)
    elif isinstance(node, ast.Assign) and (chain := _chain(node.value)):
        yield from ((target.id, chain) for target in node.targets if isinstance(target, ast.Name))
