"""The template process: it imports, forks a worker for each request, and reports how each ended.

It has one thread and never computes, so a fork of it is as clean as a new interpreter.
"""

import contextlib
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from typing import NoReturn

from torchferry._compat import cpython
from torchferry._util import pages
from torchferry._workers import handle, ipc, worker
from torchferry._workers.template import imports, spares
from torchferry._workers.template.client import TemplateClient, templates
from torchferry._workers.template.imports import ImportRequest, TemplateOutdated

#: A heap in huge pages is quicker to fork. Moving it there takes as long as a few launches, so that is done only after
#: this many new modules.
_MODULES_WORTH_MOVING = 200
#: How many spares there are before anyone has asked for a worker.
_FIRST_SPARES = 2


def main(requests: ipc.Connection, parent: ipc.Connection) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    TemplateServer(requests, parent).serve()


class TemplateServer:
    def __init__(self, client: ipc.Connection, parent: ipc.Connection) -> None:
        #: The connections to the parent and to each worker, which may want workers of its own.
        self._clients = [client]
        #: For each worker's id, the connection on which to report its exit.
        self._workers: dict[int, ipc.Connection] = {}
        self._spares = spares.Spares(self._run_fork)
        self._imports, self._parent, self._pid = imports.TemplateImports(), parent, os.getpid()
        self._is_importing, self._modules_in_huge_pages = False, 0
        self._woken, self._waker = ipc.pair()

    def serve(self) -> NoReturn:
        os.set_blocking(self._waker.fileno(), False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        with contextlib.suppress(FileNotFoundError):
            tempfile.gettempdir()  # Both handlers call this, and the first call takes a lock that is not reentrant.
        # With signals, neither a worker's exit nor the parent's has to wait for an import to finish.
        signal.signal(signal.SIGCHLD, lambda *_: self._reap() if self._is_importing else None)
        signal.signal(signal.SIGIO, lambda *_: self._end())
        ipc.signal_on_close(self._parent, os.getpid(), signal.SIGIO)
        while self._clients or self._workers:
            sources = [self._parent, self._woken, *self._clients]
            if not (ready := multiprocessing.connection.wait(sources, 0 if self._spares.is_due() else None)):
                self._fork_ahead()
            for source in ready:
                if source is self._parent:
                    self._end()
                elif source is self._woken:
                    os.read(source.fileno(), 4096)
                    self._reap()
                else:
                    self._answer(source)
        self._end()

    def _fork_ahead(self) -> None:
        if self._imports.unsafe is not None:
            self._spares.wanted = 0
            return
        # The heap moves only while there is no worker or spare, which would keep the old pages in memory.
        if len(sys.modules) > self._modules_in_huge_pages + _MODULES_WORTH_MOVING and not self._workers:
            self._modules_in_huge_pages = len(sys.modules)
            self._spares.renew()
            with contextlib.suppress(OSError):  # A sandbox may not list the mappings.
                pages.make_heap_huge()
        self._spares.fork_next()

    def _answer(self, client: ipc.Connection) -> None:
        """Serves one request. It comes with the status pipe and the worker's two connections if it is for a worker."""
        try:
            (request, blas_threads), descriptors = ipc.receive(client)
        except (EOFError, OSError):
            self._clients.remove(client)
            client.close()
            return
        ends = [ipc.adopt(fd) for fd in descriptors]
        if refusal := self._prepare(request):
            _send_status(ends[0] if ends else client, refusal)
        elif not ends and not self._workers:
            self._spares.wanted = max(self._spares.wanted, _FIRST_SPARES)
        elif ends and self._start(blas_threads, *ends):
            del ends[0]
        for end in ends:
            end.close()

    def _prepare(self, request: ImportRequest | None) -> TemplateOutdated | None:
        """Makes the imports that `request` needs. Returns why this template cannot serve it, if it cannot."""
        if request is not None and self._imports.unsafe is None:
            if reason := self._imports.mismatch(request):
                return TemplateOutdated(reason)
            if self._imports.missing(request):
                self._spares.renew()
                self._is_importing = True
                self._imports.load(request)
                self._is_importing = False
        return self._imports.unsafe

    def _start(self, blas_threads: int | None, status: ipc.Connection, *ends: ipc.Connection) -> bool:
        try:
            pid, connection = self._spares.take(blas_threads)
        except OSError as error:
            _send_status(status, error)
            return False
        _send_status(status, pid)
        self._workers[pid] = status
        self._clients.append(connection)
        with contextlib.suppress(OSError):  # The spare has died, which `_reap` will report.
            ipc.send(connection, None, [end.fileno() for end in ends])
        return True

    def _run_fork(self, requests: ipc.Connection) -> NoReturn:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGIO):
            signal.signal(number, signal.SIG_DFL)
        # What the imports made and clean up at exit, such as a temporary folder, is in use by other workers too.
        cpython.skip_finalizers_at_exit()
        templates().current = TemplateClient(self._pid, requests)  # The same template forks this worker's own workers.
        worker.main(*map(ipc.adopt, spares.wait_for_work(requests)[1]))

    def _reap(self) -> None:
        for pid in list(self._spares.pids):
            # This method is also a signal handler, and may run inside itself.
            with contextlib.suppress(ChildProcessError):
                ended, code = os.waitpid(pid, os.WNOHANG)
                self._spares.pids.discard(ended)
                if ended in self._workers:
                    if code != 0:
                        handle.remove_temp_folders(pid)
                    with self._workers.pop(pid) as status:
                        _send_status(status, os.waitstatus_to_exitcode(code))
                    self._spares.wanted = min(self._spares.wanted + 1, spares.MOST)

    def _end(self) -> NoReturn:
        """Kills all that this template has started, and exits."""
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        children = list(self._spares.pids)
        handle.kill_descendants([os.getpid()] if children else [])
        for pid in children:
            handle.kill_group(pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            handle.remove_temp_folders(pid)
        cpython.run_exit_handlers()
        os._exit(0)


def _send_status(status: ipc.Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # The process that asked has been interrupted, or has gone.
        ipc.send(status, message)
