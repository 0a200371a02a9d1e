"""Sends rank 0's changes to the caller. Wherever they refer to a copy, the caller gets its own original.

That takes a pickler of its own within the result's, since only `persistent_id` is asked about lists and dictionaries.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import warnings
from collections.abc import Collection
from typing import Any

from torch.utils import data

from torchferry._data import is_share
from torchferry._pickling import packing, pickler
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef
from torchferry.lightning import _changes
from torchferry.lightning._changes import Change
from torchferry.lightning._twins import Chart, Twins

_NAMED = 5


@dataclasses.dataclass
class _Parcel:
    """Arrives as its changes, or as the exception that unpacking them raised."""

    changes: list[Change]
    numbers: dict[int, int]
    chart: RemoteRef


class _Pickler(pickler.Pickler):
    numbers: dict[int, int]

    def persistent_id(self, obj: object) -> int | None:
        number = self.numbers.get(id(obj))
        if number is None and (data.DistributedSampler in type(obj).__mro__ or is_share(obj)):
            # The next call would send it to every rank, and they would all read rank 0's share.
            raise Refusal("unsupported", "It is one rank's share of the data.", "")
        return number


class _Unpickler(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]


@adapter(f"{__name__}._Parcel")
def _reduce_parcel(parcel: _Parcel, ctx: PackContext) -> Reduced:
    writer = _Pickler(stream := io.BytesIO(), ctx)
    writer.numbers = parcel.numbers
    writer.dump(parcel.changes)
    return _open, (stream.getvalue(), parcel.chart)


def _open(stream: bytes, chart: RemoteRef) -> list[Change] | Exception:
    reader = _Unpickler(io.BytesIO(stream))
    reader.objects = chart.value.objects
    try:
        with warnings.catch_warnings():  # torch has deprecated a class that every `CombinedLoader` holds
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return reader.load()  # type: ignore[no-any-return]
    except Exception as error:  # the weights come in another parcel, and must not be lost with this one
        return error


@dataclasses.dataclass
class Delivery:
    parcels: list[Any]
    #: The paths of what could not be sent, each with the reason.
    left: list[str]

    @classmethod
    def of(
        cls, values: list[Change], rest: list[Change], twins: Twins, chart: RemoteRef, optional: Collection[str]
    ) -> Delivery:
        """In rank 0. A finished run must not fail for an attribute that cannot cross, so such a one is left out."""
        left = []

        def sift(changes: list[Change]) -> list[Change]:
            try:
                packing.trace(_Parcel(changes, twins.numbers, chart), packing.attempt(Route.RESULT))[0].close()
            except Exception as error:
                if len(changes) > 1:
                    return sift(changes[: len(changes) // 2]) + sift(changes[len(changes) // 2 :])
                if changes[0].link not in optional:
                    why = error.reason if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
                    left.append(f"{twins.path(changes[0].number, changes[0].link)}: {why}")
                return []
            return changes

        return cls([_Parcel(part, twins.numbers, chart) for part in (values, sift(rest))], left)

    def hand_over(self, chart: Chart) -> None:
        """In the caller."""
        for parcel in self.parcels:
            if isinstance(parcel, Exception):
                raise RuntimeError(
                    "The ranks have finished and the model has their weights, but the rest of their state could not "
                    "be rebuilt in this process. Have the attribute that the error above is about deleted in "
                    "`teardown`, or left out by `__getstate__`."
                ) from parcel
            _changes.repeat(parcel, chart.objects)
        if self.left:
            lines = [*self.left[:_NAMED], *([f"and {len(self.left) - _NAMED} more"] if self.left[_NAMED:] else [])]
            warnings.warn(
                "What rank 0 put here cannot be sent back, so these are as they were before the call:\n  "
                + "\n  ".join(lines),
                stacklevel=2,
            )
