"""accelerate's state, which is one for the whole process: makes it that of the rank."""

import importlib
import os
from typing import Any

from torchferry import _context

PREPARED = (
    "It was prepared for one process, so every rank would work through all the data alone.",
    "call `accelerator.prepare` inside the launched function",
)


def states() -> Any:
    return importlib.import_module("accelerate.state")


def shared(name: str) -> dict[str, Any]:
    """The one `__dict__` of all instances of a state's class."""
    return getattr(states(), name)._shared_state  # type: ignore[no-any-return]


def partial_state(*, cpu: bool) -> Any:
    """This process's `PartialState`, made anew if it does not know of the group that the process has joined since."""
    place, known = _context.current(), shared("PartialState")
    if not _context.has_group() or (known.get("process_index"), known.get("num_processes")) == (
        place.rank,
        place.world_size,
    ):
        return states().PartialState(cpu=cpu)
    import torch

    states().AcceleratorState._reset_state(reset_partial_state=True)
    for name, value in place.variables().items():  # a group of the user's own may have been made without them
        os.environ.setdefault(name, value)
    return states().PartialState(cpu=cpu or not torch.cuda.is_available())


def accelerator_state(settings: dict[str, Any]) -> Any:
    """This process's `AcceleratorState`, with the precision and the compiler of one that had these attributes."""
    cls, precision = states().AcceleratorState, settings.get("_mixed_precision")
    partial_state(cpu=settings.get("_cpu", False))
    if precision is None:  # a later `TrainingArguments` has emptied it, and it waits for the next `Accelerator`
        empty = object.__new__(cls)
        empty.__dict__ = shared("AcceleratorState")
        return empty
    if shared("AcceleratorState").get("_mixed_precision") != precision:
        cls._reset_state()
    return cls(mixed_precision=precision, dynamo_plugin=settings["dynamo_plugin"], _from_accelerator=True)
