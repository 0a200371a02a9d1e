"""Loggers and handlers of `logging`.

Copies of a handler would each truncate and rotate the same file. So a handler stays in the parent, and a worker gets
one that forwards its records. A named logger goes by name, and `_workers.logs` forwards its records.
"""

import contextlib
import copy
import logging
import operator
from typing import Any

from torchferry._adapters import trial
from torchferry._adapters._parts import initialized, state_of, with_state
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced, Route, identity
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef
from torchferry._util.objects import module_of

_RELAYS = "torchferry._workers.logs"


@adapter("logging.Logger")
def reduce_logger(logger: logging.Logger, ctx: PackContext) -> Reduced:
    """Leaves a named logger to pickle. One that was made by calling the class is copied, with its handlers."""
    if logger.manager.loggerDict.get(logger.name) is logger:
        return NotImplemented
    return with_state(logger, state_of(logger) | {stdlib_objects.LEVEL_CACHE: {}})


class ForwardingHandler(logging.Handler):
    """Hands each record to a handler that has stayed in the parent, which alone writes, rotates and closes."""

    def __init__(self, ref: RemoteRef, level: int, filename: str | None) -> None:
        super().__init__(level)
        self.ref = ref
        if filename is not None:
            self.baseFilename = filename

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.ref.post(_handle, _sendable(record), self._relayed(record))
        except Exception:
            self.handleError(record)

    def _relayed(self, record: logging.LogRecord) -> list[str]:
        """Returns the names of the loggers whose handlers in the parent get this record anyway, through a relay.

        If the original handler is among those, it must not be given the record a second time.
        """
        chain = []
        logger: Any = logging.root if record.name == "root" else logging.root.manager.loggerDict.get(record.name)
        while isinstance(logger, logging.Logger):
            chain.append(logger)
            logger = logger.parent if logger.propagate else None
        if not any(self in logger.handlers for logger in chain):
            return []
        return [
            logger.name
            for logger in chain
            if any(module_of(type(handler)) == _RELAYS for handler in logger.handlers)
            # A relay leaves a file to the handler beside it that has the file's name.
            and not (self in logger.handlers and "baseFilename" in vars(self))
        ]

    def flush(self) -> None:
        # `logging` flushes every handler at exit, when the parent may have gone.
        with contextlib.suppress(ReferenceError, OSError, EOFError):
            self.ref.post(operator.methodcaller("flush"))

    def setFormatter(self, fmt: logging.Formatter | None) -> None:
        super().setFormatter(fmt)
        self.ref.post(logging.Handler.setFormatter, fmt)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("ref", "baseFilename"):
            raise AttributeError(name)
        return self.ref.call(getattr, name)


def _sendable(record: logging.LogRecord) -> logging.LogRecord:
    """Returns a copy of the record in which the message, the exception and whatever cannot cross are text."""
    record = copy.copy(record)
    if record.exc_info and not record.exc_text:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    record.msg, record.args, record.exc_info = record.getMessage(), None, None
    vars(record).update({k: repr(v) for k, v in vars(record).items() if not trial.crosses(v, Route.CALL)})
    return record


def _handle(handler: logging.Handler, record: logging.LogRecord, relayed: list[str]) -> None:
    """Runs in the parent, and handles the record unless a relay brings it to this handler too."""
    if not any(handler in logging.getLogger(name).handlers for name in relayed):
        handler.handle(record)


@adapter("logging.Handler")
def reduce_handler(handler: logging.Handler, ctx: PackContext) -> Reduced:
    if handler.lock is None:  # such as a NullHandler, which plain pickle takes
        return NotImplemented
    settings = handler.level, vars(handler).get("baseFilename")
    if isinstance(handler, ForwardingHandler):
        if ctx.route is Route.BYTES:
            return identity, (handler.ref.call(identity),)
        return _forwarded, (handler.ref, *settings)
    if ctx.route.starts:
        ctx.note(handler, "forwarded", "The handler stays in the parent, and records are sent to it.")
        return _forwarded, (ctx.leave(handler), *settings)
    ctx.note(handler, "renewed", "The handler arrives as a copy, which appends to its file if it has one.")
    ctx.on_commit(handler.flush)
    state = state_of(handler, ["lock"])
    if isinstance(handler, logging.FileHandler):
        state.update(stream=None, mode="a", delay=True)
    if "buffer" in state:  # the sender still has these records to write
        state["buffer"] = []
    return with_state(handler, state, initialized, logging.Handler)


def _forwarded(ref: RemoteRef, level: int, filename: str | None) -> Any:
    return ref.value if ref.is_here else ForwardingHandler(ref, level, filename)
