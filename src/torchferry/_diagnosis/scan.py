"""Makes the report on a payload: walks it, names what has failed or will change, and groups entries that are alike."""

import contextlib
import dataclasses
import heapq
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torchferry import (
    _adapters,  # noqa: F401  (without them, a lock would be a culprit)
    _context,
)
from torchferry._diagnosis import causes
from torchferry._diagnosis.causes import Culprit
from torchferry._diagnosis.paths import Path, Paths
from torchferry._diagnosis.report import Entry, Report, Size
from torchferry._diagnosis.walk import REST, PickleWalk, find_fault
from torchferry._pickling import lossy, packing
from torchferry._pickling.pack_context import Refusal, Route
from torchferry._pickling.registry import Reducer
from torchferry._state import offers
from torchferry._state.sender import attempt
from torchferry._util.collection import gc_paused
from torchferry._util.walk import NOWHERE

#: More objects of one shape than this become one entry.
_LISTED = 10
#: These faults lie in the locks and pipes inside a queue. The report names the queue, which the user has to replace.
_OF_THE_WHOLE = ("fork-only", "needs-descriptor")
#: A part's size is listed only if it is at least this share of the whole, and at least this many bytes.
_SHARE, _SMALLEST = 0.05, 10_000
#: The most objects whose sizes are listed. Without it, every link of a long chain would count as large.
_NAMED = 200
_DEEPEST = 6


class Diagnosis(NamedTuple):
    """A payload to look into, the names that its paths start from, and how it is packed."""

    obj: object
    roots: Mapping[str, object]
    plan: packing.Attempt

    @classmethod
    def on_trial(cls, obj: object, roots: Mapping[str, object], route: Route = Route.LAUNCH) -> "Diagnosis":
        """Only asks whether the payload can cross, and changes nothing."""
        return cls(obj, roots, attempt(route, is_only_a_question=True))

    def report(self) -> Report:
        """Returns the report on the payload, whether or not it can cross."""
        try:
            packing.check(self.obj, self.plan)
        except MemoryError:
            raise
        except Exception as error:
            return _with_note_on_forking(self.refusal(error))
        with self.walking(optional=True) as walk:
            return Report([], notes(walk), sizes(walk), self.plan.route.action)

    def refusal(self, error: Exception) -> Report:
        """Returns the report on a payload whose pickling has raised `error`."""
        with self.walking() as walk:
            found = problems(self.culprits(walk, error), lambda culprit: causes.describe(culprit, self.plan.route))
            return Report(found, notes(walk), sizes(walk), self.plan.route.action)

    @contextlib.contextmanager
    def walking(self, *, optional: bool = False, plain: Reducer | None = None) -> Iterator[PickleWalk]:
        """Walks the payload, and yields the finished walk. `plain` takes the place of all of torchferry's reducers.

        `optional` adds the globals that are sent only if they can cross. The plan must then have packed the payload
        before, so that it knows which of them cannot.
        """
        with contextlib.closing(self.plan.begin()) as ctx, packing.reducing(ctx), gc_paused():
            walk = PickleWalk(ctx, plain)
            walk.visit(self.roots)
            walk.visit({REST: self.obj})
            if optional:
                walk.visit({REST: ctx.program.edited_modules()})
            while optional and (batch := ctx.program.take_optional()):
                walk.visit(named_values(batch))
            try:
                yield walk
            finally:
                walk.failures.clear()  # their tracebacks lead back to the walk, and the cycle would hold the payload

    def culprits(self, walk: PickleWalk, error: Exception) -> list[Culprit]:
        """Returns the objects to blame for `error`, which pickling has raised. There is always at least one."""
        failures = dict(walk.failures)
        too_deep = walk.cut_short or (isinstance(error, Refusal) and error.code == "too-deep")
        if (too_deep or not failures) and (fault := find_fault(self.obj, self.plan, walk)):
            failures.setdefault(*fault)
        return list(map(_as_its_user_knows_it, named(walk, failures or {walk.numbers[id(self.obj)]: error})))


