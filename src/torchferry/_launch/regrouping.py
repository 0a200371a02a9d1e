"""Makes a rank's process groups anew after a failure, and has the objects that held the old ones hold the new ones.

A collective that one rank never joins can only be ended by closing the group's connections, and torch cannot reopen
them. The new groups have the old names, by which a `DeviceMesh` finds them.
"""

import functools
import gc
import os
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from torchferry import _context
from torchferry._compat import distributed, sharding
from torchferry._graph import replacing
from torchferry._graph.tensors import is_dense
from torchferry._launch import groups
from torchferry._sending import collectives
from torchferry._util import collection, objects
from torchferry._writeback import placement


class KnownGroup(NamedTuple):
    group: Any
    #: None for the default group.
    recipe: distributed.GroupRecipe | None


class _Remembered(dict[str, KnownGroup]):
    """The groups by name. torch forgets them when they are aborted or destroyed."""


def describe() -> dict[str, KnownGroup]:
    return {
        group.group_name: KnownGroup(group, None if group is dist.group.WORLD else distributed.recipe_of(group))
        for group in distributed.all_groups()
    }


def remember() -> bool:
    """Returns whether the rank still has its default group."""
    if has_group := dist.is_initialized():
        known = _context.process.state(_Remembered)
        if [each.group for each in known.values()] != distributed.all_groups():
            known.clear()
            known.update(describe())
    return has_group


def join_again(join: Callable[[], object], *, has_kept: bool) -> None:
    """Every rank calls this, also a new one, which has yet to join any group."""
    old = _context.process.state(_Remembered)
    backends = list(distributed.backends("gloo", "cpu"))  # `groups.leave` says why these must be the last to go
    if has_kept:
        gc.collect()  # a DDP wrapper from the failed call would still hook into the weights
    groups.abort()
    groups.finish_aborts()
    groups.leave()
    _freeze_in_forks()
    join()
    if has_kept:
        restore(old)
    old.clear()
    backends.clear()


@functools.cache
def _freeze_in_forks() -> None:
    """A traceback's cycle may hold an old group. A loader worker that collected it would crash joining its threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def restore(old: dict[str, KnownGroup]) -> None:
    """Given a new default group, makes the others. Every rank takes part in each, also where it is no member."""
    by_rank = collectives.all_gather_bytes(pickle.dumps({name: each.recipe for name, each in old.items()}))
    recipes = {name: each for data in by_rank for name, each in pickle.loads(data).items()}
    new = {name: recipe and distributed.make_group(name, recipe) for name, recipe in sorted(recipes.items())}
    replace_groups([(each.group, new[name] or dist.group.WORLD) for name, each in old.items()])


def replace_groups(pairs: list[tuple[Any, Any]]) -> None:
    replacements = {id(old): new for old, new in pairs}
    collection.reveal_inherited()
    living = gc.get_objects()
    for wrapper in objects.instances(nn.parallel.DistributedDataParallel, living):
        if id(old := vars(wrapper).get("process_group")) in replacements and "reducer" in vars(wrapper):
            distributed.use_group(wrapper, replacements[id(old)])
    for module in objects.instances(nn.Module, living):
        sharding.forget_unfinished_step(module)
    replacing.replace(gc.get_referrers(*(old for old, _ in pairs)) if pairs else (), replacements)


def take_state_of(source: int, kept: Iterable[object]) -> None:
    """For when rank `source` has taken a step that another has not: makes the kept DDP replicas equal again."""
    stateful = placement.find(kept)
    wrappers = [
        each
        for each in stateful
        if isinstance(each, nn.parallel.DistributedDataParallel) and each.process_group is dist.group.WORLD
    ]
    tensors = list(filter(is_dense, placement.tensors(wrappers)))
    for tensor in tensors:
        collectives.broadcast(tensor, source)
    for obj in stateful:
        optimizer = getattr(obj, "optimizer", obj) if not isinstance(obj, nn.Module) else None
        is_plain = isinstance(optimizer, torch.optim.Optimizer) and not sharding.is_zero(optimizer)
        if is_plain and {*map(id, placement.tensors([optimizer]))} <= {*map(id, tensors)}:
            state = obj.state_dict() if _context.rank() == source else None
            obj.load_state_dict(collectives.all_gather(state, {"state": state})[source])
