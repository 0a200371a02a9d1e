"""Whether Lightning, which calls a loader's constructor again with a `DistributedSampler`, gets that loader right.

A subclass may not store all its arguments, so the second call may silently use a default. No reading of the class shows
that. So Lightning rebuilds the loader, and the result is compared with the original.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch.utils import data

from torchferry._compat import dataloader, lightning
from torchferry._data import is_share, streams
from torchferry._graph import digest, edges
from torchferry._util import objects

#: The attributes that the new sampler is meant to change, and those in which a loader remembers a pass.
_REPLACED = frozenset({"sampler", "batch_sampler", *dataloader.PASS_STATE})


def sampler_of(loader: Any) -> Any:
    """Returns the sampler that the indices come from. Beside a batch sampler, `loader.sampler` is an unused default."""
    return loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)


def is_split(loader: Any) -> bool:
    """Whether the loader is known to give each rank its own items."""
    sampler = sampler_of(loader) if isinstance(loader, data.DataLoader) else None
    if is_share(loader) or isinstance(sampler, data.DistributedSampler):
        return True
    parts = loader, getattr(loader, "dataset", None)
    is_said = any(getattr(part, "splits_by_rank", False) is True for part in parts)
    return (is_said and not streams.is_for_one_device(loader)) or any(map(streams.splits_by_rank, parts))


def _shuffles(loader: Any) -> bool:
    return objects.comes_from(sampler_of(loader), "torch", "RandomSampler") or _is_torchdata(sampler_of(loader))


def _is_torchdata(part: object) -> bool:
    return type(part).__module__.startswith("torchdata.")


def rebuilt(loader: Any, rebuild: Callable[[bool], Any], *, like_spawn: bool) -> Any:
    """Returns what Lightning's `rebuild(shuffle)` makes of a loader, or None if that is not right."""
    if not isinstance(loader, data.DataLoader):
        return None
    # Lightning writes the rank's sampler into its records of the constructors' arguments, and those go back.
    own, of_batches = (mock.patch.dict(lightning.constructor_record(each)) for each in (loader, loader.batch_sampler))
    with contextlib.suppress(Exception), own, of_batches:  # its constructor may raise anything
        if _can_be_rebuilt(loader, like_spawn=like_spawn):
            new = rebuild(_shuffles(loader))
            return new if _is_faithful(new, loader) else None
    return None


def _can_be_rebuilt(loader: Any, *, like_spawn: bool) -> bool:
    """Whether a `DistributedSampler` can stand for its sampler.

    `like_spawn` also admits the samplers that Lightning splits, if not in their own order, so that a program which
    worked with `ddp_spawn` keeps its results.
    """
    sampler, batches = sampler_of(loader), loader.batch_sampler
    if not (dataloader.iterates_plainly(loader) or _calls_base(type(loader).__iter__)):
        return False
    if type(batches) not in (type(None), data.BatchSampler) and not (like_spawn or _is_torchdata(batches)):
        return False
    if type(sampler) in (data.SequentialSampler, data.RandomSampler) or (_shuffles(loader) and _is_torchdata(sampler)):
        if not like_spawn and type(sampler) is data.RandomSampler and sampler.generator is not None:
            return False  # the order would no longer follow that generator's seed
        return len(sampler) == len(loader.dataset) and not getattr(sampler, "replacement", False)
    # Lightning would ignore a sampler inside a batch sampler, and a subclass of torch's two usual samplers. It would
    # split a sampler that knows its rank a second time.
    ignored = sampler is not loader.sampler or isinstance(sampler, (data.SequentialSampler, data.RandomSampler))
    knows_rank = any(hasattr(sampler, name) for name in ("num_replicas", "world_size", "splits_by_rank"))
    return like_spawn and not ignored and not knows_rank


def _calls_base(method: Any) -> bool:
    return not {"__iter__", "_get_iterator"}.isdisjoint(getattr(getattr(method, "__code__", None), "co_names", ()))


def _is_faithful(rebuilt: Any, loader: Any) -> bool:
    """Whether `rebuilt` differs from `loader` in its sampler alone. An argument that was not stored shows here."""
    return (
        isinstance(sampler_of(rebuilt), data.DistributedSampler)
        and len(rebuilt) == len(getattr(rebuilt, dataloader.index_source(rebuilt)))
        and type(rebuilt.batch_sampler) is type(loader.batch_sampler)
        and _have_equal_settings(rebuilt, loader)
    )


def _settings(obj: object) -> dict[str, Any]:
    """Returns the attributes that a rebuild must keep. Lightning's own records, which begin with "__", are left out."""
    ignored = _REPLACED
    if _is_torchdata(obj) and getattr(obj, "batch_sampler", None) is not None:
        ignored |= {"batch_size", "drop_last"}  # Lightning leaves these to the batch sampler that it passes
    return {name: value for name, value in objects.attributes(obj).items() if name not in ignored and name[:2] != "__"}


def _have_equal_settings(rebuilt: Any, loader: Any) -> bool:
    """Compares the two by value. Where it cannot tell, the answer is no, and `shard` splits the loader instead.

    One digest of each loader would read the whole dataset, and would find their samplers behind a `collate_fn` that is
    a method of the loader. So the two are walked side by side, and what both share is not entered.
    """
    pairs = [(_settings(rebuilt), _settings(loader))]
    pairs.append((_settings(rebuilt.batch_sampler), _settings(loader.batch_sampler)))
    met = {(id(rebuilt), id(loader))}
    for one, other in pairs:
        if one is other or (id(one), id(other)) in met:
            continue
        met.add((id(one), id(other)))
        if type(one) is not type(other) or isinstance(one, (type, types.ModuleType)):
            return False
        (own, parts), (others_own, others_parts) = _take_apart(one), _take_apart(other)
        if own is None or own != others_own or parts.keys() != others_parts.keys():
            return False
        pairs += [(part, others_parts[link]) for link, part in parts.items()]
    return True


def _take_apart(obj: Any) -> tuple[int | None, edges.Parts]:
    """Returns a digest of what `edges` does not show of the object, and the parts that it does show."""
    if edges.is_code(type(obj)):
        return digest.of([getattr(obj, "__code__", None)]), edges.of(obj)
    if isinstance(obj, (set, frozenset)) or digest.has_native_state(type(obj)):
        return digest.of([obj]), {}
    return digest.of(list(dict.keys(obj)) if isinstance(obj, dict) else []), edges.of(obj)
