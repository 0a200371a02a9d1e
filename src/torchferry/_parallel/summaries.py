"""`summary`: how much of the computation was shared out, where the time went, and what to do about it.

The time inside split calls would be no measure, since it grows with the very overhead that slows a run down. So the
share is one of work, as `costs` counts it, and only the caller's own kernels count as time spent on shared work.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import cpython, dataloader
from torchferry._parallel import checking, costs, registry, report
from torchferry._parallel.calls import ModuleSettings
from torchferry._parallel.report import Place, SplitReport
from torchferry._parallel.totals import Totals
from torchferry._state.inference import sources

#: The text has at most this many lines about models, and as many about places.
_MOST_LINES = 10
#: The loader is named as the limit if it takes this share of the time.
_SLOW_LOADER = 0.25
_TOTALS = _context.process.state(Totals)


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What has become of the parallel modules' work. It prints as the summary of `torchferry run --nprocs`.

    Example:
        ```python
        data = json.loads(torchferry.summary().to_json())
        ```

    Attributes:
        processes: The number of processes, the caller included.
        shared: The part of the models' computation that was shared out, from 0 to 1.
        seconds: The "total" seconds since a model's first call, and those for "shared_work", "communication", the
            "loader", the work on "one_device", and "starting" the replicas.
        models: For each model its "name", its "split_calls", and the "small_calls" that were left whole.
        whole: What ran on one device, the costliest first: the "model", the "reason", the "part" of all computation,
            and the "file", the "line" and its "source" if it is one place.
        notes: What the user should know or do, in sentences.
    """

    __module__ = "torchferry"

    processes: int
    shared: float
    seconds: dict[str, float]
    models: list[dict[str, Any]]
    whole: list[dict[str, Any]]
    notes: list[str]

    def to_json(self) -> str:
        """Returns the fields as a JSON object, as `run --report` writes it."""
        return json.dumps(dataclasses.asdict(self), indent=2)

    def __repr__(self) -> str:
        lines = [f"torchferry: {self.shared:.0%} of the computation was shared out among {self.processes} processes."]
        if not self.models:
            return f"{lines[0]}\n  No module with parameters was called on a batch that could be shared out."
        total = self.seconds["total"] - self.seconds["starting"]
        parts = (f"{self.seconds[key] / (total or 1):.0%} {title}" for key, title in _TIMES.items())
        lines.append(f"  time: {total:,.1f} s, of which {', '.join(parts)}")
        split = [each for each in self.models if each["split_calls"]]
        lines += _first([f"  split: {each['name']}, {_calls(each['split_calls'])}" for each in split])
        lines += _first([_line_for(each) for each in self.whole])
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


_TIMES = {
    "shared_work": "shared work",
    "communication": "communication",
    "loader": "loader",
    "one_device": "one device",
}


def _calls(count: int) -> str:
    return f"{count:,} call{'s' if count > 1 else ''}"


