"""The global generators while a rank iterates: alike in all ranks for the order, and different for all else."""

import random

import torch

from torchferry._compat import dataloader
from torchferry._util import rng


class Isolated:
    """While entered, the global generators follow a sequence of their own, which goes on at the next entry.

    So a lazy sampler draws the same numbers in every rank, whatever the training loop draws between two batches.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._inside: rng.GlobalState | None = None
        self._outside: rng.GlobalState | None = None
        numpy = rng.numpy_random()
        self._entropy: dict[str, object] = dataloader.numpy_entropy(numpy) if numpy else {"randbits": None}

    def __enter__(self) -> None:
        self._outside = rng.GlobalState.capture()
        # `default_rng()` asks the system for its seed. It is sent to `random`, which every rank has seeded alike.
        self._randbits, self._entropy["randbits"] = self._entropy["randbits"], random.getrandbits
        if self._inside:
            self._inside.restore(seed_cuda=False)
        else:
            rng.seed_in_use(self._seed)

    def __exit__(self, *_: object) -> None:
        """Leaving early is allowed; the second exit does nothing."""
        outside, self._outside = self._outside, None
        if outside:
            self._inside, self._entropy["randbits"] = rng.GlobalState.capture(), self._randbits
            outside.restore(seed_cuda=False)


def seed_by_rank(rank: int) -> None:
    """Gives this rank global generators of its own, so that dropout and augmentation differ. Rank 0 keeps what it has.

    The seed's upper half marks it as ours. It is part of torch's random state, so a state restored from a checkpoint
    is left alone, and one that the user has seeded again is not.
    """
    mark = rng.derive("rank", rank) >> 32
    if rank == 0 or torch.initial_seed() >> 32 == mark:
        return
    seed = rng.derive(rng.peek(torch.default_generator), rank) % 2**32
    torch.manual_seed(mark << 32 | seed)
    random.seed(rng.derive(seed, "random"))
    if numpy := rng.numpy_random():
        numpy.seed(rng.derive(seed, "numpy") % 2**32)
