"""How the module behind a function's globals comes to exist in the receiver.

A function that crosses by value gets a real module as its globals wherever the receiver has one, so it shares its
state with the code that crossed by name, and plain `pickle` can find its classes there.
"""

import dataclasses
import enum
import importlib
import sys
from typing import Any

from torchferry._graph import ownership, variables
from torchferry._pickling import names
from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._state import delivery
from torchferry._state.main_script import Script


class Origin(enum.Enum):
    LIBRARY = "imported afresh"
    USER = "imported afresh, then given the sender's values"
    SCRIPT = "run again, then given the sender's values"
    SENT = "made from what is sent, under its own name"
    PRIVATE = "made from what is sent, and known to nothing else"


@dataclasses.dataclass(eq=False)
class Namespace:
    """A dictionary of globals. It arrives as a module."""

    values: dict[str, Any]
    name: str
    origin: Origin

    @property
    def is_made_there(self) -> bool:
        """Whether it is the user's, and the receiver runs its top level."""
        return self.origin in (Origin.USER, Origin.SCRIPT)

    def __reduce__(self) -> Reduced:
        if self.origin is Origin.LIBRARY or self.is_made_there:
            return importlib.import_module, (self.name,)
        attributes = {name: self.values[name] for name in variables.IDENTITY if name in self.values}
        if "__path__" in attributes:
            attributes["__path__"] = list(attributes["__path__"])
        return delivery.make_module, (self.name, attributes, self.origin is Origin.SENT)


class Namespaces:
    """Decides, for one payload, how each module behind the sent functions comes to exist in the receiver."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._names = ctx.state(names.Names)
        self._spaces: dict[int, Namespace] = {}
        #: Set where the receiver runs the main script's top level.
        self.script: Script | None = None

    def of(self, values: dict[str, Any]) -> Namespace:
        if id(values) not in self._spaces:
            name = "__main__" if values.get("__name__") in ownership.MAIN_NAMES else str(values.get("__name__"))
            self._spaces[id(values)] = Namespace(values, name, self._origin(values, name))
        return self._spaces[id(values)]

    def _origin(self, values: dict[str, Any], name: str) -> Origin:
        module = sys.modules.get(name)
        own = getattr(module, "__dict__", None) is values
        if own and self._names.importable(name):
            return Origin.LIBRARY if ownership.is_library(module) else Origin.USER
        if not own or self._ctx.route is Route.BYTES:
            return Origin.PRIVATE
        return Origin.SCRIPT if name == "__main__" and self.script else Origin.SENT
