"""In a rank: the values that `Ranks.keep` has left there, and the user's code that they hold.

A call sends only the globals that its own code reaches. A kept model has code of its own, so the rank tells the caller
about that, and the caller sends its globals with each use of the handle.
"""

import gc
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from torchferry import _context
from torchferry._graph import code_refs, ownership, search
from torchferry._graph.variables import Key
from torchferry._pickling import classes
from torchferry._state import delivery
from torchferry._util.objects import module_of
from torchferry._writeback import placement


class Description(NamedTuple):
    """What a rank tells the caller about a kept value, after each call that has used it."""

    type_name: str
    #: The module and the qualified name of each class, with its token if it came by value.
    classes: set[tuple[str, str, classes.Token | None]]
    #: The module and the name of each global that its functions read.
    globals: set[tuple[str, str]]


class KeptValues:
    def __init__(self) -> None:
        #: The values, by the number of their handle.
        self.values: dict[int, Any] = {}
        #: The numbers of the values that the present call was given or has made, and of those in a failed call.
        self.used: set[int] = set()
        self.in_failed_call: set[int] = set()
        self._globals: dict[int, set[Key]] = {}

    def add(self, number: int, value: object) -> None:
        self.values[number] = value
        self.used.add(number)

    def release(self, numbers: Iterable[int]) -> None:
        has_cycles = False
        for number in numbers:
            has_cycles |= not getattr(type(self.values.get(number)), "is_freed_at_once", False)
            self._globals.pop(number, None)
            delivery.withdraw_value(self.values.pop(number, None))
        self._free_globals()
        if has_cycles:
            gc.collect()

    def may_hold_groups(self) -> bool:
        """Whether any value is the user's. What a `map` keeps has come from the caller, which has no group."""
        return not all(getattr(type(value), "is_freed_at_once", False) for value in self.values.values())

    def clear_stale_gradients(self) -> None:
        """Clears a failed call's gradients. They differ by rank, and the next pass would add to them."""
        values = [self.values[number] for number in self.in_failed_call & self.values.keys()]
        self.in_failed_call.clear()
        for tensor in placement.tensors(placement.find(values)):
            if tensor.is_leaf:
                tensor.grad = None

    def finish_call(self) -> dict[int, Description]:
        """Frees what the call alone needed, and describes the values that it has used."""
        descriptions = {number: self._describe(number) for number in self.used & self.values.keys()}
        self.used.clear()
        self._free_globals()
        return descriptions

    def _free_globals(self) -> None:
        delivery.withdraw_data(set().union(*self._globals.values()))

    def _describe(self, number: int) -> Description:
        """Searches a value for the user's classes and functions, and for the globals that those read."""
        value, keys = self.values[number], self._globals.setdefault(number, set())
        found = Description(type(value).__name__, set(), set())

        def read(code: types.CodeType, values: dict[str, Any]) -> list[object]:
            module = str(values.get("__name__"))
            used = [name for name in code_refs.global_names(code) if name in values and ownership.is_users(module)]
            found.globals.update((module, name) for name in used)
            keys.update((id(values), name) for name in used)
            return [values[name] for name in used]

        def parts(code: Any) -> Iterable[object]:
            if type(code) is types.FunctionType:
                return [*code_refs.code_inside(code), *read(code.__code__, code.__globals__)]
            if type(code) is types.GeneratorType:
                used = read(code.gi_code, code.gi_frame.f_globals) if code.gi_frame else []
                return [*gc.get_referents(code), *used]
            if not ownership.is_user_code(code):
                return ()
            found.classes.add((module_of(code), code.__qualname__, classes.known_token(code)))
            return code_refs.code_inside(code)

        is_code = (type, types.FunctionType, types.GeneratorType)
        search.Search(lambda cls: parts if issubclass(cls, is_code) else None).add([value])
        return found


def here() -> KeptValues:
    return _context.process.state(KeptValues)


def find(number: int) -> Any:
    """Returns this rank's value for the handle `number`. A handle is unpickled by a call of this function."""
    here().used.add(number)
    return here().values[number]


def ids_in_use() -> set[int]:
    """Returns the ids of the kept values that the present call uses. Changes to these are meant to stay."""
    kept = here()
    return {id(kept.values[number]) for number in kept.used if number in kept.values}
