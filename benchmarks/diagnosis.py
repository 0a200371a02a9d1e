"""How long it takes to find one culprit among a million objects, against the time to pickle them."""

import pickle
import time

import torchferry
from benchmarks.report import Row

MANY, FEWER = 1_000_000, 100_000


class Sample:
    def __init__(self, number):
        self.number, self.name = number, f"sample-{number}"


SHAPES = {
    "instances": Sample,
    "dictionaries": lambda number: {"number": number, "name": f"sample-{number}"},
    "tuples": lambda number: (number, f"sample-{number}"),
    "strings": "sample-{}".format,
    "integers": int,
}


def fastest(work, repeats):
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def seconds(make, count, repeats=3):
    """The time to explain `count` objects with a culprit as the last, and the time to pickle them without it."""
    objects = [make(number) for number in range(count)]
    pickling = fastest(lambda: pickle.dumps(objects, pickle.HIGHEST_PROTOCOL), repeats)
    objects.append(row for row in ())

    def explain():
        paths = [problem.path for problem in torchferry.explain(objects, name="objects").problems]
        if paths != [f"objects[{count}]"]:
            raise AssertionError(f"the wrong objects were blamed: {paths}")

    return fastest(explain, repeats), pickling


def measure() -> list[Row]:
    seconds(Sample, 10)  # imports
    timed = {name: seconds(make, MANY, 2) for name, make in SHAPES.items()}
    rows = [
        Row(f"`explain` of a million {name}", ours, "pickling them", pickling, "s", 15.0)
        for name, (ours, pickling) in timed.items()
    ]
    each, each_of_fewer = timed["instances"][0] / MANY * 1e6, seconds(Sample, FEWER)[0] / FEWER * 1e6
    # Linear growth gives 1, and quadratic 10. The margin is for caches, which hold the smaller payload.
    return [*rows, Row("`explain` for each instance, of a million", each, "each of 100,000", each_of_fewer, "µs", 2.0)]
