"""Gives each rank its share of a loader: in Lightning's way where that is right, and otherwise through `shard`."""

from __future__ import annotations

import contextlib
import functools
import os
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry import _context
from torchferry._data import is_share, shard
from torchferry._data.layout import length
from torchferry._data.loader_copy import LoaderCopy
from torchferry._pickling.pack_context import identity
from torchferry._util import objects
from torchferry.lightning import _logged, _metrics, _rebuilding
from torchferry.lightning._caching import per_class
from torchferry.lightning._packages import Package
from torchferry.lightning._predictions import Predictions, says_it_splits


def split(loader: Any, rebuild: Callable[[bool], Any], *, as_stock: bool, evaluating: bool = False) -> Any:
    """This rank's share, with equal steps. `rebuild(shuffle)` is Lightning's way."""
    if is_share(loader) or says_it_splits(loader):
        return loader
    if _context.current().world_size == 1 and not as_stock:  # a new sampler would only change the order
        return loader
    if not _has_indices(loader):
        if _context.current().world_size > 1:
            warnings.warn(
                f"This {type(loader).__name__} is a stream, which Lightning does not split: unless it looks at its "
                "rank, every rank reads all of it. Pass torchferry.shard(loader) to give each rank every Nth batch. "
                "If it does split itself, say so with `splits_by_rank = True` on the loader or its dataset.",
                stacklevel=2,
            )
        return loader
    # With Lightning's sampler each rank drops a last batch of its own, so items that one device evaluates go unseen.
    if isinstance(loader, data.DataLoader) and (as_stock or not (evaluating and loader.drop_last)):
        with contextlib.suppress(Exception), _rebuilding.records_kept(loader):  # its constructor may raise anything
            if _rebuilding.can_be_rebuilt(loader, as_stock=as_stock):
                rebuilt = rebuild(_rebuilding.shuffles(loader))
                if _rebuilding.is_faithful(rebuilt, loader):
                    return rebuilt
    return _share_of(loader, "pad")


def _has_indices(loader: Any) -> bool:
    """Whether it is a DataLoader over an indexed dataset, or is built on such."""
    members = [loader] if isinstance(loader, data.DataLoader) else LoaderCopy(loader).members().values()
    inner = [member for member in members if isinstance(member, data.DataLoader)]
    return bool(inner) and not any(isinstance(each.dataset, data.IterableDataset) for each in inner)


def _share_of(loader: Any, uneven: Literal["pad", "exact"]) -> Any:
    seed = os.environ.get("PL_GLOBAL_SEED")
    share = shard(loader, seed=None if seed is None else int(seed), uneven=uneven)
    if share is not loader and not hasattr(loader, "state_dict"):
        object.__setattr__(share, "__class__", _stateless(type(share)))
    return share


@per_class
def _stateless(cls: type) -> type:
    """Lightning would put a share's place in checkpoints, which then could not be resumed on other devices."""
    body = {"__module__": cls.__module__, "state_dict": None, "load_state_dict": None}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(body))


def _with_last_batch(loader: Any) -> Any:
    """Lightning predicts for every item, whatever `drop_last` says."""
    batches = getattr(loader, "batch_sampler", None)
    if not isinstance(loader, data.DataLoader) or getattr(batches, "drop_last", False) is not True:
        return loader
    return objects.duplicate(loader, batch_sampler=objects.duplicate(batches, drop_last=False), drop_last=False)


