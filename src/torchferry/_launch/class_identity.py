"""Results among an engine's ranks. Each ran the script itself, so each has its own twin of the script's classes."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable
from typing import Any

from torchferry._launch import events
from torchferry._pickling import names, packing
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked

Name = tuple[str, str]

_unpacking: contextvars.ContextVar[Twins] = contextvars.ContextVar("twins")


class Twins:
    """The user's classes as they are before the call. Of several with one name, the latest."""

    def __init__(self) -> None:
        modules = {*names.MAIN_NAMES, *names.user_modules()}
        self.classes: dict[Name, type] = {}
        waiting: list[type] = [object]
        while waiting:
            base = waiting.pop()
            subclasses: list[type] = type.__subclasses__(base)
            for cls in subclasses:
                if cls.__base__ is base:
                    waiting.append(cls)
                    module = vars(cls).get("__module__")
                    if isinstance(module, str) and module in modules:
                        self.classes[module, cls.__qualname__] = cls

    def keep_common(self, by_rank: Iterable[set[Name]]) -> None:
        self.classes = {name: self.classes[name] for name in set(self.classes).intersection(*by_rank)}

    def pack(self, obj: object) -> bytes:
        plan = packing.attempt(Route.CALL)
        plan.substitutes = {id(cls): (_twin, key) for key, cls in self.classes.items()}
        try:
            payload = packing.pack(obj, plan)
        except Exception:
            payload = None
        payload = payload or checked.pack(obj, Route.CALL, lambda: events.roots(obj))  # which names the culprit
        payload.close()
        return payload.data

    def unpack(self, data: bytes | memoryview) -> Any:
        token = _unpacking.set(self)
        try:
            return checked.unpack(data)
        finally:
            _unpacking.reset(token)


def _twin(module: str, qualname: str) -> type:
    return _unpacking.get().classes[module, qualname]
