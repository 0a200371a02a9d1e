"""`shard`, and the objects that stand in for a loader and its samplers.

Scripts and frameworks test a loader's class and read its attributes, so a plain wrapper would break them. A share is
therefore an instance of a new subclass of the loader's class. It holds nothing but a `ShareState`, and passes
attributes on to the private copy of the loader.
"""

import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Generic, Literal, TypeVar

import torch
from torch.utils import data

from torchferry import _context
from torchferry._compat import dataloader
from torchferry._data import gathering, resuming
from torchferry._data.batch_sampler import ShardedBatchSampler, ShardSpec
from torchferry._data.layout import Split, is_list, is_table
from torchferry._data.loader_copy import AlreadySharded
from torchferry._data.passes import Passes, PassPosition
from torchferry._data.training import wrapper_modes
from torchferry._util import objects
from torchferry._util.user_warnings import warn

Batch = TypeVar("Batch")
#: A type cannot say "the class of the argument, with three more methods". With `Any` as a base, a share passes a type
#: checker wherever the loader would.
_AnyLoader: Any = object


def shard(
    loader: Iterable[Batch],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int | None = None,
    uneven: Literal["pad", "drop", "exact"] | None = None,
) -> "ShareOf[Batch]":
    """Returns this rank's share of `loader`, which is an instance of the same class, made without its constructor.

    Together the ranks see one pass of the loader's own sampler, in whole batches. Each pass is a new epoch. The share
    also has `set_epoch(epoch)`, which chooses the next pass, and `state_dict()` and `load_state_dict(state_dict)`,
    which save and restore its place in a pass.

    Example:
        ```python
        share = torchferry.shard(torch.utils.data.DataLoader(range(100), batch_size=32, shuffle=True))
        for epoch in range(3):
            for batch in share:
                ...
        ```

    Args:
        loader: A DataLoader, an object that wraps one, a list of batches or any other iterable. It is not changed.
        rank: With `world_size`, the rank whose share to take. By default it is that of the process which iterates.
        world_size: The number of ranks.
        seed: With the epoch, it decides the order. By default the ranks agree on one.
        uneven: Where the batches do not divide evenly, "pad" repeats some and "drop" leaves some out, so that all ranks
            take equal steps. "exact" yields each once. By default a pass that trains is padded, and any other is exact.

    Raises:
        TypeError: `loader` is one of torch's map-style datasets, or does not yield batches in order.
        ValueError: An option is out of range, or only some of the loaders inside `loader` are split by rank.
    """
    options = _ShardOptions(_whole("rank", rank), _whole("world_size", world_size), _whole("seed", seed), uneven)
    if uneven not in (None, "pad", "drop", "exact"):
        raise ValueError(f"uneven must be 'pad', 'drop' or 'exact', not {uneven!r}.")
    return _shard(loader, options)  # type: ignore[no-any-return]


def _shard(loader: Any, options: "_ShardOptions") -> Any:
    if is_share(loader):
        earlier = share_state(loader)
        changes = {name: value for name, value in vars(options).items() if value is not None}
        options = dataclasses.replace(earlier.options, **changes)
        if (options.spec(), options.seed) == (earlier.passes().spec, earlier.options.seed):
            return loader
        loader = earlier.source
    options.spec()
    if dataloader.is_accelerate_loader(loader):
        return loader
    members = objects.contents(loader) if is_list(loader) or isinstance(loader, dict) else []
    if any(is_share(each) or isinstance(each, data.DataLoader) for each in members):
        return objects.holding(loader, [_shard(each, options) for each in members])
    _check(loader)
    return _make(loader, options)


def is_share(obj: object) -> bool:
    """Whether `shard` made this loader."""
    return issubclass(type(obj), Share)


def is_one_run(loader: object) -> bool:
    """Whether `loader` is a share that has one unbroken run of the whole loader's batches, and not every Nth."""
    return is_share(loader) and share_state(loader).passes().layout.arrangement() == "by rank"