def _with_note_on_forking(report: Report) -> Report:
    """Adds a note that forked workers would inherit the culprits, where that is so.

    They stay problems, since whether a fork is safe depends on the moment of the launch.
    """
    is_ruled_out = sys.platform != "linux" or os.environ.get("TORCHFERRY_START") == "fresh" or not _context.may_fork()
    if is_ruled_out or not all(problem.code in causes.CURED_BY_A_FORK for problem in report.problems):
        return report
    reason = "If this process has no other threads and has used no accelerator, the workers are forked and inherit it."
    inherited = [Entry(each.path, "inherited", each.kind, reason, count=each.count) for each in report.problems]
    return dataclasses.replace(report, notes=inherited + report.notes)


def named_values(parts: Iterable[object]) -> dict[str, object]:
    """Returns the values of the variables among `parts`, by name."""
    return {str(part.variable): part.variable.value for part in parts if isinstance(part, offers.Assignment)}


def losses(walk: PickleWalk, *, doubtful: bool) -> list[Culprit]:
    """Returns the objects that can be pickled but lose state on the way, and with `doubtful` also those that may."""
    codes = lossy.codes(doubtful=doubtful)
    found = {walk.numbers[id(n.obj)]: Refusal(n.code, n.reason, n.fix) for n in walk.ctx.notes if n.code in codes}
    return list(map(_as_its_user_knows_it, named(walk, found)))


def _as_its_user_knows_it(culprit: Culprit) -> Culprit:
    return dataclasses.replace(culprit, path=culprit.path.library_object()) if culprit.is_libraries_own else culprit


def named(walk: PickleWalk, failures: Mapping[int, Exception]) -> list[Culprit]:
    """Returns a culprit with a path for each failure. `failures` is by the object's number in the walk."""
    paths = Paths(walk, failures)
    found = []
    for number, error in failures.items():
        path = paths.of(number)
        whole = path.whole_file()
        if isinstance(error, Refusal) and error.code in _OF_THE_WHOLE:
            whole = whole.outermost()
        found.append(Culprit(walk.objects[number] if whole is path else whole.value, error, whole))
    return found


def problems(found: Iterable[Culprit], describe: Callable[[Culprit], Entry]) -> list[Entry]:
    """Returns the entries for the culprits. A library's object gets one, however many of its parts fail."""
    unique: dict[object, Culprit] = {}
    for each in found:
        unique.setdefault(id(each.path.value) if each.is_library_object else (each.path, each.code), each)
    return _grouped(unique.values(), describe)


def notes(walk: PickleWalk) -> list[Entry]:
    """Returns the entries for the objects that cross, but not as exact copies."""
    numbers = [walk.numbers.get(id(note.obj), by) for note, by in zip(walk.ctx.notes, walk.noted_by, strict=False)]
    paths = Paths(walk, numbers)
    unique: dict[object, Culprit] = {}
    for (obj, code, reason, fix), number in zip(walk.ctx.notes, numbers, strict=False):
        left_global = named_values([obj])
        path = Path.root(*next(iter(left_global.items()))) if left_global else paths.of(number).whole_file().outermost()
        if path.shape[0] != REST:
            unique[path.shape if left_global else path, code, reason] = Culprit(obj, Refusal(code, reason, fix), path)
    return _grouped(unique.values(), lambda noted: causes.entry_at(noted.path, *noted.error.args))


def _grouped(found: Iterable[Culprit], describe: Callable[[Culprit], Entry]) -> list[Entry]:
    """Describes each culprit, but only the first of many that are alike."""
    groups: dict[object, list[Culprit]] = {}
    for each in found:
        groups.setdefault((each.path.shape, type(each.obj), each.code), []).append(each)
    entries: list[Entry] = []
    for group in groups.values():
        many = len(group) > _LISTED
        entries += [dataclasses.replace(describe(group[0]), count=len(group))] if many else map(describe, group)
    return entries


def sizes(walk: PickleWalk) -> list[Size]:
    """Returns the tree of what makes a payload large. Each object is counted once, under the shortest way to it."""
    totals, parents = [*walk.sizes, 0], walk.parents  # the extra total, at index NOWHERE, is that of the whole payload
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

    def label(path: Path) -> str:
        return causes.kind_of(path.value) + (f" `{path.step.key}`" if path.step.variable == "closure" else "")

    def below(holder: Path | None, depth: int) -> list[Size]:
        found = sorted(parts.get(holder, ()) if depth < _DEEPEST else (), key=weights.__getitem__, reverse=True)
        return [Size(str(path), label(path), weights[path], below(path, depth + 1)) for path in found]

    return below(None, 0)
