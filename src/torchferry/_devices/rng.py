"""Seeds, copies and restores the generators of torch, numpy and `random`, which each have their own methods for that.

Importing this does not import torch, which a worker may never need.
"""

import contextlib
import copy
import ctypes
import dataclasses
import hashlib
import importlib
import os
import random
import sys
from typing import TYPE_CHECKING, Any

from torchferry import _context
from torchferry._compat.accelerators import pending_seeds
from torchferry._devices import accelerator

if TYPE_CHECKING:
    import torch


def derive(*parts: object) -> int:
    """Returns a 63-bit seed that depends on `parts` alone, in any process.

    It hashes them, since a sum such as `seed + rank` would be the same for (1, 0) and (0, 1).
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def numpy_random() -> Any:
    """Returns `numpy.random`, or None if numpy is not imported."""
    # This makes numpy load `random` now. Otherwise it might load inside a sampler, after the seeding.
    return sys.modules["numpy"].random if sys.modules.get("numpy") else None


def is_generator(obj: object) -> bool:
    return makes_generators(type(obj))


def makes_generators(cls: type) -> bool:
    """Whether the instances of `cls` are generators of random numbers."""
    numpy, of_torch = numpy_random(), getattr(sys.modules.get("torch"), "Generator", ())
    kinds = (of_torch, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(cls, kinds)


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
    """Returns an independent generator in the same state.

    A `SystemRandom` has no state, so a generator that can be seeded takes its place.
    """
    return random.Random(0) if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)


def reseed(generator: Any, seed: int) -> None:
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def peek(generator: Any) -> float:
    """Returns the next number that `generator` would give, without advancing it."""
    import torch

    spare = clone(generator)
    if isinstance(spare, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=spare, device=spare.device).item()
    return float(spare.random())


def device_state(device: "torch.device") -> bytes:
    """Returns the state of the default generator of `device`, which need not be the current one."""
    import torch

    is_cpu = device.type == "cpu"
    state = torch.default_generator.get_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)
    return ctypes.string_at(state.data_ptr(), len(state))


def set_device_state(device: "torch.device", data: bytes) -> None:
    import torch

    state = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    torch.set_rng_state(state) if device.type == "cpu" else accelerator.set_rng_state(state)


def seed_device(device: "torch.device", seed: int) -> None:
    import torch

    torch.default_generator.manual_seed(seed) if device.type == "cpu" else accelerator.manual_seed(seed)


class _Deferred:
    """A state that was restored before the accelerator had started. Applying it would have started the driver.

    `capture` returns its device state for as long as the user has not seeded again.
    """

    state: "GlobalState | None" = None
    seeds: object = None

    def device_state(self, cpu: "torch.Tensor") -> "torch.Tensor | None":
        if self.state is None:
            return None
        holds = self.state.cpu.equal(cpu) if self.seeds is None else self.seeds == pending_seeds(accelerator.module())
        return self.state.device if holds else None


@dataclasses.dataclass(frozen=True)
class GlobalState:
    """The state of the global generators. Neither capturing nor restoring it starts an accelerator in a caller."""

    cpu: "torch.Tensor"
    python: Any
    numpy: Any
    #: This is None if the accelerator has not started. Its generators then hold only the seed from `torch.manual_seed`.
    device: "torch.Tensor | None"

    @classmethod
    def capture(cls) -> "GlobalState":
        import torch

        numpy, cpu, device = numpy_random(), torch.get_rng_state(), accelerator.get_rng_state()
        if device is None:
            device = _context.process.state(_Deferred).device_state(cpu)
        return cls(cpu, random.getstate(), numpy and numpy.get_state(), device)

    def differences(self, other: "GlobalState") -> set[str]:
        """Returns the names of the generators whose states differ."""

        def values(state: Any) -> Any:
            if isinstance(state, tuple):  # NumPy's has an array
                return [each.tobytes() if hasattr(each, "tobytes") else each for each in state]
            return state if state is None else ctypes.string_at(state.data_ptr(), len(state))

        return {name for name, state in vars(self).items() if values(state) != values(vars(other)[name])}

    def restore(self, *, seed_device: bool = True) -> None:
        """Puts the global generators in this state.

        If the accelerator has started since the capture, `seed_device` gives it the seed that it would have started
        with.
        """
        import torch

        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        if self.numpy is not None:
            importlib.import_module("numpy.random").set_state(self.numpy)
        if self.device is None:
            if seed_device:
                accelerator.manual_seed(torch.initial_seed())
        elif accelerator.is_started() or accelerator.is_accelerator(_context.device()):
            accelerator.set_rng_state(self.device)
        else:
            deferred = _context.process.state(_Deferred)
            deferred.state, deferred.seeds = self, pending_seeds(accelerator.module())


def seed_in_use(seed: int) -> None:
    """Seeds just the generators that `GlobalState` captures, with a number below 2**32."""
    import torch

    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := numpy_random():
        numpy.seed(seed)
    accelerator.manual_seed(seed)


def seed_each(for_torch: int, for_python: int, for_numpy: int, *, mark: int = 0) -> None:
    """Seeds the global generators of each library, including those of an accelerator that has yet to start.

    `mark` becomes the upper half of torch's seed, which `torch.initial_seed` and a saved state both keep.
    """
    import torch

    # `torch.manual_seed` takes milliseconds, to record a stack for each kind of accelerator.
    seed_torch = torch.manual_seed if accelerator.kind() else torch.default_generator.manual_seed
    seed_torch(mark << 32 | for_torch % 2**32)
    random.seed(for_python)
    if numpy := numpy_random():
        numpy.seed(for_numpy % 2**32)


def seed_all(seed: int) -> None:
    """Seeds every global generator with a number below 2**32."""
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random")
    seed_each(seed, seed, seed)


def seed_by_rank(rank: int) -> None:
    """Gives this rank global generators that differ from the other ranks', as a trainer may ask.

    Rank 0 keeps its own. The upper half of the seed marks it as made here, and is saved with torch's random state. So a
    state that was restored from a checkpoint is left alone, and one that the user has seeded again is not.
    """
    import torch

    mark = derive("rank", rank) >> 32
    if rank != 0 and torch.initial_seed() >> 32 != mark:
        seed = derive(peek(torch.default_generator), rank) % 2**32
        seed_each(seed, derive(seed, "random"), derive(seed, "numpy"), mark=mark)


def seed_from_entropy() -> None:
    """Seeds the loaded generators from the system. Otherwise all forks of one process would draw the same numbers."""
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(int.from_bytes(os.urandom(4), "little"))
