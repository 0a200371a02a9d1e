"""Gives each rank its share of a loader: in Lightning's way where that is right, and otherwise through `shard`.

Lightning calls a loader's constructor again with a `DistributedSampler`. For a plain loader that is kept, so that
training gives the same results as under its DDP. But it loses custom samplers and unrecorded arguments, does not split
streams, and repeats items in evaluation. Those loaders go through `shard`.
"""

import contextlib
import functools
import itertools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal
from unittest import mock

from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry import _context
from torchferry._compat import lightning
from torchferry._data import contents, is_share, shard, streams, to_device
from torchferry._data.layout import length
from torchferry._data.loader_copy import LoaderCopy
from torchferry._data.share import is_one_run, is_padding, share_state
from torchferry._devices.accelerator import takes_async_copies
from torchferry._launch.integrations import warn_caller
from torchferry._sending import collectives
from torchferry._util import objects
from torchferry._util.user_warnings import warn
from torchferry.lightning import _collecting, _loader_rebuild, _metrics, _outputs
from torchferry.lightning._loader_rebuild import is_split
from torchferry.lightning._predictions import Predictions


def split(loader: Any, rebuild: Callable[[bool], Any], *, like_spawn: bool, whole_batches: bool = False) -> Any:
    """Returns this rank's part of a loader, with as many steps as the other ranks have.

    `rebuild(shuffle)` is Lightning's way, which deals out single items. With `like_spawn`, whatever works under
    `ddp_spawn` keeps its results. `whole_batches` rules Lightning's way out.
    """
    is_alone = _context.current().world_size == 1
    is_stream = not (is_alone or like_spawn or is_share(loader) or _has_indices(loader))
    # A stream that says it is split gets a share too, which keeps the ranks in step and notices a false claim. But not
    # if the stream has a `state_dict`, which the share's own would hide.
    if is_stream and (not hasattr(loader, "state_dict") if is_split(loader) else is_same_in_all_ranks(loader)):
        return _share_of(loader, "pad")
    if is_split(loader) or (is_alone and not like_spawn):  # in a lone rank, a new sampler would only change the order
        return loader
    if not _has_indices(loader):
        if not is_alone:
            why = "which ddp_spawn does not split" if like_spawn else "and begins differently in each rank"
            warn(
                f"This {type(loader).__name__} is a stream, {why}. If it splits itself by rank, say so with "
                "`splits_by_rank = True` on the loader or its dataset. If not, pass torchferry.shard(loader)."
            )
        return loader
    rebuilt = None if whole_batches else _loader_rebuild.rebuilt(loader, rebuild, like_spawn=like_spawn)
    return _share_of(loader, "pad") if rebuilt is None else rebuilt


def move_batch(batch: Any, device: Any) -> Any:
    """Takes the place of Lightning's `move_data_to_device`, which does not look inside most objects."""
    return to_device(batch, device, non_blocking=takes_async_copies(device))


def is_same_in_all_ranks(stream: Any) -> bool:
    """Whether a stream begins with the same batch in every rank. It is a collective.

    A stream that was written for Lightning's DDP looks at its rank, and must not be split a second time. Only the first
    batch can be compared, since a stream may have no end.
    """
    if streams.is_for_one_device(stream):
        return True
    if isinstance(stream, Iterator) or LoaderCopy(stream).iterators:
        raise ValueError(
            f"This {type(stream).__name__} can be read only once, so torchferry cannot see whether it splits itself "
            "by rank. If it does not, pass torchferry.shard(loader). If it does, set `splits_by_rank = True` on it."
        )
    with contextlib.closing(iter(shard(stream, rank=0, world_size=1, seed=0))) as batches:  # type: ignore[type-var]
        own = contents.digest(list(itertools.islice(batches, 1)))
    return len(set(map(bytes, collectives.all_gather_bytes(str(own).encode())))) == 1


def _warn_of_repeats(loader: Any) -> None:
    sampler = _loader_rebuild.sampler_of(loader) if isinstance(loader, data.DataLoader) else None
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
    """Returns a share's class without `state_dict`. A checkpoint with its place could not resume on other devices."""
    body = {"__module__": cls.__module__, "state_dict": None, "load_state_dict": None}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(body))


