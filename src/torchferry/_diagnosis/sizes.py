"""The tree of what makes a payload large."""

from __future__ import annotations

import heapq
import itertools

from torchferry._diagnosis.causes import kind_of
from torchferry._diagnosis.paths import Path, Paths
from torchferry._diagnosis.report import Size
from torchferry._diagnosis.walk import PickleWalk
from torchferry._util.walk import NOWHERE

#: A part is listed if it is this share of the whole, and not tiny.
_SHARE, _SMALLEST = 0.05, 10_000
#: The most objects that are named. Every link of a long chain holds most of the rest.
_NAMED = 200
_DEEPEST = 6


def measure(walk: PickleWalk) -> list[Size]:
    """Each object is counted once, under the shortest way to it."""
    totals, parents = [*walk.sizes, 0], walk.parents  # the last is at NOWHERE
    for number in range(len(parents) - 1, -1, -1):
        totals[parents[number]] += totals[number]
    least = max(_SMALLEST, int(totals[NOWHERE] * _SHARE))
    large = itertools.compress(range(len(parents)), map(least.__le__, totals))
    numbers = sorted(heapq.nlargest(_NAMED, large, key=totals.__getitem__))

    paths = Paths(walk, numbers)
    weights: dict[Path, int] = {}
    parts: dict[Path | None, list[Path]] = {}
    for number in numbers:
        if (path := paths.of(number)) not in weights:
            weights[path] = totals[number]
            holder = next((above for above in path.upwards() if above is not path and above in weights), None)
            parts.setdefault(holder, []).append(path)

    def below(holder: Path | None, depth: int) -> list[Size]:
        found = sorted(parts.get(holder, ()) if depth < _DEEPEST else (), key=weights.__getitem__, reverse=True)
        return [Size(str(path), _label(path), weights[path], below(path, depth + 1)) for path in found]

    return below(None, 0)


def _label(path: Path) -> str:
    kind = kind_of(path.value)
    return f"{kind} `{path.step.key}`" if path.step.variable == "closure" else kind
