"""Tells whether the ranks have trained one model, or a model each.

Rank 0's weights can stand for all ranks only in the first case. Comparing the weights themselves would send every
rank's model to the caller, so each rank sends digests.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from torchferry._devices import rng
from torchferry._graph.edges import LinkWalk
from torchferry._graph.tensors import checksum, has_values, is_dense
from torchferry._util.walk import Walk
from torchferry._writeback import placement
from torchferry._writeback.inventory import Inventory
from torchferry._writeback.links import STATEFUL, is_stateful

#: Maps a digest of each parameter's name and bytes to the path of the outermost module that holds it.
Digests = dict[int, str]


def _owners(walk: LinkWalk) -> dict[str, Any]:
    """Returns the outermost modules, and the parameters that are in no module, by path."""
    stateful = [obj for obj in walk if is_stateful(obj) and not issubclass(type(obj), STATEFUL[1:])]
    modules = [obj for obj in stateful if isinstance(obj, torch.nn.Module)]
    inner = {id(part) for module in modules for part in (*module.children(), *module.parameters(recurse=False))}
    return {walk.path(obj): obj for obj in stateful if id(obj) not in inner}


def digests(walk: LinkWalk) -> Digests:
    """Returns the digests of the parameters that the walk meets.

    Buffers are left out, since batch norm's differ with each rank's last batch. So are shards, which always differ.
    """
    return {
        rng.derive(name, checksum(weight)): path
        for path, owner in _owners(walk).items()
        for name, weight in (owner.named_parameters() if isinstance(owner, torch.nn.Module) else [("", owner)])
        if is_dense(weight)
    }


def differing(others: Iterable[Digests], known: Collection[int]) -> set[str]:
    """Returns the paths of the models that have a weight whose digest is not among the `known` ones."""
    return {path for each in others for digest, path in each.items() if digest not in known}


def size_of(walk: LinkWalk) -> int:
    """Returns the bytes of the weights, buffers and optimizers' moments. A sharded tensor counts whole."""
    stateful = list(filter(is_stateful, walk))
    states = [state for obj in stateful if isinstance(obj, torch.optim.Optimizer) for state in obj.state.values()]
    moments = [value for state in states if isinstance(state, dict) for value in state.values()]
    tensors = filter(torch.is_tensor, [*placement.tensors(stateful), *moments])
    return sum(each.numel() * each.itemsize for each in tensors if has_values(each) and not each.is_meta)


def parts_of(paths: Collection[str], walk: LinkWalk, inventory: Inventory) -> set[int]:
    """Returns the ids of these models, of their optimizers and schedulers, and of all that no other model holds."""
    owners, stateful = _owners(walk), inventory.stateful()
    if not owners.keys() >= {*paths}:  # the ranks have moved the models, so all objects are withheld
        return set(map(id, inventory.objects.values()))
    models = [owners.pop(path) for path in paths]
    weights = set(map(id, placement.tensors(models)))
    optimizing = [obj for obj in stateful if issubclass(type(obj), STATEFUL[1:])]
    models += [obj for obj in optimizing if weights & {*map(id, placement.tensors([getattr(obj, "optimizer", obj)]))}]

    def held_by(holders: list[Any], but_not: list[Any]) -> set[int]:
        ends = set(map(id, but_not))

        def parts(obj: Any) -> Iterable[Any]:
            return obj if obj is holders else () if id(obj) in ends else inventory.walk.parts.get(id(obj), {}).values()

        return set(map(id, Walk({"": holders}, parts))) - ends

    others = list(owners.values())
    return held_by(models, others) - held_by(others, models)
