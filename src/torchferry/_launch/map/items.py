"""The one loop over the items of a `map`, for local ranks and for those of torchrun.

An item's result must not depend on which items its rank ran before. Giving each item a new copy of the arguments would
do that, but takes far longer than most items. So the items share one copy, and before each of them a snapshot undoes
whatever the last one has changed.
"""

import contextlib
import io
import logging
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from torchferry._devices import rng
from torchferry._graph import edges, ownership, search, writes
from torchferry._graph.snapshot import RepeatedSnapshot
from torchferry._launch.integrations import warn_caller
from torchferry._launch.keep import kept
from torchferry._launch.map import item_copies
from torchferry._pickling import registry
from torchferry._util import objects
from torchferry._writeback.links import STATEFUL

Call = tuple[Callable[..., Any], tuple[object, ...]]
#: The seconds that the comparisons may take in all, before the user is told that they take longer than the items do.
_NOTICEABLE = 5.0


class ItemLoop:
    """Runs `fn(item, *args)` for one item after another, each from the same `fn` and `args`.

    Args:
        load: Unpacks `fn` and `args` anew, for when an item has made a change that the snapshot cannot undo.
        copies_values: Has the snapshot keep a copy of each tensor and array, which doubles their memory. That is for
            values that `load` cannot make anew.
    """

    def __init__(
        self, call: Call, seed: int, load: Callable[[], Call] | None = None, *, copies_values: bool = True
    ) -> None:
        self._seed, self._load, self._copies_values = seed, load, copies_values
        self._kept, self._warned = dict.fromkeys(kept.ids_in_use()), set[str]()
        self._comparing = self._running = 0.0
        writes.watch_other_writers()
        self._take(*call)

    def _take(self, fn: Any, args: tuple[object, ...]) -> None:
        self._call: Call | None = fn, args
        found = search.Search(_parts, self._kept).add([fn, *args])
        changeable = {key: obj for key, obj in found.objects.items() if _can_change(obj)}
        self._snapshot = RepeatedSnapshot(changeable, copies_values=self._copies_values)
        self._positions = []
        for file in found.of_classes(lambda cls: _is_of_process(cls) and issubclass(cls, io.IOBase)):
            with contextlib.suppress(OSError, ValueError):  # It is closed, or is a pipe.
                self._positions += [] if file.writable() else [(file, file.tell())]

    def run(self, index: int, item: object) -> tuple[Any, bool]:
        """Returns the item's result, and whether it is safe from later items. An unsafe one must be packed now."""
        began = time.perf_counter()
        if self._call is None or not self.restore():
            self._load_again()
        assert self._call is not None
        rng.seed_in_use(rng.derive(self._seed, index) % 2**32)
        restored, has_gradients = time.perf_counter(), torch.is_grad_enabled()
        result = self._call[0](item, *self._call[1])
        if torch.is_grad_enabled() != has_gradients:
            torch.set_grad_enabled(has_gradients)
        self._count(restored - began, time.perf_counter() - restored)
        if type(result) in objects.SCALARS:
            return result, True
        try:  # The result may be a view of an argument or a kept buffer, which a later item would change.
            return item_copies.shown(item_copies.private_copy(result)), True
        except item_copies.NotCopied:
            return result, False

    def _load_again(self) -> None:
        if self._load is None:
            return self._warn(
                "An item of this map has changed its arguments in native code, which cannot be undone under torchrun "
                "or srun. Later items see that change. Have each item copy what it changes, as with `frame.copy()`."
            )
        # This frees the changed tensors before the new ones are loaded.
        self._call, self._snapshot = None, RepeatedSnapshot({}, copies_values=False)
        self._take(*self._load())

    def restore(self) -> bool:
        """Undoes what the last item has changed. Returns whether the snapshot could undo all of it."""
        for file, position in self._positions:
            if file.closed:
                return False
            file.seek(position)
        if not torch.is_inference_mode_enabled():  # Entering the block below would take as long as a small item.
            return self._snapshot.restore()
        with torch.inference_mode(False):
            return self._snapshot.restore()

    def _count(self, comparing: float, running: float) -> None:
        self._comparing, self._running = self._comparing + comparing, self._running + running
        if self._comparing > _NOTICEABLE and self._comparing > 2 * self._running:
            self._warn(
                "map spends most of its time making sure that no item has changed the function's arguments. Pass large "
                "ones as a handle from ranks.keep(), which is not checked."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)


def _parts(cls: type) -> search.Parts | None:
    return edges.with_code(cls) or (search.nothing if _is_of_process(cls) else None)


@objects.cached_by_class
def _is_of_process(cls: type) -> bool:
    """Returns whether the snapshot must leave the instances of `cls` alone.

    That is so for a handle, such as a pool or a logger. Restoring its attributes would put them out of step with its
    threads and files. It is also so for Arrow's objects, which never change and may map more than memory holds.
    """
    is_data = issubclass(cls, (*STATEFUL, torch.Tensor, torch.utils.data.DataLoader, io.StringIO, io.BytesIO))
    if is_data or cls in edges.VIEWS or objects.container_of(cls):
        return False
    adapter = registry.find_adapter(cls)
    is_renewed = registry.find_registered(cls) or (adapter is not None and adapter.in_forks is not None)
    return bool(is_renewed) or issubclass(cls, logging.Logger) or objects.package_of(cls) in ("pyarrow", "torchferry")


def _can_change(obj: Any) -> bool:
    cls = type(obj)
    if cls is types.FunctionType or issubclass(cls, type):
        return ownership.is_user_code(obj)
    is_fixed = cls in (tuple, frozenset, types.CellType, *edges.FIELDS) or issubclass(cls, types.ModuleType)
    return not (is_fixed or (callable(obj) and not cls.__dictoffset__) or _is_of_process(cls))
