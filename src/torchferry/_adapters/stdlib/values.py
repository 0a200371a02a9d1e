"""Plain values, nearly all of the standard library, that pickle refuses, or gets wrong, and that have an exact copy."""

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

from torchferry._adapters._parts import built, state_of, with_state
from torchferry._pickling import names, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter
from torchferry._util.objects import module_of


@adapter("_struct.Struct", "builtins.Struct", in_forks=None)
def reduce_struct(layout: struct.Struct, ctx: PackContext) -> Reduced:
    # Python 3.12 compiles the format in `__new__`, and the others in `__init__`.
    steps = [(struct.Struct.__init__, layout.format)]
    return with_state(layout, state_of(layout), struct.Struct.__new__, layout.format, then=steps)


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
    return with_state(decoder, state_of(decoder, ["scan_once"]), then=[(_add_scanner,)])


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


@adapter("random.SystemRandom", "absl.flags._flag.Flag", in_forks=None)
@adapter(*(f"codecs.Stream{kind}" for kind in ("ReaderWriter", "Reader", "Writer", "Recoder")), in_forks=None)
def reduce_to_attributes(obj: object, ctx: PackContext) -> Reduced:
    """Copies a plain object that refuses to be pickled, although its attributes are all of its state.

    `SystemRandom` refuses since it has no state to save, a flag so that nobody stores one, and what `codecs.open`
    returns because its file would.
    """
    return with_state(obj, state_of(obj))


@adapter("argparse.Action", "argparse._ActionsContainer", in_forks=None)
def reduce_parser_part(part: object, ctx: PackContext) -> Reduced:
    """Keeps `argparse.SUPPRESS` the same object, since argparse compares that string by identity.

    With a copy of it, `help` would turn up among the parsed arguments.
    """
    suppressed = [name for name, value in vars(part).items() if value is sys.modules["argparse"].SUPPRESS]
    return with_state(part, state_of(part) | dict.fromkeys(suppressed, Call(names.load, "argparse", "SUPPRESS")))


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
    place, context = ctx.state(names.Names).as_global(variable), contextvars.copy_context()
    # What comes back must not change the variables of the process that it comes back to.
    sends_value = variable in context and (place is None or ctx.route.starts)
    steps = [(contextvars.ContextVar.set, context[variable])] if sends_value else []
    if place is not None:
        return built(names.load, place, *steps)
    try:
        default = {"default": contextvars.Context().run(variable.get)}
    except LookupError:
        default = {}
    return built(functools.partial(contextvars.ContextVar, **default), (variable.name,), *steps)


@adapter("_contextvars.Context", in_forks=None)
def reduce_context(context: contextvars.Context, ctx: PackContext) -> Reduced:
    steps = [(contextvars.Context.run, variable.set, value) for variable, value in context.items()]
    return built(contextvars.Context, (), *steps)
