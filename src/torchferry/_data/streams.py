"""The streams of webdataset, litdata and Hugging Face, which can each read just one rank's part.

All of this works on a share's private copies. Each rank gets one run of the shards, so that the ranks' items, one rank
after the other, are in the order of one device.
"""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils import data

from torchferry._compat import dataloader, streams
from torchferry._data.batch_sampler import ShardSpec
from torchferry._util import objects


def _is_pipeline(obj: object) -> bool:
    return objects.comes_from(obj, "webdataset", "DataPipeline")


def is_litdata(obj: object) -> bool:
    return objects.comes_from(obj, "litdata", "StreamingDataset")


def _is_huggingface(obj: object) -> bool:
    return objects.comes_from(obj, "datasets", "IterableDataset")


def _stage(pipeline: Any, name: str) -> int | None:
    names = [(objects.package_of(each), getattr(each, "__name__", None)) for each in pipeline.pipeline]
    return names.index(("webdataset", name)) if ("webdataset", name) in names else None


def _source_of(loader: Any) -> Any:
    """Returns the stream whose items a loader batches, if nothing of the user's stands between them."""
    if _is_pipeline(loader) and isinstance(loader.pipeline[0], data.DataLoader):  # a `WebLoader`
        loader = loader.pipeline[0]
    return loader.dataset if isinstance(loader, data.DataLoader) else loader


def splits_by_rank(part: Any) -> bool:
    """Whether this is a part of another library that keeps only one rank's items."""
    if _is_pipeline(part):
        return _stage(part, "split_by_node") is not None
    if is_litdata(part):
        return bool(part.distributed_env.world_size > 1)
    return streams.parts_of(part) > 1 if _is_huggingface(part) else dataloader.splits_by_rank(part)


def is_for_one_device(loader: Any) -> bool:
    """Whether the loader reads a stream of one of these libraries that was not set up to split by rank."""
    source = _source_of(loader)
    if _is_pipeline(source):
        return _stage(source, "single_node_only") is not None
    return (is_litdata(source) or _is_huggingface(source)) and not splits_by_rank(source)


def selects_by_position(part: Any) -> bool:
    """Whether a stream takes or skips its first items. Its shuffle then decides which items it has, so must stay."""
    return _is_huggingface(part) and streams.takes_or_skips(part)


def shard_names(stream: Any) -> list[Any]:
    if _is_pipeline(stream):
        return [getattr(stream.pipeline[0], name, None) for name in ("urls", "seed")]
    return streams.sources_of(stream) if _is_huggingface(stream) else []


def divide(loader: Any, members: Mapping[str, Any], spec: ShardSpec, *, is_wanted: bool) -> Any:
    """Tells a one-device stream to read this rank's part, and returns it. Returns None if it must be read whole."""
    source, copies = _source_of(loader), list(members.values())
    loaders = [each for each in copies if isinstance(each, data.DataLoader)]
    is_copied = any(each is source for each in copies)
    # With `drop_last`, each rank would drop a last batch of its own, so the pass would not be exact. torchdata's state
    # would hold one rank's place, which fits no other rank.
    is_wanted &= not any(
        (each.drop_last and spec.uneven == "exact") or dataloader.is_torchdata(each) for each in loaders
    )
    is_divided = False
    if is_wanted and spec.world_size > 1 and is_copied and is_for_one_device(loader):
        workers = max((each.num_workers for each in loaders), default=0)
        if _is_pipeline(source):
            is_divided = _can_divide_pipeline(source, spec, workers) and not _sets_length(loader)
        elif is_divided := is_litdata(source):
            source.distributed_env = type(source.distributed_env)(spec.world_size, spec.rank, 1)
            source.cache = source.shuffler = None
        elif is_divided := streams.can_divide(source) and source.num_shards % spec.world_size == 0:
            streams.take_examples(source, source.shard(spec.world_size, spec.rank, contiguous=True))
    # webdataset's stage `single_node_only` raises in any process group, so it is always replaced.
    for pipeline in filter(_is_pipeline, copies):
        if (at := _stage(pipeline, "single_node_only")) is not None:
            pipeline.pipeline[at] = functools.partial(_own_shards, spec.rank, spec.world_size) if is_divided else iter
        if not is_divided and _stage(pipeline, "split_by_node") is None and spec.world_size > 1:
            for at, stage in enumerate(pipeline.pipeline):
                if streams.is_unseeded_shuffle(stage):
                    pipeline.pipeline[at] = functools.partial(_shuffled, stage)
    if spec.uneven != "drop" and not any(each.drop_last for each in loaders):
        # litdata switches `drop_last` on by itself in any process group.
        for stream in filter(is_litdata, copies):
            stream.set_drop_last(stream.drop_last and not splits_by_rank(stream))
    return source if is_divided else None


def _shuffled(stage: Any, items: Iterator[Any]) -> Any:
    """webdataset seeds its buffer's shuffle from the clock. Ranks that each read all of it must get one order."""
    return stage.f(items, *stage.args, **stage.kw | {"seed": random.getrandbits(64)})


def _sets_length(pipeline: Any) -> bool:
    """Whether a pipeline has a set length. That counts all ranks' samples together, so it cannot be divided."""
    return _is_pipeline(pipeline) and (pipeline.nsamples > 0 or hasattr(pipeline, "__len__"))


def _can_divide_pipeline(pipeline: Any, spec: ShardSpec, workers: int) -> bool:
    shards = pipeline.pipeline[0]
    if not objects.comes_from(shards, "webdataset", "SimpleShardList") or _stage(pipeline, "single_node_only") != 1:
        return False
    if any(getattr(stage, "f", None) is itertools.islice for stage in pipeline.pipeline):  # `slice` counts all shards
        return False
    # webdataset raises in a worker that gets no shard.
    return (
        not _sets_length(pipeline) and len(shards) % spec.world_size == 0 and len(shards) >= spec.world_size * workers
    )


def _own_shards(rank: int, world_size: int, shards: Iterable[Any]) -> Iterator[Any]:
    count = len(every := list(shards)) // world_size
    return itertools.islice(every, rank * count, (rank + 1) * count)
