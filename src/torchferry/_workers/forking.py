"""Starts a worker as a fork of the caller, so that it inherits the user's objects and nothing need be pickled.

A fork inherits too much. It would write the caller's buffered output again, move the position of the caller's open
files, take the answers on its sockets, and run its exit and signal handlers. So the fork first lets go of all that.
From then on it is a worker like any other. `fork_safety` says whether the caller may be forked at all.
"""

import contextlib
import fcntl
import io
import os
import signal
import socket
import stat
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from torchferry import _context
from torchferry._compat import cpython, processes
from torchferry._devices import accelerator
from torchferry._graph import ownership
from torchferry._pickling import classes, remote, unpacking
from torchferry._pickling.pack_context import PackContext
from torchferry._state import delivery, destination
from torchferry._util import collection, objects
from torchferry._workers import ipc, output, threads, worker
from torchferry._workers.handle import Worker


class _OpenFile(NamedTuple):
    fd: int
    file: os.stat_result
    position: int

    def is_open(self) -> bool:
        """Returns whether `fd` is still this file. A fork handler or a thread may have reused the number."""
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self.fd), self.file)
        return False


def fork_all(workers: list[Worker], count: int, ctx: PackContext) -> None:
    """Adds forks of this process to `workers` until there are `count`. Each finds `ctx.inherited` as it unpacks."""
    writers = _writers(list(ctx.inherited.values()))
    output.flush_files(writers)  # Each fork would otherwise write what the buffers hold once more.
    readers = list(_readers(shared={file.fileno() for file in writers}))
    # With a token, an instance of the class comes back as one. Listing all classes takes longer than the forks do, and
    # is needed only for inherited objects that nobody has searched.
    for cls in ownership.user_classes() if ctx.inherited and not ctx.inherits_all else ownership.named_classes():
        classes.token_of(cls)
    threads.physical_cores()  # Each fork would otherwise look that up.
    while len(workers) < count:
        workers.append(handle := Worker())
        ends = list(map(ipc.inherited, handle.far_ends))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            if (pid := accelerator.fork()) == 0:
                _become_worker(ctx.inherited, readers, writers, *map(ipc.private, ends))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        handle.started(pid)


class _KnownWriters:
    """The regular files that were open for writing when all objects were last searched, and the objects found."""

    descriptors: frozenset[tuple[int, int, int]] = frozenset()
    writers: Sequence[weakref.ref[Any]] = ()


def _writers(inherited: list[Any]) -> list[Any]:
    """Returns the file objects that write: those that the workers are given, and those that libraries hold.

    Only a search of all objects finds the latter, and that takes longer than a launch. So it is repeated only when a
    file has been opened or closed. A notebook always has one open, for its history.
    """
    last, descriptors = _context.process.state(_KnownWriters), frozenset(_open_for_writing())
    found = [reference() for reference in last.writers]
    if descriptors - last.descriptors or not all(map(_is_writer, found)):
        found = list(filter(_is_writer, objects.instances(io.IOBase.__base__, collection.everything())))
        last.writers = list(map(weakref.ref, found))
    last.descriptors = descriptors
    return [*found, *filter(_is_writer, objects.instances(io.IOBase.__base__, inherited))]


def _open_for_writing() -> Iterator[tuple[int, int, int]]:
    for fd in _descriptors(stat.S_ISREG):
        with contextlib.suppress(OSError):  # Another thread has closed it.
            is_ours = os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:torchferry")
            if not is_ours and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                yield fd, (status := os.fstat(fd)).st_dev, status.st_ino


def _is_writer(file: Any) -> bool:
    with contextlib.suppress(Exception):  # The file is closed, or has no descriptor.
        return bool(file.writable()) and file.fileno() > 2 and objects.module_of(type(file)) == "_io"
    return False


def _descriptors(is_kind: Any) -> Iterator[int]:
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The descriptor of the listing itself has been closed by now.
            if fd > 2 and is_kind(os.fstat(fd).st_mode):
                yield fd


def _readers(shared: set[int]) -> Iterator[_OpenFile]:
    """Yields the files that can be read, with their present positions. The caller may read on after the fork."""
    for fd in _descriptors(lambda mode: stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        with contextlib.suppress(OSError):
            if fd not in shared and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                yield _OpenFile(fd, os.fstat(fd), os.lseek(fd, 0, os.SEEK_CUR))


def _become_worker(
    inherited: dict[int, object], readers: list[_OpenFile], writers: list[Any], connection: Any, parent: Any
) -> NoReturn:
    try:
        collection.freeze_inherited()
        _drop_handlers()
        _context.process.state(unpacking.SharedWriters).update(writers)
        _reopen(readers)
        _keep_private_in_forks(readers)
        _disconnect()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        _context.process.is_fork_of_caller = True
        _context.process.state(unpacking.InheritedObjects).update(inherited)
        _context.process.reset(_context.HiddenThreads)
        _context.process.reset()
        for module in (remote, classes, delivery, destination):
            module.after_fork()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    worker.main(connection, parent)


def _drop_handlers() -> None:
    """Drops the caller's exit and signal handlers, which would remove its folders, end its runs or save checkpoints."""
    cpython.forget_exit_handlers()
    processes.after_fork()
    signal.set_wakeup_fd(-1)
    for number in range(1, signal.NSIG):
        if callable(cpython.signal_handler(number)):
            signal.signal(number, signal.SIG_DFL)


def _reopen(readers: list[_OpenFile]) -> None:
    """Gives this process its own position in each file. Forks share one, and would read each other's records."""
    for fd, _, position in filter(_OpenFile.is_open, readers):
        flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT)
        own = os.open(f"/proc/self/fd/{fd}", flags)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, fd, os.get_inheritable(fd))
        os.close(own)


def _keep_private_in_forks(readers: list[_OpenFile]) -> None:
    """Has this worker's own forks, such as a loader's workers, reopen the inherited files too."""
    taken = threading.local()

    def before() -> None:
        still_open = filter(_OpenFile.is_open, readers)
        taken.readers = [reader._replace(position=os.lseek(reader.fd, 0, os.SEEK_CUR)) for reader in still_open]

    os.register_at_fork(before=before, after_in_child=lambda: _reopen(taken.readers))


def _disconnect() -> None:
    """Puts a dead socket in place of each connected one. Native code that used one would take the caller's answers."""
    with socket.socket(socket.AF_UNIX) as dead:
        for fd in list(_descriptors(stat.S_ISSOCK)):
            with contextlib.suppress(OSError), ipc.borrowed_socket(fd) as borrowed:
                if borrowed.getpeername():
                    os.dup2(dead.fileno(), fd, inheritable=False)
