"""What the user's program says about libraries: the dotted names that it reads, calls and assigns."""

import ast
import functools
import sys
import types
from typing import Any

from torchferry._compat import bytecode, cpython
from torchferry._graph import ownership
from torchferry._state.inference import sources

#: A name, and the attributes taken from it in turn.
Chain = tuple[str, ...]


class Mentions:
    """Those of one source. Every name in it has one meaning, whichever function it stands in."""

    def __init__(self) -> None:
        #: For each chain, whether the source assigns it or stores into it.
        self.chains: dict[Chain, bool] = {}
        #: Each name with what it was imported or assigned from. After "", a chain goes on with the name of a module.
        self.aliases: set[tuple[str, Chain]] = set()
        #: The attributes that it assigns on a class that it does not name, as in `type(model).forward = ...`.
        self.on_any_class: set[str] = set()
        #: The names of the functions whose `cache_clear` it mentions.
        self.cleared: set[str] = set()

    def add(self, chain: Chain | None, is_written: bool = False) -> None:
        if chain:
            self.chains[chain] = is_written or self.chains.get(chain, False)
            self.cleared.update(chain[-2:-1] if chain[-1] == "cache_clear" else ())


def is_cleared(function: str) -> bool:
    """Whether the program may empty the `lru_cache` of a function with this name."""
    return any(function in source.cleared for source, _ in of_program())


def of_program() -> list[tuple[Mentions, dict[str, Any]]]:
    """Those of the script, the notebook's cells, the user's modules and a prompt's lines, each with its globals."""
    main = vars(sys.modules["__main__"])
    modules = (sys.modules["__main__"], *ownership.user_modules().values())
    found = [(_of_file(file), vars(module)) for module in modules if (file := ownership.source_file(module))]
    found += ((_of_file(cell), main) for cell in sources.cells())
    frames = sources.user_frames()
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
    found = Mentions()
    found.aliases.update((variable, ("", name)) for variable, name in modules)
    return found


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
        found.aliases.update((name, ("", *origin)) for name, origin in sources.imports(node).items())
        match node:
            case ast.Assign(targets, value) if chain := _chain(value):
                found.aliases.update((target.id, chain) for target in targets if isinstance(target, ast.Name))
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                found.add(_chain(node))
            case ast.Attribute(ast.Attribute(attr="__class__") | ast.Call(ast.Name("type")), name):
                found.on_any_class.add(name)
                found.add(_chain(node), is_written=True)
            case (ast.Attribute() as changed) | ast.Subscript(changed, ctx=ast.Store() | ast.Del()):
                found.add(_chain(changed), is_written=True)
            case ast.Call(called, arguments):
                found.add(_patched(sources.last_name(called), arguments), is_written=True)
    return found


def _chain(node: ast.expr) -> Chain | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Call(args=[ast.Constant(str(module)), *_]):  # it may be `import_module`, or something like it
            return "", module
        case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
            return (*inner, name) if (inner := _chain(owner)) else None
    return None


def _patched(called: str, arguments: list[ast.expr]) -> Chain | None:
    """What a call of `setattr`, of `mock.patch` or of pytest's `monkeypatch` assigns."""
    match arguments if called in ("setattr", "setitem", "patch", "object", "dict") else []:
        case [ast.Constant(str(path)), *_]:
            return "", *path.split(".")
        case [holder, ast.Constant(str(name)), *_] if called in ("setattr", "object"):
            return _chain(ast.Attribute(holder, name))
        case [holder, *_]:
            return _chain(holder)
    return None
