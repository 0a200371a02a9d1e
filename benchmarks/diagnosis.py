"""How long it takes to find one culprit among a million objects, against the time to pickle them.

Run it with `python -m benchmarks.diagnosis`.
"""

import pickle
import time

import torchferry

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


def measure() -> list[tuple[str, float, float, str, float]]:
    """Rows of (work, ours, the peer's, unit, the largest ratio allowed)."""
    seconds(Sample, 10)  # imports
    timed = {name: seconds(make, MANY, 2) for name, make in SHAPES.items()}
    rows = [(f"Find one culprit among a million {name}, against pickle", *timed[name], "s", 15.0) for name in SHAPES]
    each, each_of_fewer = timed["instances"][0] / MANY, seconds(Sample, FEWER)[0] / FEWER
    # Linear growth gives 1, and quadratic 10. The margin is for caches, which hold the smaller payload.
    rows.append(("The same for each instance, against 100,000 instances", each * 1e6, each_of_fewer * 1e6, "µs", 2.0))
    return rows


if __name__ == "__main__":
    results = measure()
    for work, ours, peers, unit, allowed in results:
        print(f"{work:64}{ours:8.3f} {unit:3}{peers:8.3f} {unit:3} ratio {ours / peers:5.1f} (at most {allowed:g})")
    raise SystemExit(any(ours > allowed * peers for _, ours, peers, _, allowed in results))
