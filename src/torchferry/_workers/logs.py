"""Gets a worker's log records to the parent's handlers, once each.

A worker cannot have copies of the handlers: several processes would rotate one file, and a test's capture would see
nothing. So it takes on the parent's levels, and a `_LogRelay` sends each record to the parent. A worker that runs the
script's top level may have made some of the same handlers and filters itself. The relay names those, and the parent
skips them.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._compat import cpython

_SIMPLE = (str, int, float, bool, type(None))
_IDENTITY, _REMEMBERED = "_ferry_identity", 256
#: The level, `propagate` and `disabled` of a new logger.
_AS_NEW = (logging.NOTSET, True, False)


def _destination(handler: logging.Handler) -> str:
    """Returns enough to tell that a handler in a worker writes to the same place as one in the parent."""
    return str(getattr(handler, "baseFilename", type(handler).__qualname__))


def _has_own_handlers(logger: logging.Logger) -> bool:
    """Returns whether `logger` has handlers that need a relay. Importing torch gives a worker torch's own."""
    usual = {logging.NullHandler, logging.StreamHandler} if logger.name.startswith("torch.") else {logging.NullHandler}
    return not usual.issuperset(map(type, logger.handlers))


def _is_set_up(logger: logging.Logger) -> bool:
    """Returns whether `logger` differs from a new one. Most of a process's hundreds of loggers do not."""
    return bool(logger.level or logger.disabled or not logger.propagate or logger.handlers or logger.filters)


class LogSettings:
    """A snapshot of this process's loggers, taken when the object is made."""

    def __init__(self) -> None:
        known = logging.root.manager.loggerDict.copy().items()
        loggers = {name: logger for name, logger in known if isinstance(logger, logging.Logger) and _is_set_up(logger)}
        loggers[""] = logging.root
        self.with_handlers = {name for name, logger in loggers.items() if _has_own_handlers(logger)}
        if isinstance(logging.lastResort, _LogRelay):
            self.with_handlers.add("")
        self.has_filters = any(not name.startswith("torch.") for name, logger in loggers.items() if logger.filters)
        settings = {name: (logger.level, logger.propagate, logger.disabled) for name, logger in loggers.items()}
        always = {"", *self.with_handlers}
        #: The level, `propagate` and `disabled` of each logger that is not as a new one would be, or has handlers.
        self.loggers = {name: values for name, values in settings.items() if values != _AS_NEW or name in always}
        #: Loggers of a library's own class, which a worker must leave to that library to make.
        self.special = {name for name in self.loggers if name and type(loggers[name]) is not logging.Logger}
        self.disabled_up_to = logging.root.manager.disable
        self.level_names = cpython.level_names()
        self.captures_warnings = getattr(sys.modules["warnings"].showwarning, "__module__", None) == "logging"

    def update(self, earlier: "LogSettings") -> None:
        """Applies these settings in a rank that has had the `earlier` ones."""
        for name in earlier.with_handlers - self.with_handlers:
            logger = logging.getLogger(name)
            logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _LogRelay)]
        self.loggers = dict.fromkeys(earlier.loggers, _AS_NEW) | self.loggers
        self.apply(replace_handlers=True)

    def apply(self, *, replace_handlers: bool) -> None:
        """Applies these settings in a worker, and has it `relay` its records."""
        for level, name in self.level_names.items():
            logging.addLevelName(level, name)
        for name, logger in self._existing(self.loggers):
            logger.level, logger.propagate, logger.disabled = self.loggers[name]
        logging.disable(self.disabled_up_to)  # This also empties each logger's cache of levels.
        if self.captures_warnings:
            logging.captureWarnings(True)
        self.relay(replace_handlers=replace_handlers)

    def relay(self, *, replace_handlers: bool) -> None:
        """Has a worker send its records to the parent's handlers.

        With `replace_handlers`, the parent's handlers are the only ones, as on one device. Without it, as in the
        drop-ins, the worker keeps its own handlers and `basicConfig` still works in it.
        """
        for name, logger in self._existing(self.with_handlers):
            if replace_handlers or logger.handlers:
                logger.handlers = [*(() if replace_handlers else logger.handlers), _LogRelay(name)]
        if self.has_filters or (not replace_handlers and self.with_handlers):
            logging.lastResort = _LogRelay(None)

    def _existing(self, names: Iterable[str]) -> list[tuple[str, logging.Logger]]:
        """Returns these loggers with their names, except the special ones that their library has yet to make."""
        made = logging.root.manager.loggerDict
        return [(name, logging.getLogger(name)) for name in names if name not in self.special or name in made]


