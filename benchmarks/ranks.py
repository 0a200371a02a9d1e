"""What a call and a `map` cost on ranks that are up, against `multiprocessing`'s pipes and its pool."""

import multiprocessing
import statistics

import torchferry
from benchmarks.works import timed

ITEMS = 100_000


def nothing():
    pass


def square(number):
    return number * number


def echo(connection):
    while (message := connection.recv()) is not None:
        connection.send(message)


def round_trip(context):
    pipes = [context.Pipe() for _ in range(2)]
    for _, far in pipes:
        context.Process(target=echo, args=(far,)).start()

    def ask(message):
        for near, _ in pipes:
            near.send(message)
        return message and [near.recv() for near, _ in pipes]

    seconds = statistics.median(timed(lambda: ask(1), repeats=2000))
    ask(None)
    return seconds


def measure():
    context = multiprocessing.get_context("spawn")
    with context.Pool(2) as pool:
        pooled = min(
            statistics.median(timed(lambda size=size: sum(pool.imap(square, range(ITEMS), size)), repeats=9))
            for size in (256, 1024, 4096, 16_384, ITEMS // 2)
        )
    with torchferry.Ranks(2, device="cpu") as ranks:
        call = statistics.median(timed(lambda: ranks.run(nothing), repeats=2000))
        mapped = statistics.median(timed(lambda: sum(ranks.map(square, range(ITEMS))), repeats=9))
    allowed = max(5 * round_trip(context), 0.001)
    return [
        ("An empty `ranks.run`, against 5 round trips of a pipe or 1 ms", call * 1000, allowed * 1000, "ms", 1.0),
        ("`ranks.map` over 100,000 numbers, against `Pool.imap`", mapped * 1000, pooled * 1000, "ms", 1.0),
    ]
