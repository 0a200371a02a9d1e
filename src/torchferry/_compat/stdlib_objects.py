"""The private parts of the standard library's threads, executors, locks, weak references, archives and files."""

import collections
import multiprocessing.reduction
import operator
import sys
import tempfile
import threading
from typing import Any

from torchferry._util import objects

#: The attributes of a thread that are the user's. Its others tie it to this process, and differ between versions.
THREAD_OPTIONS = frozenset({"_name", "_daemonic", "_target", "_args", "_kwargs"})

#: The attributes that a copy's constructor must make afresh, by the kind of object.
THREAD_EXECUTOR_INTERNALS = ("_work_queue", "_idle_semaphore", "_threads", "_shutdown_lock")
PROCESS_EXECUTOR_INTERNALS = (
    *("_executor_manager_thread", "_executor_manager_thread_wakeup", "_processes", "_shutdown_lock"),
    *("_idle_worker_semaphore", "_queue_count", "_pending_work_items", "_call_queue", "_result_queue", "_work_ids"),
)
THREAD_POOL_INTERNALS = (
    *("_pool", "_state", "_ctx", "_inqueue", "_outqueue", "_quick_put", "_quick_get", "_taskqueue", "_cache"),
    *("_change_notifier", "_worker_handler", "_task_handler", "_result_handler", "_terminate"),
)
FUTURE_INTERNALS = ("_condition", "_waiters", "_done_callbacks")
RLOCK_INTERNALS = ("_block", "_owner", "_count")
WEAK_CONTAINER_INTERNALS = ("data", "_remove", "_pending_removals", "_iterating", "_dirty_len")
COMPRESSOR = ("compress", "_compressor", "_buffer")
DECOMPRESSOR = ("_decompressor", "_decrypter", "_readbuffer")
CLOSED_ZIP_MEMBER = ("_decompressor", "_decrypter", "_fileobj")
SOCKET_INTERNALS = ("_io_refs", "_closed")
#: Where a logger remembers which levels are enabled.
LEVEL_CACHE = "_cache"
#: Where a `TemporaryDirectory` keeps the `weakref.finalize` that deletes it.
FOLDER_FINALIZER = "_finalizer"

process_executor_options = operator.attrgetter("_max_workers", "_mp_context")
#: The second weak reference inside a `WeakMethod`.
function_reference = operator.attrgetter("_func_ref")
lock_of_zip = operator.attrgetter("_lock")
#: The file that a `Wave_write` writes to, which is None once it is closed.
file_of_sound = operator.attrgetter("_file")
#: Gives the reader inside a compressed file a new decompressor, at the start.
rewind = operator.methodcaller("_rewind")
reduce_socket = multiprocessing.reduction._reduce_socket  # type: ignore[attr-defined]


def thread_pool_options(pool: Any) -> tuple[object, ...]:
    """Returns a pool's size, its initializer, that initializer's arguments, and whether it still takes work."""
    return pool._processes, pool._initializer, pool._initargs, pool._state == "RUN"


def inner_locks(primitive: Any) -> tuple[Any, Any]:
    """Returns the condition inside an event, a semaphore or a barrier, and the lock inside that condition."""
    return primitive._cond, primitive._cond._lock


def permits(semaphore: Any) -> tuple[int, int]:
    """Returns how many permits of a semaphore are free, and how many it had at first.

    Unless bounded, it counts as 1.
    """
    return semaphore._value, getattr(semaphore, "_initial_value", 1)


def without_waiters(condition: Any) -> dict[str, Any]:
    """Returns a condition's attributes without its waiters. In a copy, a waiter would use up a `notify`."""
    return objects.attributes(condition) | {"_waiters": collections.deque()}


def empty_barrier(barrier: Any) -> dict[str, Any]:
    """Returns a barrier's attributes for a copy at which no thread has arrived."""
    return objects.attributes(barrier) | {"_count": 0, "_state": barrier._state if barrier.broken else 0}


def without_loop(primitive: Any) -> tuple[dict[str, Any], bool]:
    """Returns an asyncio primitive's attributes for an unlocked copy with no waiters, and whether it is locked."""
    state = objects.attributes(primitive)
    state.pop("_loop", None)
    state.update({name: collections.deque() for name in ("_waiters", "_getters", "_putters") if name in state})
    return (state | {"_locked": False}, True) if state.get("_locked") else (state, False)


def close_empty_member(member: Any) -> None:
    """Closes a member of a zip archive that has no file below it yet."""
    member._close_fileobj = False
    member.close()


def resume_member(member: Any, position: int) -> None:
    """Gives a member of a zip archive a new decompressor, and reads up to `position`.

    This repeats what its own `seek` does to go backwards. That method skips the step for members that are not
    compressed.
    """
    member._fileobj.seek(member._orig_compress_start)
    member._running_crc, member._compress_left = member._orig_start_crc, member._orig_compress_size
    member._left, member._readbuffer, member._offset, member._eof = member._orig_file_size, b"", 0, False
    member._decompressor = sys.modules["zipfile"]._get_decompressor(member._compress_type)
    member._decrypter = None
    if member._pwd:
        member._init_decrypter()
    member.seek(position)


def is_tar_stream(archive: Any) -> bool:
    return type(archive.fileobj).__name__ == "_Stream"


def is_writing_database(database: Any) -> bool:
    return database._index is not None and not database._readonly


def will_delete(wrapper: Any) -> bool:
    """Whether a `NamedTemporaryFile` has yet to delete its file."""
    return bool(wrapper._closer.delete and not wrapper._closer.close_called)


def disown(wrapper: Any) -> None:
    wrapper._closer.delete = False


def wrapper_internals(wrapper: Any) -> list[str]:
    # It caches the methods of its file, in closures that hold the closer.
    cached = [name for name, value in vars(wrapper).items() if getattr(value, "_closer", None) is wrapper._closer]
    return ["_closer", "delete", *cached]


def wrapper_arguments(wrapper: Any, *, deletes: bool) -> tuple[object, ...]:
    """Returns the class behind a `NamedTemporaryFile`, and the arguments that make one like it."""
    options = ("delete", "delete_on_close") if sys.version_info >= (3, 12) else ("delete",)
    values = [deletes and getattr(wrapper._closer, name) for name in options]
    return tempfile._TemporaryFileWrapper, wrapper.file, wrapper.name, *values


def target_module(thread: threading.Thread) -> str:
    return str(getattr(vars(thread).get("_target"), "__module__", ""))
