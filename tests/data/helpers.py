import random

import numpy as np
import torch
from torch.utils import data

from torchferry import shard

ITEMS = list(range(23))


def seed_all(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draw_all():
    return random.random(), np.random.rand(), torch.rand(()).item()


def batches(loader):
    return [[int(n) for n in batch] for batch in loader]


def items(loader):
    return [n for batch in batches(loader) for n in batch]


def shares(loader, world_size=3, **options):
    options = {"seed": 1, "uneven": "exact"} | options
    return [shard(loader, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def together(all_shares):
    """One pass, in the one-device order. The ranks are seeded differently, and draw between batches."""
    by_rank = []
    for rank, share in enumerate(all_shares):
        seed_all(rank)
        by_rank.append([])
        for batch in share:
            by_rank[-1].append([int(n) for n in batch])
            draw_all()
    return [n for step in range(max(map(len, by_rank))) for own in by_rank if step < len(own) for n in own[step]]


class Counting(data.Dataset):
    def __init__(self, size=23):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Stream(data.IterableDataset):
    def __init__(self, size=23, shuffle=False):
        self.size, self.shuffle = size, shuffle

    def __iter__(self):
        worker = data.get_worker_info()
        left = list(range(self.size))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        while left:
            yield left.pop(random.randrange(len(left)) if self.shuffle else 0)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


class Lazy:
    """A sampler with no length, which draws once for each index."""

    def __init__(self, pick=None, generator=None, size=23):
        self.pick, self.generator, self.size = pick, generator, size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield left.pop(int(self.pick(self.generator, len(left)) if self.pick else random.randrange(len(left))))


class ShufflesInPlace:
    def __init__(self):
        self.buckets = {"low": ITEMS[:10], "high": np.array(ITEMS[10:])}

    def __len__(self):
        return len(ITEMS)

    def __iter__(self):
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            yield from bucket


class CountsItsEpochs:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(ITEMS, len(ITEMS)))


class IsToldItsEpoch:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ITEMS[self.epoch :] + ITEMS[: self.epoch])
