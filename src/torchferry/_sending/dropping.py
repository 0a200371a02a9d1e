"""What arrives in place of an object that `unsendable="drop"` left out."""

from typing import Any, NoReturn

from torchferry._adapters.standins import SPECIAL
from torchferry._graph.variables import is_dunder
from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef


class Dropped:
    """Raises on any use, naming its path. Sent back to the process that dropped it, it is the original again."""

    __slots__ = ("__weakref__", "_ferry_parts")

    def __init__(self, path: str, why: str, ref: RemoteRef | None) -> None:
        object.__setattr__(self, "_ferry_parts", (path, why, ref))

    def __getattr__(self, name: str) -> NoReturn:
        # Pickle and `copy` probe for dunders, which must not reach the object.
        if is_dunder(name):
            raise AttributeError(name)
        _refuse(self)

    def __reduce__(self) -> Reduced:
        """Copying a model, or saving it, is no use of its parts."""
        return Dropped, (*self._ferry_parts[:2], None)

    def __repr__(self) -> str:
        return f"<{self._ferry_parts[0]}, which was not sent to this process>"


def _refuse(dropped: Any, /, *args: object, **kwargs: object) -> NoReturn:
    path, why, _ = dropped._ferry_parts
    # Not an AttributeError, which `hasattr` and a module's `__getattr__` would swallow.
    raise RuntimeError(f"`{path}` is used here, but was not sent to this process: {why}")


for _name in {*SPECIAL, "__setattr__", "__delattr__", "__fspath__"} - {"__str__"}:
    setattr(Dropped, _name, _refuse)


@adapter(f"{__name__}.Dropped")
def reduce_dropped(dropped: Any, ctx: PackContext) -> Reduced:
    path, why, ref = dropped._ferry_parts
    ctx.keep(ref)
    ctx.note(dropped, "dropped", "A stand-in arrives, which raises if it is used.")
    return _arrive, (path, why, None if ctx.route is Route.BYTES else ref)


def _arrive(path: str, why: str, ref: RemoteRef | None) -> object:
    return ref.value if ref is not None and ref.is_here else Dropped(path, why, ref)