def is_padding(share: object, step: int) -> bool:
    """Whether the batch of that step, which the latest pass has yielded, is a repeated one."""
    first = share_state(share).passes().first_padding
    return first is not None and step >= first


def track_indices(share: object) -> list[Any] | None:
    """Returns a list that from now on holds the dataset indices of each of this rank's batches in the latest pass.

    It grows as batches are asked for, so workers put it ahead of the loop. None where the indices are not split.
    """
    layout = share_state(share).passes().layout
    if layout.split not in (Split.INDICES, Split.ALREADY) or len(layout.samplers) != 1:
        return None
    if layout.samplers[0].yielded is None:
        layout.samplers[0].yielded = []
    return layout.samplers[0].yielded


def _whole(name: str, value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None


def _check(loader: object) -> None:
    name = type(loader).__name__
    if isinstance(loader, data.Dataset) and not isinstance(loader, (data.IterableDataset, data.DataLoader)):
        raise TypeError(f"shard() takes a loader, and this {name} is a dataset. Pass DataLoader(dataset, ...).")
    iterable = hasattr(type(loader), "__iter__") or hasattr(type(loader), "__getitem__")
    if not iterable or isinstance(loader, (str, bytes, Mapping, Set)):
        raise TypeError(f"shard() takes a loader, or anything else that yields batches in order, not a {name}.")
    if dataloader.has_loaded_state(loader):
        raise ValueError(
            f"This {name} has been given a state to resume from, which its share would lose. "
            "Call state_dict() and load_state_dict() on the result of shard()."
        )


@dataclasses.dataclass(frozen=True)
class _ShardOptions:
    rank: int | None
    world_size: int | None
    seed: int | None
    uneven: str | None

    def spec(self) -> ShardSpec:
        size = _context.current().world_size if self.world_size is None else self.world_size
        if size < 1:
            raise ValueError(f"world_size must be at least 1, not {size}.")
        if self.rank is None and size not in (1, _context.current().world_size):
            raise ValueError(f"world_size={size} needs a rank too, since this process is not one of {size} ranks.")
        rank = self.rank if self.rank is not None else _context.current().rank if size > 1 else 0
        if not 0 <= rank < size:
            raise ValueError(f"rank must be from 0 to {size - 1} where world_size is {size}, not {rank}.")
        return ShardSpec(rank, size, self.uneven)


class ShareState:
    """All that a share knows. It is kept apart, so that none of its names can hide one of the loader's."""

    def __init__(self, source: Any, options: _ShardOptions) -> None:
        self.source, self.options = source, options
        #: The attributes that were set on the share.
        self.settings: dict[str, Any] = {}
        #: The pass that `next(share)` advances, where the loader is its own iterator.
        self.running: Iterator[Any] | None = None
        self._passes = Passes(source, options.spec(), options.seed)

    def passes(self) -> Passes:
        # A share that was made before the process group would otherwise give every rank the whole loader.
        if self.options.world_size is None and self._passes.spec.world_size == 1 and _context.current().world_size > 1:
            self._lay_out_again(by_library=True)
        return self._passes

    def passes_for(self, state_dict: object) -> Passes:
        """Returns the passes that can load this state.

        A place in a stream that was read whole means nothing in one rank's part of it, so it is read whole again.
        """
        if self.passes().layout.divided is not None and not resuming.is_by_library(state_dict):
            self._lay_out_again(by_library=False)
        return self._passes

    def _lay_out_again(self, *, by_library: bool) -> None:
        epoch, options = self._passes.next.epoch, self.options
        self._passes = Passes(self.source, options.spec(), options.seed, by_library=by_library)
        self._passes.next = PassPosition(epoch)
        for name, value in self.settings.items():
            setattr(self._passes.layout.loader, name, value)

    def advance(self) -> Any:
        self.running = self.running or self.passes().run()
        return next(self.running)


def share_state(share: object) -> ShareState:
    return objects.namespace(share)["_torchferry"]  # type: ignore[no-any-return]


class Share(AlreadySharded):
    """Mixed into the loader's class. Attributes and methods are those of the private copy, apart from the ones here."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("set_epoch", "state_dict", "load_state_dict", "__reduce_ex__", "__iter__", "__len__", "__next__"):
            return object.__getattribute__(self, name)
        # The loader's own method would return a copy that is not split.
        if name in ("__copy__", "__deepcopy__"):
            raise AttributeError(name)
        passes = share_state(self).passes()
        loader = passes.layout.loader
        if name == "sampler":
            return _handle(passes, getattr(loader, name, None))
        value = getattr(loader, name)
        if name == "batch_sampler" and value is not None:
            return _handle(passes, value)
        if type(value) is types.MethodType and value.__self__ is loader:
            if name == "__getitems__" and not passes.layout.loaders:  # a DataLoader would read the whole through it
                raise AttributeError(name)
            if is_table(loader) and not name.startswith("_"):
                return functools.partial(_refuse_on_table, name)
            # The method is bound to the share. Otherwise one that loops over `self` would yield all ranks' batches.
            return types.MethodType(value.__func__, self)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(share_state(self).passes().layout.loader, name, value)
        if name not in dataloader.PASS_STATE:
            share_state(self).settings[name] = value

    def __iter__(self) -> Iterator[Any]:
        return share_state(self).passes().run()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`. Later passes count on from there."""
        share_state(self).passes().set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Returns the place after the last batch that was yielded."""
        return resuming.save(share_state(self).passes())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved place."""
        resuming.load(share_state(self).passes_for(state_dict), state_dict)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = share_state(self)
        passes, source = state.passes(), state.source
        if isinstance(source, data.DataLoader):  # persistent workers cannot be pickled
            used = dataloader.PASS_STATE.keys() & objects.namespace(source).keys()
            source = objects.duplicate(source, **{name: dataloader.PASS_STATE[name] for name in used})
        progress = passes.spec, passes.order.chosen, passes.next, passes.past()
        # The source goes in the arguments, since the class of the share depends on it.
        return _remake, (source, state.options, state.settings, progress)


class ShareOf(Share, Generic[Batch], _AnyLoader):  # type: ignore[misc]
    """What a type checker takes the result of `shard` for."""

    def __iter__(self) -> Iterator[Batch]:
        return super().__iter__()


def _handle(passes: Passes, sampler: Any) -> Any:
    """Returns what `share.sampler` and `share.batch_sampler` give in place of a sampler of the private copy.

    Scripts for DDP call `loader.sampler.set_epoch(epoch)`. The real sampler may lack that method, and the share, not
    the sampler, keeps the epoch. So they get a stand-in that passes the epoch to the share and all else to the sampler.
    """
    if not isinstance(sampler, ShardedBatchSampler):
        return _SamplerHandle(passes, sampler)
    # A stream is split after its batches are loaded, so its sampler yields the whole loader's indices.
    cls = _SamplerHandle if passes.layout.split is Split.STREAM else _IndexHandle
    return cls(passes, sampler.source)


class _SamplerHandle:
    """Stands in for a sampler of the private copy. It has that sampler's class, and the share's `set_epoch`."""

    _passes: Passes
    _sampler: Any

    def __init__(self, passes: Passes, sampler: Any) -> None:
        vars(self).update(_passes=passes, _sampler=sampler)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _SamplerHandle if self._sampler is None else type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_epoch(operator.index(epoch))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._sampler, name)
        return _handle(self._passes, value) if name == "sampler" else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._sampler, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return self._sampler is not None