class _LogRelay(logging.Handler):
    """Stands in for the handlers of one logger in the parent, or with None, for all that a record would reach."""

    def __init__(self, logger: str | None) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: _field(value) for name, value in vars(record).items() if name not in ("msg", "args")}
            fields |= {**_message(record), "exc_info": None}
            fields.pop(_IDENTITY, None)
            identity = vars(record).setdefault(_IDENTITY, os.urandom(8).hex())
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            beside = [] if self._logger is None else logging.getLogger(self._logger).handlers
            served = [_destination(handler) for handler in beside if handler is not self]
            assert _context.process.parent is not None
            applied = list(map(_name_of, _logger_of(record).filters))
            arguments = self._logger, fields, served, applied, identity
            _context.process.parent.tell(_context.process.ancestors[0], _handle, arguments)
        except Exception:
            self.handleError(record)


class _Shown(str):
    """Stands in for an argument of a record that may not be able to cross."""

    representation = ""
    #: The value of a tensor or of another library's number, for `%f` and `%d`.
    number: float

    def __repr__(self) -> str:
        return self.representation

    def __float__(self) -> float:
        return float(self.number)

    def __int__(self) -> int:
        return int(self.number)


def _shown(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return value
    if type(value) is dict:
        return dict(map(_shown, value.items()))
    if type(value) in (list, tuple):
        return type(value)(map(_shown, value))
    (shown := _Shown(value)).representation = repr(value)
    if hasattr(type(value), "__float__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # The value has several elements.
            shown.number = value.item() if hasattr(value, "item") else float(value)
    return shown


def _field(value: object) -> object:
    return getattr(shown := _shown(value), "number", shown)


def _message(record: logging.LogRecord) -> dict[str, object]:
    """Returns the record's `msg` and `args`. They stay apart where possible, since a filter may read them."""
    text = record.getMessage()
    with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError, RecursionError):
        message, args = _shown(record.msg), _shown(record.args)
        if (str(message) % args if args else str(message)) == text:
            return {"msg": message, "args": args}
    return {"msg": text, "args": ()}


def _logger_of(record: logging.LogRecord) -> logging.Logger:
    return logging.getLogger(None if record.name == "root" else record.name)


def _name_of(record_filter: object) -> str:
    """Returns a name for a filter, which is the same in a worker that has made the filter by running the same code."""
    line = getattr(getattr(record_filter, "__code__", None), "co_firstlineno", None)
    return f"{getattr(record_filter, '__qualname__', type(record_filter).__qualname__)}:{line}"


class _Filtered(dict[str, logging.LogRecord | None]):
    """The latest records, as the filters have left them.

    A record arrives once for each logger that has handlers, and a filter must see it only once.
    """


def _filter(record: logging.LogRecord, applied: list[str], identity: str) -> logging.LogRecord | None:
    """In the parent: applies the logger's filters, except those that the worker has `applied` already."""
    if identity not in (known := _context.process.state(_Filtered)):
        lacking = logging.Filterer()
        lacking.filters = [each for each in _logger_of(record).filters if _name_of(each) not in applied]
        answer = lacking.filter(record)
        known[identity] = answer if isinstance(answer, logging.LogRecord) else record if answer else None
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
    return known[identity]


def _handle(name: str | None, fields: dict[str, object], served: list[str], applied: list[str], identity: str) -> None:
    """In the parent: gives a record to the handlers of logger `name`, except those that the worker has `served`."""
    if (record := _filter(logging.makeLogRecord(fields), applied, identity)) is None:
        return
    if name is None:
        _logger_of(record).callHandlers(record)
        return
    for handler in logging.getLogger(name).handlers or filter(None, [logging.lastResort]):
        if record.levelno >= handler.level and _destination(handler) not in served:
            handler.handle(record)
