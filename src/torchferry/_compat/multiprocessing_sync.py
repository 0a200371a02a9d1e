"""The private parts of `multiprocessing`'s semaphores, shared memory and managers, and the C library's `sem_t`."""

import ctypes
import importlib
import multiprocessing.synchronize
import multiprocessing.util
import operator
import platform
import sys
import sysconfig
from typing import Any

from torchferry._compat import raw_memory
from torchferry._util.objects import module_of

_SemLock = importlib.import_module("_multiprocessing").SemLock
#: The attributes of a manager that is only connected to its server, and of a `Finalize` that will not run.
WITHOUT_SERVER = {"_process": None}
SPENT_FINALIZER = dict.fromkeys(("_weakref", "_callback", "_args", "_kwargs", "_key"))
manager_of = operator.attrgetter("_manager")


def name_of(lock: Any) -> str | None:
    """Returns the name by which another process can open the semaphore now, or None if it has none."""
    native = vars(lock).get("_ferry_named", lock)._semlock
    try:
        return _SemLock._rebuild(0, native.kind, native.maxvalue, native.name).name if native.name else None
    except FileNotFoundError:  # the process that made it has let it go
        return None


def arguments_of(lock: Any) -> tuple[int, int, int]:
    """Returns the semaphore's kind, its present value and its highest. macOS tells only whether the value is zero."""
    native = lock._semlock
    return native.kind, int(not native._is_zero()) if sys.platform == "darwin" else native._get_value(), native.maxvalue


def make_named(cls: type, kind: int, value: int, maxvalue: int) -> Any:
    lock: Any = object.__new__(cls)
    multiprocessing.synchronize.SemLock.__init__(lock, kind, value, maxvalue, ctx=multiprocessing.get_context("spawn"))
    return lock


def open_named(cls: type, kind: int, maxvalue: int, name: str) -> Any:
    lock: Any = object.__new__(cls)
    lock.__setstate__((0, kind, maxvalue, name))
    # Without it, a loader worker that is forked while the rank holds the lock would take itself for the holder.
    multiprocessing.util.register_after_fork(lock, lambda lock: lock._semlock._after_fork())
    return lock


def has_waiters(lock: Any) -> bool:
    """Whether any thread or process is waiting on the semaphore.

    musl, and glibc since 2.21, count the waiters in the 32 bits after the value, on a 64-bit little-endian machine.
    """
    library, version = platform.libc_ver()
    is_glibc = library == "glibc" and (2, 21) <= tuple(map(int, version.split(".")[:2])) < (3,)
    is_musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
    if not (is_glibc or is_musl) or (raw_memory.WORD, sys.byteorder) != (8, "little"):
        raise raw_memory.unknown_layout(f"the C library ({library} {version} on {platform.machine()})")
    return bool(ctypes.c_uint32.from_address(lock._semlock.handle + 4).value)


def handle_field(lock: Any) -> ctypes.c_size_t:
    """Returns the field of the C object that holds the address of the `sem_t`, as a value that can be assigned."""
    native = lock._semlock
    offset = raw_memory.field_offset(native, ctypes.c_size_t, lambda word: word == native.handle)
    return ctypes.c_size_t.from_address(id(native) + offset)


def give_name(lock: Any) -> str:
    """Puts a named semaphore with the same value in the place of the lock's unnamed one, and returns the name.

    It exchanges the handle inside the C object, because queues, values and running threads hold that object's bound
    methods.
    """
    while (name := name_of(lock)) is None:
        arguments = arguments_of(lock)
        named = make_named(multiprocessing.synchronize.SemLock, *arguments)
        old, new = handle_field(lock), handle_field(named)
        if lock._semlock._get_value() == arguments[1]:  # else another thread has used it meanwhile
            old.value, new.value = new.value, old.value
            lock._ferry_named = named
    return name


def is_on_shared_heap(obj: object) -> bool:
    """Whether `obj` is a `RawValue` or a `RawArray`."""
    return module_of(type(getattr(obj, "_wrapper", None))) == "multiprocessing.heap"


def release_of(proxy: Any) -> Any:
    """Returns the `Finalize` that tells the manager when this proxy has gone, or None."""
    return vars(proxy).get("_close")


def started_its_server(manager: object) -> bool:
    return getattr(manager, "_process", None) is not None


def has_started(process: Any) -> bool:
    return process._popen is not None
