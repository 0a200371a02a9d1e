"""Forks workers from a process that holds their bulk data, so that they share its memory."""

import contextlib
import os

from torchferry._pickling import bulk
from torchferry._pickling.packing import Payload
from torchferry._workers import ipc, state
from torchferry._workers.handle import Worker
from torchferry._workers.template_client import TemplateClient, TemplateRequest, templates


class SharedData:
    """What workers that start together share. Their bulk data is encoded once, and decoded once, in a data template."""

    def __init__(self, *, is_for_one: bool = False) -> None:
        self.tables: dict[int, bulk.Table] = {}
        self._is_for_one = is_for_one
        self._process: state.ProcessState | None = None
        self._template: TemplateClient | None = None
        #: The template that the last of them came from, and the modules that it was checked for.
        self._checked: tuple[TemplateClient | None, list[str]] | None = None

    def process(self) -> state.ProcessState:
        """The caller's state when the first of them started."""
        self._process = self._process or state.ProcessState()
        return self._process

    def fork_all(
        self, workers: list[Worker], payload: Payload, modules: list[str], count: int, blas: int | None
    ) -> None:
        """It adds fewer where there is no template."""
        if not self._is_for_one:
            self._fork_with_data(workers, payload, modules, count, blas)
        if len(workers) < count:
            with (known := templates()).lock:
                is_checked = self._checked == (known.current, modules)
                known.fork_all(workers, modules, count, TemplateRequest(None, blas), is_checked=is_checked)
                self._checked = known.current, modules

    def _fork_with_data(
        self, workers: list[Worker], payload: Payload, modules: list[str], count: int, blas: int | None
    ) -> None:
        """It may add fewer. A worker that starts in any other way decodes the data for itself."""
        used = payload.ctx.state(bulk.References)
        self.tables = {key: each.table for key, each in used.items()}  # a `__getstate__` may make new ones each time
        if not (encoded := {table.token: table.data for table in self.tables.values()}):
            return
        self._template = self._template or self._start_template(encoded, modules, blas)
        while self._template is not None and len(workers) < count:
            workers.append(worker := Worker())
            if self._template.fork(worker, TemplateRequest(None, blas)) is not None:
                workers.pop().close()
                self.close()

    def _start_template(self, encoded: dict[int, bytes], modules: list[str], blas: int | None) -> TemplateClient | None:
        started: list[Worker] = []
        try:
            with templates().lock:
                templates().fork_all(started, modules, 1, TemplateRequest(None, blas, is_for_data=True))
            for process in started:
                with contextlib.suppress(ConnectionError):
                    ipc.send(process.connection, encoded)
                    return TemplateClient(process.pid, ipc.adopt(os.dup(process.connection.fileno())))
            return None
        finally:
            for process in started:
                process.close()

    def close(self) -> None:
        if self._template is not None:
            self._template.requests.close()
            self._template = None