class _IndexHandle(_SamplerHandle, AlreadySharded):
    """Stands in for the sampler that feeds the loader. It yields this rank's indices, so a loader on it is split."""

    def __iter__(self) -> Iterator[Any]:
        yield from self._passes.run(indices_only=True)

    def __len__(self) -> int:
        return len(self._passes.layout.samplers[0]) - (len(self._passes.layout) - self._passes.length())


def _item(share: Any, key: Any) -> Any:
    """Indexes this rank's items. Otherwise a DataLoader over the share would give every rank the same first items."""
    layout = share_state(share).passes().layout
    if layout.loaders or layout.split is Split.ALREADY or layout.spec.world_size == 1:
        return layout.loader[key]  # what a wrapper holds is split already
    try:
        step = range(len(share))[operator.index(key)]
    except TypeError:
        raise TypeError(
            f"A share of a {layout.name} takes whole numbers as indices, not {key!r}. Select before calling shard()."
        ) from None
    if (
        layout.spec.uneven is None
        and step == layout.padded_step()
        and _context.has_group()
        and not any(wrapper_modes())
    ):
        warn(
            f"This index of the share repeats a row of the {layout.name}. To evaluate, pass uneven='exact' to shard()."
        )
    return layout.loader[next(layout.spec.positions(len(layout.loader), step))]