def _first(lines: list[str]) -> list[str]:
    return [*lines[:_MOST_LINES], *([f"  and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else [])]


def _line_for(whole: dict[str, Any]) -> str:
    why = Place(whole["reason"], whole["file"], whole["line"], "") if whole["file"] else whole["reason"]
    part = f"{whole['part']:.0%}" if whole["part"] >= 0.005 else "under 1%"
    return f"  whole: {part}, in {whole['model']}, because {why}".replace("\n", "\n    ")


class _Reports(dict[SplitReport, int]):
    """The reports of the modules that have been called, each with its number of processes."""

    #: How many models have been named as too small.
    announced = 0


def summary(*, reset: bool = False) -> Summary:
    """Returns how much of the parallel modules' work was shared out so far, where the time went, and what ran whole.

    Example:
        ```python
        print(torchferry.summary())
        ```

    Args:
        reset: Whether the next summary is to cover only what happens after this one.
    """
    reports = _context.process.state(_Reports)
    calls = collections.defaultdict[Any, collections.Counter[str]](collections.Counter)
    whole = collections.Counter[tuple[Any, Place | str]]()
    for each in reports:
        calls[each.variable].update(split_calls=each.calls, small_calls=each.small_calls)
        whole.update({(each.variable, why): work for why, work in each.whole_work.items()})
        whole.update({(each.variable, report.IS_TOO_SMALL): each.small_work} if each.small_calls else {})
    work, processes = _TOTALS.shared_work + whole.total() or 1, max(reports.values(), default=1)
    seconds = {"shared_work": _TOTALS.computing, "communication": _TOTALS.communicating}
    seconds |= {"loader": _TOTALS.loading, "starting": _TOTALS.starting}
    seconds = {"total": _TOTALS.seconds, **seconds, "one_device": max(0.0, _TOTALS.seconds - sum(seconds.values()))}
    named = {name for name, _ in whole}
    found = Summary(
        processes,
        _TOTALS.shared_work / work,
        seconds,
        [{"name": name, **counts} for name, counts in calls.items() if counts.total() or name in named],
        [{"model": name, "part": own / work, **_fields_of(why)} for (name, why), own in whole.most_common()],
        _notes(seconds, processes, any(each.has_fused_dropout for each in reports)),
    )
    if reset:
        _TOTALS.reset()
        for each in reports:
            each.calls = each.small_calls = each.small_work = 0
            each.whole_work.clear()
    return found


def _fields_of(why: Place | str) -> dict[str, Any]:
    if isinstance(why, str):
        return {"reason": why, "file": None, "line": None, "source": None}
    return {"reason": why.reason, "file": why.file, "line": why.line, "source": why.source}


def _notes(seconds: dict[str, float], processes: int, has_fused_dropout: bool) -> list[str]:
    notes = []
    if seconds["loader"] > _SLOW_LOADER * (seconds["total"] - seconds["starting"]):
        notes.append(
            "The loader is the limit, and more processes do not speed it up. "
            "Give the DataLoader more num_workers, or prepare its items ahead of the run."
        )
    # One device would do every process's share itself, and would have neither of these costs.
    saved, checker = seconds["shared_work"] * (processes - 1), _context.process.state(checking.Checker)
    cost = seconds["communication"] + _TOTALS.operators * costs.SPLIT_OPERATOR
    if _TOTALS.shared_work and saved < cost and not checker.is_wanted:
        notes.append(
            f"Sharing out has probably not paid: it saved about {saved:.2g} s and cost about {cost:.2g} s. "
            "A larger batch or torch.compile would help."
        )
    if has_fused_dropout:
        notes.append("Dropout inside a fused kernel has drawn other numbers than on one device.")
    if checker.is_wanted:
        notes.append(checker.verdict())
    return notes


def add(settings: ModuleSettings) -> None:
    """Lists a module at its first call, by when the script has put it in a variable."""
    module, own = settings.module(), settings.report
    own.variable = (None if module is None else variable_for(module)) or own.name
    _context.process.state(_Reports)[own] = settings.processes


def variable_for(wanted: nn.Module | torch.Tensor) -> str | None:
    """Returns the user's name for a module, such as "model.encoder", or for the outermost one that has a parameter."""
    variables: list[tuple[str, nn.Module]] = []
    for frame in reversed(sources.user_frames()):
        found = {**frame.f_globals, **({} if frame.f_code.co_name == "<module>" else cpython.local_variables(frame))}
        modules = (
            (name, each) for name, each in found.items() if issubclass(type(each), nn.Module) and name[:1] != "_"
        )
        variables += ((type(each).__name__ if name == "self" else name, registry.inner(each)) for name, each in modules)
    if isinstance(wanted, torch.Tensor):
        return next((name for name, each in variables if any(own is wanted for own in each.parameters())), None)
    inside = (path for name, each in variables for path, own in each.named_modules(prefix=name) if own is wanted)
    return next((name for name, each in variables if each is wanted), None) or next(inside, None)


def note_too_small(own: SplitReport, work: int, *, has_batch: bool) -> None:
    """Notes a measured call that has split nothing. The user hears at once of the first few such models."""
    own.small_calls += 1
    own.small_work += work
    reports = _context.process.state(_Reports)
    if has_batch and report.IS_TOO_SMALL not in own.reasons and reports.announced < 3:
        own.reasons.add(report.IS_TOO_SMALL)
        reports.announced += 1
        print(
            f"torchferry: this call of `{own.variable}` is too small to gain from {reports[own]} processes, so such "
            "calls run on one device. TORCHFERRY_SPLIT=always shares them out.",
            file=sys.stderr,
        )


def install() -> None:
    def timed(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(usual)
        def method(self: Any) -> Any:
            # The training does not wait for a loader that another thread reads ahead, or that a dataset has inside.
            if _TOTALS.thread != threading.get_ident() or _TOTALS.is_loading:
                return usual(self)
            try:
                _TOTALS.is_loading = True
                with _TOTALS.timing("loading"):
                    return usual(self)
            finally:
                _TOTALS.is_loading = False

        return method

    for owner, name in (torch.utils.data.DataLoader, "__iter__"), (dataloader.LoaderIterator, "__next__"):
        setattr(owner, name, timed(getattr(owner, name)))
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.events.register("post_run_cell", _TOTALS.pause)
