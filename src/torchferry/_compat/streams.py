"""The private parts of Hugging Face's and webdataset's streams. tests/compat/test_streams.py fails when one moves."""

from collections.abc import Iterator
from typing import Any

from torchferry._util import objects

#: The steps that give the same items whether the shards are read together or apart. `take` and `skip` do not.
_BY_SHARD = frozenset(
    f"{name}Iterable"
    for name in (
        *("Examples", "ArrowExamples", "RebatchedArrowExamples", "SelectColumns", "FormattedExamples"),
        *("MappedExamples", "FilteredExamples", "BufferShuffledExamples", "InterleavedShardsExamples"),
    )
)


def _steps(stream: Any) -> Iterator[Any]:
    step = stream._ex_iterable
    while step is not None:
        yield step
        step = getattr(step, "ex_iterable", None)


def parts_of(stream: Any) -> int:
    """Returns the world size for which a Hugging Face stream has been split, or 1."""
    return getattr(objects.namespace(stream).get("_distributed"), "world_size", 1)


def can_divide(stream: Any) -> bool:
    return all(type(each).__name__ in _BY_SHARD and not getattr(each, "with_indices", False) for each in _steps(stream))


def takes_or_skips(stream: Any) -> bool:
    return any(type(each).__name__ in ("TakeExamplesIterable", "SkipExamplesIterable") for each in _steps(stream))


def is_unseeded_shuffle(stage: Any) -> bool:
    """Whether a stage of a webdataset pipeline shuffles without a seed or a generator."""
    function = getattr(stage, "f", None)
    is_shuffle = objects.package_of(stage) == "webdataset" and getattr(function, "__name__", None) == "_shuffle"
    return is_shuffle and len(stage.args) < 3 and stage.kw.get("seed") is None and stage.kw.get("rng") is None


def sources_of(stream: Any) -> list[Any]:
    """Returns the lists, such as those of files, that a stream's shards are made from."""
    return [value for each in _steps(stream) for value in getattr(each, "kwargs", {}).values() if type(value) is list]


def take_examples(stream: Any, other: Any) -> None:
    """Makes `stream` yield what `other` does. It keeps its epoch, which its workers may be sharing."""
    stream._ex_iterable = other._ex_iterable
