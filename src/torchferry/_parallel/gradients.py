"""Makes each `.grad` a plain, whole tensor by the end of a backward pass.

Autograd leaves a weight's gradient in `.grad` as the partial sum that it is. Those are added up in buckets, while the
pass goes on, and the caller waits once, at the end. A hook that reads one earlier finds a split tensor, which becomes
whole like any other.

Where a `.grad` exists already, autograd adds to it. On an accelerator that is put off too, since it would wait for the
device for every weight. The mode of the backward pass sees any operator that uses such a `.grad`, and adds first.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torchferry._compat import autograd, dispatch
from torchferry._parallel import copies, storage, tensor
from torchferry._parallel.placement import Partial, Replicated
from torchferry._parallel.replicas import running
from torchferry._parallel.storage import SplitStorage, Sum
from torchferry._parallel.tensor import SplitTensor

#: A sum of at most this many numbers, such as a loss, is completed together with the gradients.
_FEW = 16


class Gradients:
    def __init__(self) -> None:
        #: The plain leaves that may have a split gradient, by id. A checkpoint makes leaves that go again at once.
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        #: The gradients whose sums have not been started yet, and their total size.
        self._waiting: list[weakref.ref[SplitStorage]] = []
        self._bytes = 0
        #: What has yet to be added to a plain `.grad`, by the address of that one's storage.
        self.additions: dict[int, list[tuple[torch.Tensor, SplitTensor]]] = {}

    def expect(self, leaf: torch.Tensor, gradient: SplitTensor) -> None:
        """Notes that autograd is giving this leaf a split gradient. The earlier leaves' sums can therefore start."""
        if type(leaf) is not SplitTensor:
            if self._bytes >= copies.BUCKET_BYTES:
                self._start()
            self._leaves[id(leaf)] = weakref.ref(leaf)
            self._waiting.append(weakref.ref(gradient._ferry_storage))
            self._bytes += gradient._ferry_form.nbytes

    def can_add_later(self, leaf: torch.Tensor, grad: torch.Tensor, term: SplitTensor) -> bool:
        memory = term._ferry_storage
        is_sum = type(memory.layout) in (Partial, Replicated, Sum) and memory.replicas.group.is_native
        return is_sum and type(grad) is torch.Tensor and grad.layout is torch.strided and not autograd.has_hooks(leaf)

    def add_later(self, grad: torch.Tensor, term: SplitTensor) -> None:
        self.additions.setdefault(dispatch.storage_id(grad), []).append((grad, term))

    def add_to(self, operands: Iterable[torch.Tensor]) -> None:
        """Does the additions to these tensors that were put off. Call it before an operator uses them."""
        for each in operands:
            if type(each) is not SplitTensor and (key := dispatch.storage_id(each)) in self.additions:
                _add(self.additions.pop(key))

    def _start(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        start_sums(each for ref in waiting if (each := ref()) is not None)

    def finish(self) -> None:
        leaves = [leaf for ref in self._leaves.values() if (leaf := ref()) is not None]
        pairs = [(leaf, grad) for leaf in leaves if type(grad := leaf.grad) is SplitTensor]
        additions = [pair for pairs in self.additions.values() for pair in pairs]
        self._leaves, self._waiting, self._bytes, self.additions = {}, [], 0, {}
        if pairs or additions:
            complete([each for _, each in (*pairs, *additions)])
        _add(additions)
        for (leaf, _), plain in zip(pairs, plain_gradients([grad for _, grad in pairs]), strict=True):
            leaf.grad = plain


@dispatch.on_kernels
def _add(additions: list[tuple[torch.Tensor, SplitTensor]]) -> None:
    for grad, term in additions:
        grad.add_(tensor.whole_view(term))


def start_sums(storages: Iterable[SplitStorage]) -> None:
    buckets = collections.defaultdict(list)
    for each in dict.fromkeys(storages):
        if type(each.layout) is Partial and each.replicas.fate is None:
            # A large gradient gets a collective of its own, which adds it up in place.
            buckets[each.replicas, each.local.dtype, each if copies.is_large(each.form.nbytes) else None].append(each)
    for bucket in buckets.values():
        Sum(bucket)


def complete(gradients: list[SplitTensor]) -> None:
    """Makes sums whole, with one wait. The script's losses come along, so that reading those needs no second one."""
    storages = [each._ferry_storage for each in gradients]
    for found in running():
        # An error's traceback may hold a storage that the caller has failed to compute, and that has no `local`.
        others = (each for each in found.numbered() if type(each) is SplitStorage and hasattr(each, "local"))
        storages += (each for each in others if each.form.nbytes <= _FEW * each.form.geometry.dtype.itemsize)
    start_sums(storages)
    storage.finish_sums(list(dict.fromkeys(storages)))


def plain_gradients(gradients: list[SplitTensor]) -> list[Any]:
    """Returns a plain tensor for each gradient. One that is part of a graph keeps its place in it."""
    pairs = zip(gradients, _whole_views(gradients), strict=True)
    return [tensor.unwrapped(each) if each.requires_grad else view for each, view in pairs]


@dispatch.on_kernels
def _whole_views(gradients: list[SplitTensor]) -> list[torch.Tensor]:
    return [tensor.whole_view(each) for each in gradients]