class TrainerLoaders:
    """Splits the loaders of one call of a Trainer, and merges what the ranks compute from them.

    It intercepts the Trainer's loops, since the strategy's own hook comes after Lightning has rebuilt a loader.
    """

    def __init__(self, package: lightning.Package, trainer: Any, metrics: Callable[[], dict[str, Any]]) -> None:
        self._package, self._trainer, self._metrics = package, trainer, metrics
        self._outputs = _outputs.StepOutputs(trainer)
        self._collected = _collecting.Collected(trainer, metrics)
        self._originals: Any = WeakIdKeyDictionary()
        self.predictions = Predictions(trainer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as undo:
            undo.callback(self._collected.end_hooks)
            mover = lightning.moving_module(self._package)
            undo.enter_context(mock.patch.object(mover, "move_data_to_device", move_batch))
            intercept = functools.partial(lightning.intercept, undo, trainer)
            intercept(prepare_loader=self._prepare)
            if trainer.state.fn == "predict":
                flag = "allow_zero_length_dataloader_with_multiple_devices"  # an exact split may leave a rank no batch
                undo.enter_context(mock.patch.object(trainer.lightning_module, flag, True))
                intercept(predict_batch=self._predict, batch_indices=self.predictions.indices)
                intercept(end_predicting=self._end_predicting, predict_all=self._predict_all)
            else:
                intercept(train_batch=functools.partial(self._collected.step, "train"), evaluate=self._evaluate)
                intercept(end_epoch=self._end_epoch, after_epoch_hooks=self._after_epoch_hooks)
            yield

    def _prepare(self, stock: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any) -> Any:
        may_split, like_spawn = lightning.may_split_loaders(self._trainer), self._trainer.strategy.replaces_ddp_spawn

        def rebuild(own: bool) -> Any:
            return stock(dataloader, shuffle if like_spawn else own, mode)

        prepared, stage = dataloader, mode.value if mode in ("train", "predict") else "evaluate"
        if mode == "predict":
            prepared = self._prepare_to_predict(dataloader, may_split)
        elif mode != "train" and is_share(dataloader) and share_state(dataloader).options.uneven is None:
            prepared = shard(dataloader, uneven="pad")  # a step may log with a collective
        elif may_split:
            whole_batches = mode != "train" and not like_spawn and self._is_miscounted_by_items(dataloader)
            prepared = split(dataloader, rebuild, like_spawn=like_spawn, whole_batches=whole_batches)
        if mode not in ("train", "predict") and not like_spawn:
            _warn_of_repeats(prepared)
        if prepared is not dataloader:
            self._originals[prepared] = dataloader
        elif not is_split(dataloader):
            self._collected.unsplit.add(stage)
        if is_one_run(prepared):
            self._collected.by_rank.add(stage)
        return prepared

    def _is_miscounted_by_items(self, loader: Any) -> bool:
        """Whether to evaluate by whole batches.

        Lightning's sampler repeats items, and `drop_last` would drop others.
        """
        # Code that joins the ranks' tensors itself counts on the equal shapes that only the sampler gives.
        return isinstance(loader, data.DataLoader) and (
            loader.drop_last or not _outputs.calls_collectives(self._trainer)
        )

    def _prepare_to_predict(self, loader: Any, may_split: bool) -> Any:
        """Splits by whole batches. Lightning deals out single items, whose predictions cannot be put back in order."""
        if is_share(loader):
            return self.predictions.track(shard(loader, uneven="exact"))
        batches = loader.batch_sampler if isinstance(loader, data.DataLoader) else None
        if getattr(batches, "drop_last", False) is True:  # Lightning predicts for every item, whatever this says
            batches = objects.duplicate(batches, drop_last=False)
            loader = objects.duplicate(loader, batch_sampler=batches, drop_last=False)
        is_stream_for_one = self._trainer.strategy.merges_ranks and streams.is_for_one_device(loader)
        if may_split and not is_split(loader) and (_has_indices(loader) or is_stream_for_one):
            return self.predictions.track(_share_of(loader, "exact"))
        return lightning.recording_indices(self._package, loader) if hasattr(batches, "__dict__") else loader

    def _evaluate(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs an evaluation step. A batch of padding runs too, for the collectives in it, but is then taken back."""
        if not self._is_padding():
            return self._collected.step("evaluate", step, *args, **kwargs)
        with _metrics.uncounted(self._trainer, self._metrics().values()), self._collected.uncounted():
            return step(*args, **kwargs)

    def _is_padding(self) -> bool:
        loader, steps = lightning.evaluation_position(self._package, self._trainer)
        if not is_share(loader):
            return False
        # A step that takes `dataloader_iter` has yet to fetch its batch.
        return is_padding(loader, steps - 1) or steps - 1 == share_state(loader).passes().layout.padded_step()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        # Once the ranks may be reading the same items, a sum over them would count those twice.
        _metrics.merge_logged(self._trainer, sums=not self._collected.unsplit)
        if _metrics.can_merge(self._trainer):
            self._collected.merge("train" if self._trainer.training else "evaluate")
        stock()
        self._outputs.note(self._collected.merged)

    def _after_epoch_hooks(self, stock: Callable[[], None]) -> None:
        self._outputs.check(stock)
        self._collected.end_hooks()

    def _predict(self, step: Callable[..., Any], /, *args: Any) -> Any:
        self.predictions.note_input(*args)
        return self._collected.step("predict", step, *args)

    def _end_predicting(self, stock: Callable[[], Any]) -> Any:
        self._collected.merge("predict")
        with self.predictions.of_all_ranks() if self._collected.has_writer_for_all() else contextlib.nullcontext():
            return stock()

    def _predict_all(self, stock: Callable[[], Any]) -> Any:
        """Joins the final collectives in a rank that had no batch.

        It skips the loop, and the others would wait for it.
        """
        predictions = stock()
        if self._trainer.predict_loop.skip:
            self._end_predicting(lambda: None)
        return predictions

    def put_back(self) -> None:
        """Puts the original loaders back in rank 0 after the call, or the caller would get rank 0's shares."""
        originals = {id(prepared): original for prepared, original in self._originals.items()}
        lightning.exchange_loaders(self._trainer, lambda loader: originals.get(id(loader), loader))
