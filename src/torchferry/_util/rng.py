"""Seeds, and the generators of torch, numpy and `random` behind one set of verbs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib
import random
import sys
from typing import Any

import torch

from torchferry._compat import dataloader


def derive(*parts: object) -> int:
    """A 63-bit number that depends on `parts` alone, in any process. Adding would make (1, 0) equal (0, 1)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def _numpy() -> Any:
    # numpy loads its `random` on first use, which may be inside a sampler, after the seeding.
    return sys.modules["numpy"].random if sys.modules.get("numpy") else None


def is_generator(obj: object) -> bool:
    numpy = _numpy()
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(obj), kinds)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def clone(generator: Any) -> Any:
    """An independent generator in the same state. One that has no state gives way to one that can be seeded."""
    return random.Random(0) if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def peek(generator: Any) -> float:
    """The next number that `generator` would give."""
    spare = clone(generator)
    if isinstance(spare, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=spare, device=spare.device).item()
    return float(spare.random())


@dataclasses.dataclass(frozen=True)
class GlobalState:
    """The state of the global generators. Capturing it does not start CUDA."""

    cpu: torch.Tensor
    python: Any
    numpy: Any
    #: None where CUDA has not started. Its generators then hold only what `torch.manual_seed` gave them.
    cuda: torch.Tensor | None

    @classmethod
    def capture(cls) -> GlobalState:
        numpy, cuda = _numpy(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.get_rng_state(), random.getstate(), numpy and numpy.get_state(), cuda)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        if self.numpy is not None:
            importlib.import_module("numpy.random").set_state(self.numpy)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)
        elif torch.cuda.is_initialized():
            torch.cuda.manual_seed(torch.initial_seed())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seeds every global generator with a number below 2**32. `device` is the one that this process computes on."""
    random.seed(seed)
    if torch.backends.cuda.is_built() or (device is not None and device.type != "cpu"):
        torch.manual_seed(seed)
    else:  # that one takes milliseconds, to record a stack for each kind of accelerator
        torch.default_generator.manual_seed(seed)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random").seed(seed)


def _global_generators() -> list[tuple[Any, Any, Any]]:
    """The functions that get, set and seed each global generator."""
    found: list[tuple[Any, Any, Any]] = [
        (torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
        (random.getstate, random.setstate, random.seed),
    ]
    if numpy := _numpy():
        found.append((numpy.get_state, numpy.set_state, numpy.seed))
        # `default_rng()` asks the system for its seed. It is sent to `random`, which every rank has seeded alike.
        entropy = dataloader.numpy_entropy(numpy)
        use = functools.partial(entropy.__setitem__, "randbits")
        found.append((lambda: entropy["randbits"], use, lambda _: use(random.getrandbits)))
    if torch.cuda.is_initialized():
        found.append((torch.cuda.get_rng_state, torch.cuda.set_rng_state, torch.cuda.manual_seed))
    return found


class Isolated:
    """While entered, the global generators follow a sequence of their own, which goes on at the next entry.

    So a lazy sampler draws the same numbers in every rank, whatever the training loop draws between two batches.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._generators = _global_generators()
        self._inside: list[Any] = []
        self._outside: list[Any] = []

    def __enter__(self) -> None:
        self._outside = [get() for get, _, _ in self._generators]
        for index, (_, restore, seed) in enumerate(self._generators):
            if self._inside:
                restore(self._inside[index])
            else:
                seed(self._seed)

    def __exit__(self, *_: object) -> None:
        """Leaving early is allowed; the second exit does nothing."""
        outside, self._outside = self._outside, []
        if outside:
            self._inside = [get() for get, _, _ in self._generators]
            for (_get, restore, _seed), state in zip(self._generators, outside, strict=True):
                restore(state)


def part_ways(rank: int) -> None:
    """Give this rank global generators of its own, so that dropout and augmentation differ. Rank 0 keeps what it has.

    The seed's upper half marks it as ours. It is part of torch's random state, so a state restored from a checkpoint
    is left alone, and one that the user has seeded again is not.
    """
    mark = derive("rank", rank) >> 32
    if rank == 0 or torch.initial_seed() >> 32 == mark:
        return
    seed = derive(peek(torch.default_generator), rank) % 2**32
    torch.manual_seed(mark << 32 | seed)
    random.seed(derive(seed, "random"))
    if numpy := _numpy():
        numpy.seed(derive(seed, "numpy") % 2**32)
