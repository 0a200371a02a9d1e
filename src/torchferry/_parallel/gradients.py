"""Makes each `.grad` a plain, whole tensor by the end of a backward pass.

Autograd leaves a weight's gradient in `.grad` as the partial sum that it is. Those are added up in buckets, while the
pass goes on. A hook that reads one earlier finds a split tensor, which becomes whole like any other.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable

import torch

from torchferry._parallel import storage, tensor
from torchferry._parallel.copies import BUCKET_BYTES
from torchferry._parallel.placement import Partial, Replicated
from torchferry._parallel.storage import SplitStorage
from torchferry._parallel.tensor import SplitTensor


class Gradients:
    def __init__(self) -> None:
        #: The plain leaves that may have a split gradient. A checkpoint makes leaves that go again at once.
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        #: Those whose gradients are not being added up yet, and their size.
        self._waiting: list[weakref.ref[torch.Tensor]] = []
        self._bytes = 0
        self._last = 0

    def expect(self, leaf: torch.Tensor) -> None:
        """Autograd is about to give this leaf a split gradient, and has finished with the earlier ones."""
        if type(leaf) is SplitTensor or id(leaf) == self._last:
            return
        if self._bytes >= BUCKET_BYTES:
            self._start()
        self._leaves[id(leaf)], self._last = leaf, id(leaf)
        self._waiting.append(weakref.ref(leaf))
        self._bytes += leaf.numel() * leaf.itemsize

    def _start(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        start_sums(leaf.grad for ref in waiting if (leaf := ref()) is not None)

    def finish(self) -> None:
        self._last = 0
        self._start()
        leaves = [leaf for leaf in self._leaves.values() if type(leaf.grad) is SplitTensor]
        self._leaves.clear()
        for leaf, whole in zip(leaves, completed([leaf.grad for leaf in leaves]), strict=True):
            leaf.grad = whole


def _storages(gradients: Iterable[object]) -> list[SplitStorage]:
    found = (each._ferry_storage for each in gradients if type(each) is SplitTensor)
    return [each for each in dict.fromkeys(found) if not each.is_lost()]


def start_sums(gradients: Iterable[object]) -> None:
    buckets = collections.defaultdict(list)
    for each in _storages(gradients):
        if type(each.layout) is Partial:
            # A large one goes by itself, in place.
            is_large = each.local.nbytes >= BUCKET_BYTES // 4
            buckets[each.replicas, each.local.dtype, id(each) if is_large else None].append(each)
    for bucket in buckets.values():
        storage.Sum(bucket)


def completed(gradients: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Plain aliases of gradients whose sums have been started."""
    storage.confirm_replicated([each for each in _storages(gradients) if type(each.layout) is Replicated])
    return [tensor.unwrapped(each) for each in gradients]
