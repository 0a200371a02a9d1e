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
from torchferry._launch.keep import kept
from torchferry._sending import collectives
from torchferry._util import collection, objects
from torchferry._writeback import placement


class KnownGroup(NamedTuple):
    """A process group, with what is needed to make it again."""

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
    """Notes the present groups, for `join_again`. Returns whether the rank still has its default group."""
    if has_group := dist.is_initialized():
        known = _context.process.state(_Remembered)
        if [each.group for each in known.values()] != distributed.all_groups():
            known.clear()
            known.update(describe())
    return has_group


def join_again(join: Callable[[], object], *, has_kept: bool) -> None:
    """Leaves the old groups and joins new ones. Every rank must call this, even a new one that has no group yet."""
    old = _context.process.state(_Remembered)
    # These must be the last references to go. `groups.leave` says why.
    backends = list(distributed.backends("gloo", "cpu"))
    if has_kept and kept.here().may_hold_groups():
        gc.collect()  # A DDP wrapper of the failed call would otherwise keep its hooks on the weights.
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
    """Keeps this rank's forks, such as a loader's workers, from collecting its garbage.

    A traceback's cycle may hold an old group. A fork that collected the group would crash as it joined its threads.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=collection.freeze_inherited)


def restore(old: dict[str, KnownGroup]) -> None:
    """Makes the other groups again, given a new default group. torch needs even non-members to take part in that."""
    by_rank = collectives.all_gather_bytes(pickle.dumps({name: each.recipe for name, each in old.items()}))
    recipes = {name: each for data in by_rank for name, each in pickle.loads(data).items()}
    new = {name: recipe and distributed.make_group(name, recipe) for name, recipe in sorted(recipes.items())}
    if kept.here().may_hold_groups():  # Finding the holders reads every object of the process.
        replace_groups([(each.group, new[name] or dist.group.WORLD) for name, each in old.items()])


def replace_groups(pairs: list[tuple[Any, Any]]) -> None:
    """For each pair of an old group and a new one, has every object that holds the old one hold the new one."""
    replacements = {id(old): new for old, new in pairs}
    living = collection.everything()
    for wrapper in objects.instances(nn.parallel.DistributedDataParallel, living):
        if id(old := vars(wrapper).get("process_group")) in replacements and "reducer" in vars(wrapper):
            distributed.use_group(wrapper, replacements[id(old)])
    for module in objects.instances(nn.Module, living):
        sharding.forget_unfinished_step(module)
    replacing.replace(collection.referrers(*(old for old, _ in pairs)) if pairs else (), replacements)


def take_state_of(source: int, values: Iterable[object]) -> None:
    """Gives the kept DDP wrappers and their optimizers the state that they have in rank `source`.

    That rank has taken a step which another has not. DDP only averages gradients, so the weights would differ for good.
    """
    stateful = placement.find(values)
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
