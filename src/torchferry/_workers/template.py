"""The template process: it imports, forks a worker for each request, and reports how each ended.

It has one thread and never computes, so a fork of it is as clean as a new interpreter.
"""

import contextlib
import gc
import multiprocessing.connection
import os
import signal
import tempfile
from typing import NoReturn

from torchferry._compat import cpython
from torchferry._pickling import ownership
from torchferry._workers import handle, imports, ipc, start, threads, worker
from torchferry._workers.imports import ImportRequest, TemplateOutdated


def main(requests: ipc.Connection, parent: ipc.Connection) -> NoReturn:
    gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    TemplateServer(requests, parent).serve()


class TemplateServer:
    def __init__(self, client: ipc.Connection, parent: ipc.Connection) -> None:
        #: The parent, and each worker, which may want workers of its own.
        self._clients = [client]
        self._statuses: dict[int, ipc.Connection] = {}
        self._imports = imports.TemplateImports()
        self._parent = parent
        self._woken, self._waker = ipc.pair()

    def serve(self) -> NoReturn:
        os.set_blocking(self._waker.fileno(), False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        with contextlib.suppress(FileNotFoundError):
            tempfile.gettempdir()  # both handlers call it, and the first call takes a lock that is not reentrant
        signal.signal(signal.SIGCHLD, lambda *_: self._reap())
        # A signal, so that the parent's death also cuts short an import.
        signal.signal(signal.SIGIO, lambda *_: self._end())
        ipc.signal_on_close(self._parent, os.getpid(), signal.SIGIO)
        while (self._clients or self._statuses) and not self._parent.poll():
            sources = [self._woken, self._parent, *self._clients]
            for ready in multiprocessing.connection.wait(sources):
                if ready is self._woken:
                    os.read(sources[0].fileno(), 4096)
                    self._reap()
                elif ready is not self._parent:
                    self._answer(ready)
        self._end()

    def _answer(self, client: ipc.Connection) -> None:
        try:
            (request, blas_threads), descriptors = ipc.receive(client)
        except (EOFError, OSError):
            self._clients.remove(client)
            client.close()
            return
        ends = [ipc.adopt(fd) for fd in descriptors]
        refusal = self._prepare(request)
        if ends and refusal is None:
            threads.preset(blas_threads)
            self._fork(*ends)
        elif ends:
            _send_status(ends[0], refusal)
            for end in ends:
                end.close()

    def _prepare(self, request: ImportRequest | None) -> TemplateOutdated | None:
        if request is not None and self._imports.unsafe is None:
            if reason := self._imports.mismatch(request):
                return TemplateOutdated(reason)
            self._imports.load(request)
            # Each worker would otherwise do these for itself.
            threads.find_pools()
            ownership.user_modules()
        return self._imports.unsafe

    def _fork(self, status: ipc.Connection, connection: ipc.Connection, parent: ipc.Connection) -> None:
        ours, theirs = ipc.pair()
        kept = [ipc.inherited(end) for end in (connection, parent, theirs)]
        template = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            _send_status(status, error)
            kept += status, ours
        else:
            if pid == 0:
                self._become_worker(template, *map(ipc.private, kept))
            self._clients.append(ours)
            _send_status(status, pid)
            self._statuses[pid] = status
        for end in kept:
            end.close()

    def _become_worker(
        self, template: int, connection: ipc.Connection, parent: ipc.Connection, requests: ipc.Connection
    ) -> NoReturn:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGIO):
            signal.signal(number, signal.SIG_DFL)
        # What the imports made and clean up at exit, such as a temporary folder, is in use by other workers too.
        cpython.skip_finalizers_at_exit()
        gc.enable()
        start.templates().current = start.TemplateClient(template, requests)  # it forks this worker's workers too
        worker.main(connection, parent)

    def _reap(self) -> None:
        for pid in list(self._statuses):
            with contextlib.suppress(ChildProcessError):  # this also runs as a signal handler, within itself
                ended, code = os.waitpid(pid, os.WNOHANG)
                if ended:
                    if code != 0:
                        handle.remove_temp_folders(pid)
                    with self._statuses.pop(pid) as status:
                        _send_status(status, os.waitstatus_to_exitcode(code))

    def _end(self) -> NoReturn:
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        workers = list(self._statuses)
        handle.kill_descendants([os.getpid()] if workers else [])
        for pid in workers:
            handle.kill_group(pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            handle.remove_temp_folders(pid)
        cpython.run_exit_handlers()
        os._exit(0)


def _send_status(status: ipc.Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # whoever asked has been interrupted, or has gone
        ipc.send(status, message)
