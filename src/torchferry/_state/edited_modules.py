"""The user's modules whose files have changed since this process imported them.

A worker that imported such a file would run other code than its parent does. Python does not record what it imported,
so the candidates are compared with the functions that are live: the source as it was at an earlier start, the bytecode
cache, and the file. A worker imports the one that matches. If none does, the module crosses by value.
"""

import contextlib
import dataclasses
import functools
import importlib.machinery
import inspect
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Literal

import psutil

from torchferry import _context
from torchferry._compat import bytecode, import_hooks
from torchferry._util.objects import module_of


@dataclasses.dataclass(frozen=True)
class ChangedSources:
    #: The marshalled code to import in place of a file's, by module.
    earlier: dict[str, bytes] = dataclasses.field(default_factory=dict)
    #: The top-level names of what goes by value. A package goes whole, since its modules import one another.
    by_value: frozenset[str] = frozenset()
    #: For each module, a number that changes when its code does.
    versions: dict[str, int] = dataclasses.field(default_factory=dict)


class SourceRecords:
    def __init__(self) -> None:
        #: The answer at the last start of a worker, which holds for the messages to it.
        self.last_found = ChangedSources()
        #: In a worker: what its parent found, which its own workers need too.
        self.served, self.has_served = ChangedSources(), False
        #: Each file when it last matched its module: the spec, which a reload replaces, its time and size, its text.
        self.matched: dict[str, tuple[object, object, bytes]] = {}


def find(modules: Mapping[str, types.ModuleType]) -> None:
    records = _context.process.state(SourceRecords)
    earlier, by_value = dict(records.served.earlier), set(records.served.by_value)
    versions = {}
    for name, module in modules.items():
        file, spec = vars(module)["__file__"], vars(module).get("__spec__")
        if spec is None or not file.endswith(".py") or name in records.served.earlier:
            continue
        with contextlib.suppress(OSError):  # it has gone, and so cannot be imported either
            code = _imported_code(module, file, spec)
            if code is None:
                by_value.add(name.partition(".")[0])
            elif code is not True:
                earlier[name] = marshal.dumps(code)
            versions[name] = hash(records.matched[file][2] if file in records.matched else earlier.get(name))
    records.last_found = ChangedSources(earlier, frozenset(by_value), versions)


def _imported_code(module: types.ModuleType, file: str, spec: object) -> types.CodeType | Literal[True] | None:
    """True if the file still holds what `module` was made from, else that code, or None if it is lost."""
    status = os.stat(file)
    stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size
    is_new = max(status.st_mtime, status.st_ctime) > _started()  # a copy may keep the time of its original
    matched = _context.process.state(SourceRecords).matched
    old_spec, old_stamp, old_source = matched.get(file, (None, None, b""))
    if old_spec is spec:
        if old_stamp == stamp:
            return True
        before = _compile(old_source, file)
    else:
        before = bytecode.outdated_cache(file, status) if is_new else None
    if before is not None and _has_the_functions_of(module, before):
        return before
    source = pathlib.Path(file).read_bytes()
    # Another loader, such as pytest's, may have rewritten the code, which then matches no file.
    is_plain = type(getattr(spec, "loader", None)) is importlib.machinery.SourceFileLoader
    if is_new and (is_plain or old_spec is spec):
        now = _compile(source, file)
        if now is None or not _has_the_functions_of(module, now):
            return None
    matched[file] = spec, stamp, source
    return True


@functools.cache
def _started() -> float:
    return float(psutil.Process().create_time())


@functools.lru_cache(64)
def _compile(source: bytes, file: str) -> types.CodeType | None:
    try:
        return compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None


def _has_the_functions_of(module: types.ModuleType, code: types.CodeType) -> bool:
    # By name, since a reload leaves behind the functions that the file no longer has.
    known = set(bytecode.nested_code(code))
    defined = {inner.co_name for inner in known}
    live = _live_code(vars(module), module.__name__)
    return all(c in known for c in live if c.co_filename == module.__file__ and c.co_name in defined)


def _live_code(members: Mapping[str, object], module: str, within: str = "") -> Iterator[types.CodeType]:
    for name, member in list(members.items()):
        if type(member) in (classmethod, staticmethod, types.FunctionType):
            if code := getattr(inspect.unwrap(member), "__code__", None):  # type: ignore[arg-type]
                yield code
        elif isinstance(member, type) and (module_of(member), member.__qualname__) == (module, within + name):
            yield from _live_code(vars(member), module, f"{within}{name}.")


def serve(found: ChangedSources) -> None:
    """Has this worker import modules from the code that the parent found, and not from their files."""
    records = _context.process.state(SourceRecords)
    for name in () if records.has_served or _context.process.is_fork_of_caller else found.earlier:
        sys.modules.pop(name, None)  # `warm` may have had the template import the file
    if found.earlier.keys() - records.served.earlier.keys():
        import_hooks.surround(set(found.earlier), lambda usual: functools.partial(_execute, usual), is_innermost=True)
    records.served, records.has_served = found, True


def _execute(usual: import_hooks.Execute, module: types.ModuleType) -> None:
    if code := _context.process.state(SourceRecords).served.earlier.get(module.__name__):
        exec(marshal.loads(code), vars(module))
    else:  # The parent has reloaded it since.
        usual(module)