def loops_of(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    return [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


class TrainerLoaders:
    """The loaders of one call of a Trainer. The strategy's own hook comes too late, after Lightning's rebuilding."""

    def __init__(self, package: Package, trainer: Any) -> None:
        self._package, self._trainer = package, trainer
        self._originals: Any = WeakIdKeyDictionary()
        self._stack = contextlib.ExitStack()
        #: False once the ranks may be reading the same items, which a sum over the ranks would count twice.
        self._all_are_split = True
        self.predictions = Predictions(trainer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with self._stack:
            self._replace(trainer._data_connector, "_prepare_dataloader", self._prepare)
            if trainer.state.fn == "predict":
                self._replace(trainer.predict_loop, "_get_batch_indices", self.predictions.indices)
                self._replace(trainer.strategy, "predict_step", self.predictions.noting(trainer.strategy.predict_step))
                # An exact split may leave a rank with no batch.
                self._replace(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
            else:
                name = "test_step" if trainer.state.fn == "test" else "validation_step"
                self._replace(
                    trainer.strategy, name, functools.partial(self._evaluate, getattr(trainer.strategy, name))
                )
                connector = trainer._logger_connector
                self._replace(
                    connector, "epoch_end_reached", functools.partial(self._end_epoch, connector.epoch_end_reached)
                )
            yield

    def _replace(self, owner: object, name: str, value: object) -> None:
        values = vars(owner)
        if name in values:
            self._stack.callback(values.__setitem__, name, values[name])
        else:
            self._stack.callback(values.pop, name)
        values[name] = value

    def _prepare(self, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        trainer = self._trainer
        stock = functools.partial(
            type(trainer._data_connector)._prepare_dataloader, trainer._data_connector, dataloader
        )
        may_split, as_stock = trainer._accelerator_connector.use_distributed_sampler, trainer.strategy._stands_in
        if mode == "predict":
            prepared = self._prepare_to_predict(dataloader, may_split)
        elif may_split:
            prepared = split(
                dataloader,
                lambda own: stock(shuffle if as_stock else own, mode),
                as_stock=as_stock,
                evaluating=mode != "train",
            )
        else:
            prepared = dataloader
        if prepared is not dataloader:
            self._originals[prepared] = dataloader
        elif not (is_share(dataloader) or says_it_splits(dataloader)):
            self._all_are_split = False
        return prepared

    def _prepare_to_predict(self, loader: Any, may_split: bool) -> Any:
        """Lightning deals out single items, and what is predicted for a batch of those cannot be put back in order."""
        if is_share(loader):
            return self.predictions.track(shard(loader, uneven="exact"))
        loader = _with_last_batch(loader)
        if may_split and _has_indices(loader) and not says_it_splits(loader):
            return self.predictions.track(_share_of(loader, "exact"))
        return self.predictions.unsplit(loader, self._package)

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A share is padded with whole batches, so that every rank makes the same collective calls."""
        trainer = self._trainer
        loop = trainer._evaluation_loop
        # A step that takes `dataloader_iter` has yet to fetch its batch.
        ahead = isinstance(loop._data_fetcher, self._package["loops.fetchers:_DataLoaderIterDataFetcher"])
        is_padding = self._is_padding(loop._combined_loader, ahead)
        with _metrics.uncounted(trainer) if is_padding else contextlib.nullcontext():
            return step(*args, **kwargs)

    def _end_epoch(self, reached: Callable[[], None]) -> None:
        _logged.weigh_exactly(self._trainer)
        if _logged.can_be_merged(self._trainer):
            _logged.merge(self._trainer, sums=self._all_are_split)
        reached()

    def _is_padding(self, combined: Any, ahead: bool) -> bool:
        if combined._mode != "sequential" or combined._iterator._iterator_idx >= len(combined.flattened):
            return False
        loader, steps = combined.flattened[combined._iterator._iterator_idx], combined._iterator._idx + ahead
        if not is_share(loader) or loader not in self._originals:
            return False
        place, whole, own = _context.current(), length(self._originals[loader]), length(loader)
        if whole is None or own != -(-whole // place.world_size):  # it was split already
            return False
        return bool(steps <= own and (steps - 1) * place.world_size + place.rank >= whole)

    def put_back(self) -> None:
        """In rank 0, after the call: the caller is to have its own loaders, not this rank's shares of them."""
        for loop in loops_of(self._trainer):
            if (combined := loop._combined_loader) is None:
                continue
            states = combined._state_dicts() if loop is self._trainer.fit_loop else []
            combined.reset()
            combined.flattened = [
                self._originals.get(each, each) if is_share(each) or isinstance(each, data.DataLoader) else each
                for each in combined.flattened
            ]
            source = loop._data_source
            if combined is source.instance:  # the user's own, which the next call will use again
                combined = loop._combined_loader = objects.duplicate(combined)
            # Data that only a hook's loader holds would have to cross just for this.
            if source.is_module() and not all(_is_held_by(source.instance, each) for each in combined.flattened):
                combined.flattened = [None] * len(combined.flattened)
            if states:
                combined._state_dicts = functools.partial(identity, states)  # for `save_checkpoint`


def _is_held_by(owner: object, loader: object) -> bool:
    dataset = getattr(loader, "dataset", loader)
    return any(value is loader or value is dataset for value in vars(owner).values())
