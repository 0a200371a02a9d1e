"""Functions by value (their code, closure and globals), and the standard library's wrappers around functions."""

import builtins
import functools
import linecache
import marshal
import sys
import types
import typing
from typing import Any

from torchferry import _context
from torchferry._graph import code_refs, ownership
from torchferry._pickling import names, registry
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Use, filled, ignore
from torchferry._util.objects import module_of, set_attributes
from torchferry._util.walk import Walk

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_DISPATCHER = typing.cast(Any, functools.singledispatch(repr)).__code__


def reduce_function(function: types.FunctionType, ctx: PackContext) -> Reduced:
    if (found := by_name(function, function.__module__, function.__qualname__, ctx)) is not None:
        return found
    if function.__code__ is _DISPATCHER:
        wrapped, table = vars(function)["__wrapped__"], vars(function)["registry"]
        return filled(functools.singledispatch, (wrapped,), _register_all, dict(table))
    holder = function.__globals__.get("__name__", "")
    if holder.startswith("torch."):
        registry.import_adapters("torch")
    if holder in registry.WRAPPERS and (reduced := registry.WRAPPERS[holder](function, ctx)) is not NotImplemented:
        return reduced

    if magic := code_refs.notebook_magic(function):
        reason = f"It has a `{magic}` line, which only the notebook's own process can run."
        fix = f"move `{magic}` out of the function, or write that line in plain Python"
        raise Refusal("notebook-magic", reason, fix)

    # Functions that share a cell here must share one there. It crosses empty, since its value may be the function.
    cells = tuple(ctx.cells.setdefault(id(cell), (cell, types.CellType()))[1] for cell in function.__closure__ or ())
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    attributes["__annotations__"] = code_refs.annotations_of(function)
    variables = published(function, ctx), ctx.program.used_by(function)  # These put themselves in place.
    state = variables, code_refs.cell_values(function), attributes, vars(function)
    return filled(_make_function, (function.__code__, ctx.program.globals_for(function), cells), _fill_function, state)


def by_name(obj: object, module: object, qualname: str, ctx: PackContext) -> Reduced | None:
    """Like `Names.by_name`. With the user's code go the globals and class attributes that it can reach."""
    if type(module) is str and module.startswith("torchferry._") and vars(sys.modules[module]).get(qualname) is obj:
        ctx.modules.add(module)
        return NotImplemented
    found = ctx.state(names.Names).by_name(obj, module, qualname)
    if found is None or not ownership.is_users(str(module)):
        return found
    needed = ctx.program.used_inside(obj, str(module), qualname)
    if (load := ctx.program.checked_load(str(module), qualname)) is None and not needed:
        return found
    load = load or Call(names.load, module, qualname)
    return filled(load.function, load.args, ignore, needed or None)


def published(obj: Any, ctx: PackContext) -> list[Any]:
    """Puts `obj` under its name on arrival, if it has that name here, so that plain `pickle` can find it there."""
    module = sys.modules.get(module_of(obj))
    if module is None or not names.holds(module, obj.__qualname__, obj):
        return []
    name, dot, _ = obj.__qualname__.partition(".")
    return ctx.program.needed(vars(module), [name], Use.LIKELY if dot else Use.CERTAIN)


def _make_function(code: types.CodeType, module: types.ModuleType, cells: tuple[types.CellType, ...]) -> object:
    vars(module).setdefault("__builtins__", builtins)
    return types.FunctionType(code, vars(module), closure=cells or None)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    _, values, attributes, extras = state
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in values:
            cell.cell_contents = values[name]
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(extras)


class _ReplacedBuiltins(list[object]):
    """The functions of native modules that have given way to the caller's patches."""


def remember_replaced(value: object) -> None:
    if type(value) is types.BuiltinFunctionType:
        _context.process.state(_ReplacedBuiltins).append(value)


def reduce_builtin(function: Any, ctx: PackContext) -> Reduced:
    """A patch such as `time.sleep = ...` usually calls the function whose name it has taken."""
    module, name = function.__self__, function.__name__
    if type(module) is not types.ModuleType or vars(module).get(name, function) is function:
        return NotImplemented
    return _find_builtin, (module, name)


def _find_builtin(module: types.ModuleType, name: str) -> object:
    now = getattr(module, name)  # the script's top level may have patched it here too
    roots = [now, *_context.process.state(_ReplacedBuiltins), *getattr(now, "__globals__", {}).values()]
    for each in Walk(
        {"": roots}, lambda part: part if part is roots else code_refs.code_inside(part) if callable(part) else ()
    ):
        if type(each) is types.BuiltinFunctionType and each.__self__ is module and each.__name__ == name:
            return each
    raise LookupError(f"{module.__name__}.{name} has been replaced in this process, and the original is gone.")


def reduce_code(code: types.CodeType, ctx: PackContext) -> Reduced:
    """Unlike cloudpickle's reducer, this keeps the file name, and sends the lines of a cell, which has no file."""
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) == 4 and entry[1] is None:
        ctx.prelude[code.co_filename] = Call(_remember_lines, code.co_filename, entry)
    return marshal.loads, (marshal.dumps(code),)


def _remember_lines(filename: str, entry: Any) -> None:
    linecache.cache[filename] = entry


def _register_all(function: Any, table: dict[type, Any]) -> None:
    functools.update_wrapper(function, function.__wrapped__, updated=())  # it may have been unfilled until now
    for cls, implementation in table.items():
        function.register(cls, implementation)


def _named(obj: Any, ctx: PackContext) -> Reduced | None:
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", "")
    found = by_name(obj, module, qualname, ctx)
    return (names.load, (module, qualname)) if found is NotImplemented else found


@registry.adapter("functools._lru_cache_wrapper", in_forks=None)
def reduce_cache(cached: Any, ctx: PackContext) -> Reduced:
    if found := _named(cached, ctx):
        return found
    if not ctx.program.offer_cache(cached) and cached.cache_info().currsize:
        ctx.note(cached, "renewed", "The cache arrives empty.")
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return filled(_make_cache, (cached.__wrapped__, cached.cache_parameters()), set_attributes, attributes)


def _make_cache(function: Any, options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


@registry.adapter("functools.cached_property", in_forks=None)
def reduce_cached_property(cached: Any, ctx: PackContext) -> Reduced:
    attributes = {name: value for name, value in vars(cached).items() if name != "lock"}
    return filled(_make_cached_property, (type(cached),), set_attributes, attributes)


def _make_cached_property(cls: Any) -> object:
    cached = cls.__new__(cls)
    functools.cached_property.__init__(cached, repr)
    return cached


@registry.adapter("typing.NewType", in_forks=None)
def reduce_new_type(new: Any, ctx: PackContext) -> Reduced:
    return _named(new, ctx) or filled(typing.NewType, (new.__qualname__, new.__supertype__), set_attributes, vars(new))