def _refuse_on_table(method: str, /, *args: object, **kwargs: object) -> None:
    raise TypeError(f"On a share, {method}() would work on the rows of all ranks. Call it before shard().")


@objects.cached_by_class
def _share_class(cls: type, inherit: bool) -> type:
    body: dict[str, Any] = {"__module__": __name__, "__doc__": cls.__doc__}
    if hasattr(cls, "__len__"):
        body["__len__"] = lambda share: share_state(share).passes().length()
    # A share of a list holds its own batches, so that `append` does not reach the caller's list.
    if inherit and issubclass(cls, (list, tuple)):
        body |= {"__getattribute__": object.__getattribute__, "__setattr__": object.__setattr__, "__len__": cls.__len__}
    elif hasattr(cls, "__getitem__") and hasattr(cls, "__len__"):
        body["__getitem__"] = _item
    if hasattr(cls, "__next__"):
        body["__next__"] = lambda share: share_state(share).advance()
    return types.new_class(cls.__name__, (Share, cls) if inherit else (Share,), exec_body=lambda ns: ns.update(body))


def _make(loader: Any, options: _ShardOptions) -> Any:
    state = ShareState(loader, options)
    cls: type = type(loader)
    # A list's methods read its storage directly, so the share must really hold this rank's batches.
    if is_list(loader):
        batches = list(state.passes().layout.listed())
        if options.uneven is None and not (torch.is_grad_enabled() and any(wrapper_modes())):
            batches = batches[: state.passes().layout.padded_step()]
        share = objects.holding(loader, batches, _share_class(cls, True))
    else:
        # A generator's class cannot be derived from. `isinstance` holds all the same, through `__class__`.
        share = object.__new__(_share_class(cls, False))
        with contextlib.suppress(TypeError):
            share = object.__new__(_share_class(cls, True))
        if hasattr(cls, "__getitem__") and not state.passes().layout.loaders:
            _context.process.state(gathering.PassHistory).has_indexed_share = True
    objects.namespace(share)["_torchferry"] = state
    return share


def _remake(source: Any, options: _ShardOptions, settings: dict[str, Any], progress: tuple[Any, ...]) -> Any:
    spec, seed, position, history = progress
    share = _make(source, options)
    for name, value in settings.items():
        setattr(share, name, value)
    passes = share_state(share).passes()
    passes.next = PassPosition(position.epoch)
    if passes.spec.world_size == spec.world_size:
        passes.order.chosen = seed
        passes.go_to(position, history)
    elif position.steps:
        raise ValueError(
            f"This share was set to resume at world size {spec.world_size}, and the world size is now "
            f"{passes.spec.world_size}. Call load_state_dict() in the ranks."
        )
    return share
