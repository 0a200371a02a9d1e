"""Gives each rank its share of a loader: in Lightning's way where that is right, and otherwise through `shard`."""

import contextlib
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry import _context
from torchferry._compat import lightning
from torchferry._data import is_share, shard
from torchferry._data.layout import length
from torchferry._data.loader_copy import LoaderCopy
from torchferry._launch.integrations import warn_caller
from torchferry._util import objects
from torchferry._util.user_warnings import warn
from torchferry.lightning import _metrics, _outputs, _rebuilding
from torchferry.lightning._predictions import Predictions
from torchferry.lightning._rebuilding import is_split


def split(loader: Any, rebuild: Callable[[bool], Any], *, like_spawn: bool, whole_batches: bool = False) -> Any:
    """This rank's share, with equal steps. `rebuild(shuffle)` is Lightning's way, which deals out single items."""
    is_alone = _context.current().world_size == 1
    if is_split(loader) or (is_alone and not like_spawn):  # in a lone rank, a new sampler would only change the order
        return loader
    if not _has_indices(loader):
        if not is_alone:
            warn(
                f"This {type(loader).__name__} is a stream, which Lightning does not split: unless it looks at its "
                "rank, every rank reads all of it. Pass torchferry.shard(loader) to give each rank every Nth batch. "
                "If it does split itself, say so with `splits_by_rank = True` on the loader or its dataset."
            )
        return loader
    if isinstance(loader, data.DataLoader) and not whole_batches:
        with contextlib.suppress(Exception), _rebuilding.records_kept(loader):  # its constructor may raise anything
            if _rebuilding.can_be_rebuilt(loader, like_spawn=like_spawn):
                rebuilt = rebuild(_rebuilding.shuffles(loader))
                if _rebuilding.is_faithful(rebuilt, loader):
                    return rebuilt
    return _share_of(loader, "pad")


def _warn_of_repeats(loader: Any) -> None:
    sampler = _rebuilding.sampler_of(loader) if isinstance(loader, data.DataLoader) else None
    if isinstance(sampler, data.DistributedSampler) and _context.current().rank == 0:
        size: Any = length(sampler.dataset)
        if (repeats := sampler.total_size - size) > 0:
            warn_caller(
                f"A DistributedSampler repeats {repeats} of these {size} items to give the ranks equal shares, and "
                "the metrics count those twice. torchferry avoids that for a loader without such a sampler, unless "
                "the model or a callback calls all_gather or all_reduce. Use torchmetrics in place of those calls."
            )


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


@objects.cached_by_class
def _stateless(cls: Any) -> type:
    """Lightning would put a share's place in checkpoints, which then could not be resumed on other devices."""
    body = {"__module__": cls.__module__, "state_dict": None, "load_state_dict": None}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(body))


class TrainerLoaders:
    """The loaders of one call of a Trainer. The strategy's own hook comes too late, after Lightning's rebuilding."""

    def __init__(self, package: lightning.Package, trainer: Any, metrics: Callable[[], dict[str, Any]]) -> None:
        self._package, self._trainer, self._metrics = package, trainer, metrics
        self._outputs = _outputs.StepOutputs(trainer)
        self._originals: Any = WeakIdKeyDictionary()
        #: False once the ranks may be reading the same items, which a sum over the ranks would count twice.
        self._all_are_split = True
        self.predictions = Predictions(trainer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, predictions = self._trainer, self.predictions
        with contextlib.ExitStack() as undo:
            lightning.intercept(undo, trainer, prepare_loader=self._prepare)
            if trainer.state.fn == "predict":
                lightning.intercept(undo, trainer, predict=predictions.step, batch_indices=predictions.indices)
                flag = "allow_zero_length_dataloader_with_multiple_devices"  # an exact split may leave a rank no batch
                lightning.replace(undo, trainer.lightning_module, flag, True)
            else:
                lightning.intercept(undo, trainer, evaluate=self._evaluate, end_epoch=self._end_epoch)
                lightning.intercept(undo, trainer, after_epoch_hooks=self._outputs.check)
            yield

    def _prepare(self, stock: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any) -> Any:
        may_split, like_spawn = lightning.may_split_loaders(self._trainer), self._trainer.strategy.replaces_ddp_spawn

        def rebuild(own: bool) -> Any:
            return stock(dataloader, shuffle if like_spawn else own, mode)

        prepared = dataloader
        if mode == "predict":
            prepared = self._prepare_to_predict(dataloader, may_split)
        elif may_split:
            whole_batches = mode != "train" and not like_spawn and self._is_miscounted_by_items(dataloader)
            prepared = split(dataloader, rebuild, like_spawn=like_spawn, whole_batches=whole_batches)
        if mode not in ("train", "predict") and not like_spawn:
            _warn_of_repeats(prepared)
        if prepared is not dataloader:
            self._originals[prepared] = dataloader
        elif not is_split(dataloader):
            self._all_are_split = False
        return prepared

    def _is_miscounted_by_items(self, loader: Any) -> bool:
        """Lightning's sampler repeats items to give the ranks equal numbers, and each drops a last batch of its own."""
        if not isinstance(loader, data.DataLoader):
            return False
        is_uneven = (length(loader.dataset) or 0) % _context.current().world_size
        # Code that joins the ranks' tensors itself counts on the equal shapes that only the sampler gives.
        return loader.drop_last or bool(is_uneven and not _outputs.calls_collectives(self._trainer))

    def _prepare_to_predict(self, loader: Any, may_split: bool) -> Any:
        """Lightning deals out single items, and what is predicted for a batch of those cannot be put back in order."""
        if is_share(loader):
            return self.predictions.track(shard(loader, uneven="exact"))
        batches = loader.batch_sampler if isinstance(loader, data.DataLoader) else None
        if getattr(batches, "drop_last", False) is True:  # Lightning predicts for every item, whatever this says
            batches = objects.duplicate(batches, drop_last=False)
            loader = objects.duplicate(loader, batch_sampler=batches, drop_last=False)
        if may_split and _has_indices(loader) and not is_split(loader):
            return self.predictions.track(_share_of(loader, "exact"))
        return lightning.recording_indices(self._package, loader) if hasattr(batches, "__dict__") else loader

    def _evaluate(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A share is padded with whole batches, so that every rank makes the same collective calls."""
        if not self._is_padding():
            return step(*args, **kwargs)
        with _metrics.uncounted(self._trainer, self._metrics().values()):
            return step(*args, **kwargs)

    def _is_padding(self) -> bool:
        loader, steps = lightning.evaluation_position(self._package, self._trainer)
        if not is_share(loader) or loader not in self._originals:
            return False
        info, whole, own = _context.current(), length(self._originals[loader]), length(loader)
        if whole is None or own != -(-whole // info.world_size):  # it was split already
            return False
        return bool(steps <= own and (steps - 1) * info.world_size + info.rank >= whole)

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        _metrics.merge_logged(self._trainer, sums=self._all_are_split)
        stock()
        self._outputs.note()

    def put_back(self) -> None:
        """In rank 0, after the call: the caller is to have its own loaders, not this rank's shares of them."""
        originals = {id(prepared): original for prepared, original in self._originals.items()}
        lightning.exchange_loaders(self._trainer, lambda loader: originals.get(id(loader), loader))
