"""What a call and a `map` cost on ranks that are up, against `multiprocessing`'s pool."""

import multiprocessing
import random
import statistics

import numpy
import torch

import torchferry
from benchmarks.report import Row
from benchmarks.works import timed

ITEMS = 100_000


def nothing():
    pass


def square(number):
    return number * number


def seeded_square(number):
    """Also does what `map` must, so that an item's random numbers do not depend on the rank that takes it."""
    torch.default_generator.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)
    return number * number


def measure():
    context = multiprocessing.get_context("spawn")
    with context.Pool(2) as pool:
        pooled = min(
            statistics.median(timed(lambda size=size: sum(pool.imap(square, range(ITEMS), size)), repeats=9))
            for size in (256, 1024, 4096, 16_384, ITEMS // 2)
        )
        seeded = statistics.median(timed(lambda: sum(pool.imap(seeded_square, range(ITEMS), 4096)), repeats=5))
    with torchferry.Ranks(2, device="cpu") as ranks:
        call = statistics.median(timed(lambda: ranks.run(nothing), repeats=2000))
        mapped = statistics.median(timed(lambda: sum(ranks.map(square, range(ITEMS))), repeats=9))
    return [
        Row("An empty `ranks.run`", call * 1000, None, 3.0, "ms", 1.0),
        Row("`ranks.map` over 100,000 numbers", mapped * 1000, "`Pool.imap`", pooled * 1000, "ms", 1.0),
        Row("`ranks.map` over 100,000 numbers", mapped * 1000, "the same, seeding each item", seeded * 1000, "ms"),
    ]
