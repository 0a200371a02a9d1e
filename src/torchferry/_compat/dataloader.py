"""What `_data` knows of other libraries' insides. tests/compat/test_dataloader.py fails when one of them moves."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchferry._util import objects

LoaderIterator = _BaseDataLoaderIter

#: Samplers that change nothing in themselves, and draw only from their `generator` when they have one.
STANDARD_SAMPLERS = data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler

#: What torch's and torchdata's loaders remember of a pass, with the values that they have before the first.
PASS_STATE = {
    "_iterator": None,
    "_IterableDataset_len_called": None,
    "_initial_iter_for_state_dict": False,
    "next_iter_state": None,
}


def numpy_entropy(numpy_random: Any) -> dict[str, Any]:
    """Returns the namespace whose `randbits` seeds a numpy generator that was given no seed."""
    return vars(numpy_random.bit_generator)  # type: ignore[no-any-return]


def index_source(loader: data.DataLoader[Any]) -> str:
    """Returns the name of the attribute that the loader takes its indices from."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def sources_of(iterator: Any) -> tuple[object, object]:
    """Returns the dataset and the index sampler of a loader's iterator. They are None if its constructor has failed."""
    values = objects.namespace(iterator)
    return values.get("_dataset"), values.get("_index_sampler")


def is_torchdata(loader: object) -> bool:
    return objects.comes_from(loader, "torchdata", "StatefulDataLoader")


def has_loaded_state(loader: object) -> bool:
    """Whether a torchdata loader was given a state that it has not used yet."""
    return is_torchdata(loader) and objects.namespace(loader).get("next_iter_state") is not None


def iterates_plainly(loader: object) -> bool:
    """Whether the loader is known to yield one batch for each that its sampler or stream gives."""
    if not issubclass(type(loader), data.DataLoader):
        return False
    trusted = {
        "__iter__": ("torch", "torchdata"),
        "_get_iterator": ("torch", "torchdata", "torch_geometric"),
        "_index_sampler": ("torch",),
    }
    return all(
        objects.package_of(next(base for base in type(loader).__mro__ if name in vars(base))) in packages
        for name, packages in trusted.items()
    )


def restarted(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Stands in for the `super().__iter__()` that a subclass made in its constructor, and starts on first use."""
    yield from data.DataLoader.__iter__(loader)


def is_accelerate_loader(obj: object) -> bool:
    return objects.comes_from(obj, "accelerate", "DataLoaderShard", "DataLoaderDispatcher")


def splits_by_rank(obj: object) -> bool:
    """Whether this is a part of accelerate or torch that keeps only one rank's items."""
    is_accelerates = objects.comes_from(obj, "accelerate", "BatchSamplerShard", "IterableDatasetShard")
    return is_accelerates or objects.comes_from(obj, "torch", "ShardingFilterIterDataPipe")


def stored_rank(obj: object) -> tuple[int | None, ...]:
    """Returns the rank and the world size that a sampler or a dataset keeps, under any name that libraries use."""
    stored = objects.attributes(obj)
    return tuple(
        next((stored[name] for name in names if isinstance(stored.get(name), int)), None)
        for names in (("rank", "_rank"), ("num_replicas", "world_size", "_world_size"))
    )


def has_persistent_workers(loader: object) -> bool:
    """Whether its persistent workers have been started. torchdata's iterator also holds a state to resume from."""
    values = vars(loader)
    return bool(values.get("persistent_workers")) and values.get("_iterator") is not None and not is_torchdata(loader)


def without_workers(loader: object) -> dict[str, Any]:
    """Returns the loader's attributes as they were before its first epoch."""
    return vars(loader) | {"_iterator": None}
