"""Values of the standard library that pickle refuses, or gets wrong, and that have an exact copy."""

import ast
import codecs
import contextvars
import functools
import gc
import itertools
import json.scanner
import os
import re
import struct
import sys
from typing import Any

from torchferry._adapters._parts import finished_by, state_of, with_state
from torchferry._graph import ownership
from torchferry._pickling import names, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import module_of


@adapter("_struct.Struct", "builtins.Struct", in_forks=None)
def reduce_struct(layout: struct.Struct, ctx: PackContext) -> Reduced:
    return with_state(layout, state_of(layout), _make_struct, layout.format)


def _make_struct(cls: Any, format: str) -> object:
    base: Any = struct.Struct
    layout = base.__new__(cls, format)  # Python 3.12 compiles it here, and the others in `__init__`
    base.__init__(layout, format)
    return layout


@adapter("re.Match", in_forks=None)
def reduce_match(match: re.Match[Any], ctx: PackContext) -> Reduced:
    found = match.re, match.string, match.pos, match.endpos, match.regs
    _match_again(*found)  # raises here, in the sender, if a mutable string has changed since
    return _match_again, found


def _match_again(pattern: re.Pattern[Any], *found: Any) -> re.Match[Any]:
    """Searches again for the match with the same spans, since a `Match` cannot be constructed."""
    *where, spans = found
    for match in itertools.chain([pattern.fullmatch(*where)], pattern.finditer(*where)):
        if match is not None and match.regs == spans:
            return match
    raise Refusal("unsupported", "The text that it matched has changed.", "send `match.groups()`")


@adapter("json.decoder.JSONDecoder", in_forks=None)
def reduce_json_decoder(decoder: Any, ctx: PackContext) -> Reduced:
    """Leaves out the decoder's native scanner, and compiles a new one from its other attributes."""
    if type(vars(decoder).get("scan_once")) is not vars(json.scanner)["c_make_scanner"]:
        return NotImplemented
    return finished_by(decoder, state_of(decoder, ["scan_once"]), _add_scanner)


def _add_scanner(decoder: Any) -> None:
    decoder.scan_once = json.scanner.make_scanner(decoder)


@adapter("codecs.CodecInfo", in_forks=None)
def reduce_codec(codec: codecs.CodecInfo, ctx: PackContext) -> Reduced:
    return codecs.lookup, (codec.name,)


@adapter("functools.KeyWrapper", in_forks=None)
def reduce_sort_key(key: Any, ctx: PackContext) -> Reduced:
    compare, *wrapped = (part for part in gc.get_referents(key) if part is not type(key))
    return _make_sort_key, (compare, *wrapped)


def _make_sort_key(compare: Any, *wrapped: object) -> object:
    key = functools.cmp_to_key(compare)
    return key(*wrapped) if wrapped else key


@adapter("itertools.count", in_forks=None)
def reduce_count(counter: Any, ctx: PackContext) -> Reduced:
    """Reads a counter's state from its `repr`. Python 3.14 no longer pickles it, and 3.12 warns of that."""
    try:
        arguments = ast.literal_eval(f"[{itertools.count.__repr__(counter).partition('(')[2][:-1]}]")
    except ValueError:  # it counts in fractions or decimals
        return NotImplemented
    return with_state(counter, state_of(counter), itertools.count.__new__, *arguments)


@adapter("random.SystemRandom", in_forks=None)
def reduce_system_random(generator: Any, ctx: PackContext) -> Reduced:
    return with_state(generator, state_of(generator))


@adapter("os._Environ", "sys.version_info", "sys.flags", "sys.float_info", in_forks=None)
def reduce_process_value(value: object, ctx: PackContext) -> Reduced:
    """Arrives as the receiver's own object. A copy of `os.environ` would not see what other code sets."""
    module = module_of(type(value))
    name = next((name for name, held in vars(sys.modules[module]).items() if held is value), None)
    return NotImplemented if name is None else (names.load, (module, name))


@adapter("posix.DirEntry", "nt.DirEntry", in_forks=None)
def reduce_directory_entry(entry: Any, ctx: PackContext) -> Reduced:
    """Finds the entry again in the receiver, which lists each folder once. Only `os.scandir` can make one."""
    folder = entry.path[: -len(entry.name)]
    if not folder or not os.path.lexists(entry.path):
        raise Refusal("file-changed", "Its path no longer leads to a file.", "send the path in place of the entry")
    ctx.prelude["scandir", folder] = Call(_list_folder, folder)
    return _find_entry, (folder, entry.name)


def _list_folder(folder: Any) -> dict[object, object]:
    with os.scandir(folder) as entries:
        return {entry.name: entry for entry in entries}


def _find_entry(folder: object, name: object) -> object:
    return unpack_context.current().prelude["scandir", folder][name]


@adapter("_contextvars.ContextVar", in_forks=None)
def reduce_context_variable(variable: contextvars.ContextVar[Any], ctx: PackContext) -> Reduced:
    """Sends a variable by name if a module holds it, or that module's code would not see what is set in it."""
    known = ctx.state(names.Names)
    places = ctx.state(_module_variables).get(id(variable), [])
    place = next((place for place in places if known.by_name(variable, *place) is not None), None)
    context = contextvars.copy_context()
    # What comes back must not change the variables of the process that it comes back to.
    value = [context[variable]] if variable in context and (place is None or ctx.route.starts) else []
    if place is not None:
        return filled(names.load, place, _set, value)
    try:
        default = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        default = {}
    return filled(_make_context_variable, (variable.name, default), _set, value)


def _module_variables(ctx: PackContext) -> dict[int, list[tuple[str, str]]]:
    """Maps the id of each context variable among the modules' globals to the modules and names that it has."""
    found: dict[int, list[tuple[str, str]]] = {}
    for module_name, module in sys.modules.copy().items():
        if ownership.source_file(module) is not None:
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if type(value) is contextvars.ContextVar:
                    found.setdefault(id(value), []).append((module_name, name))
    return found


def _make_context_variable(name: str, default: dict[str, object]) -> object:
    return contextvars.ContextVar(name, **default)


def _set(variable: contextvars.ContextVar[object], value: list[object]) -> None:
    if value:
        variable.set(value[0])


@adapter("_contextvars.Context", in_forks=None)
def reduce_context(context: contextvars.Context, ctx: PackContext) -> Reduced:
    return filled(contextvars.Context, (), _fill_context, list(context.items()))


def _fill_context(context: contextvars.Context, items: list[tuple[contextvars.ContextVar[object], object]]) -> None:
    for variable, value in items:
        context.run(variable.set, value)
