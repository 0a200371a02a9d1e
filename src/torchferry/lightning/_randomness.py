"""The global generators' state, which goes out to the ranks and comes back from rank 0.

Lightning's own snapshot would start CUDA in the parent.
"""

from __future__ import annotations

import dataclasses
import importlib
import random
import sys
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class State:
    cpu: torch.Tensor
    python: Any
    numpy: Any
    #: None where CUDA has not started. Its generators then hold only what `torch.manual_seed` gave them.
    cuda: torch.Tensor | None


def capture() -> State:
    numpy = sys.modules.get("numpy.random")
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return State(torch.get_rng_state(), random.getstate(), numpy and numpy.get_state(), cuda)


def restore(state: State) -> None:
    torch.set_rng_state(state.cpu)
    random.setstate(state.python)
    if state.numpy is not None:
        importlib.import_module("numpy.random").set_state(state.numpy)
    # Both of these wait until CUDA starts, and the later one wins.
    if state.cuda is not None:
        torch.cuda.set_rng_state(state.cuda)
    elif torch.cuda.is_initialized():
        torch.cuda.manual_seed(torch.initial_seed())
