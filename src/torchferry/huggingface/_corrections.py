"""Where transformers itself gives another result on N ranks than on one. In a lone process these change nothing."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import BatchSampler, SequentialSampler

from torchferry._compat import transformers
from torchferry._launch.integrations import warn_caller
from torchferry._util import objects
from torchferry._util.intercepting import intercept
from torchferry.huggingface._arguments import changed_fields

_COUNT = "num_items_in_batch"


def keep_order(trainer: Any) -> None:
    """Pins the seed of the data's order. It would otherwise follow torch's seed, which a launch draws anew."""
    if trainer.accelerator.dataloader_config.data_seed is None:
        trainer.accelerator.dataloader_config.data_seed = trainer.args.seed


def correct(trainer: Any) -> None:
    wrappers = {"compute_loss": _first_loss, "evaluation_loop": _evaluation_loop}
    for name, wrapper in wrappers.items():
        if getattr(own := vars(trainer).get(name), "func", None) is not wrapper:
            setattr(trainer, name, functools.partial(wrapper, trainer, own))


def _first_loss(trainer: Any, own: object, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps a `Trainer` from multiplying the loss of T5, and of models like it, by the number of ranks.

    A trainer hands each model whose `forward` takes `**kwargs` the number of labels in all ranks. It expects the loss
    to be divided by that, and multiplies it by the number of ranks to undo DDP's mean. Some models ignore the number
    and return a plain mean. Nothing declares which do, so the first loss is watched.
    """
    compute_loss = own if callable(own) else functools.partial(type(trainer).compute_loss, trainer)
    if trainer.args.world_size == 1 or not trainer.args.average_tokens_across_devices:
        return compute_loss(*args, **kwargs)
    if getattr(vars(trainer).get("compute_loss"), "func", None) is _first_loss:
        del trainer.compute_loss
        vars(trainer).update({"compute_loss": own} if own else {})
    uses: list[object] = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            uses.append(func)
            plain: Any = torch.Tensor
            return plain.__torch_function__(func, (), args, kwargs)  # so the result is a plain tensor

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(model: object, args: Any, inputs: dict[str, Any]) -> Any:
        count = inputs.get(_COUNT)
        return (args, inputs | {_COUNT: count.as_subclass(Watched)}) if torch.is_tensor(count) else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(model: object, args: Any, inputs: dict[str, Any], output: object) -> None:
        # Without labels the model computes no loss, and whoever does may well use the number.
        if type(inputs.get(_COUNT)) is Watched and "labels" in inputs and not uses:
            # The trainer reads this setting after the forward pass, so it applies to this very loss.
            trainer.args.average_tokens_across_devices = False

    with (
        trainer.model.register_forward_pre_hook(before, with_kwargs=True),
        trainer.model.register_forward_hook(after, with_kwargs=True),
    ):
        return compute_loss(*args, **kwargs)


def _evaluation_loop(trainer: Any, own: object, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps the examples that were repeated to give all ranks a last batch out of the metrics and the loss."""
    loop = own if callable(own) else functools.partial(type(trainer).evaluation_loop, trainer)
    if trainer.args.world_size == 1:
        return loop(*args, **kwargs)
    # A `Seq2SeqTrainer` has just switched to a plain `gather`, in case there are several outputs for each example.
    is_seq2seq = any(cls.__module__ == "transformers.trainer_seq2seq" for cls in type(trainer).__mro__)
    is_plain = is_seq2seq and trainer.gather_function == trainer.accelerator.gather
    if is_plain and transformers.outputs_per_example(trainer) == 1:
        trainer.gather_function = trainer.accelerator.gather_for_metrics
    with contextlib.ExitStack() as undo:
        # One device divides each batch's loss by that batch's own number of labels.
        undo.enter_context(mock.patch.object(trainer.args, "average_tokens_across_devices", False))
        if _has_short_batch(loader := args[0] if args else kwargs["dataloader"]):
            intercept(trainer, "prediction_step", functools.partial(_predict, trainer, loader), undo)
        return loop(*args, **kwargs)


def is_stock(trainer: Any, *methods: str) -> bool:
    """Whether the trainer's class has transformers' own version of each of these methods."""
    return all(objects.package_of(getattr(type(trainer), name)) == "transformers" for name in methods)


def _has_short_batch(loader: Any) -> bool:
    """Whether one device's last batch is short, and accelerate fills it up with other examples."""
    shard: Any = getattr(loader, "batch_sampler", None)
    is_filled_up = getattr(shard, "even_batches", False) and not shard.split_batches and not shard.drop_last
    return bool(is_filled_up and shard.batch_size and len(loader.dataset) % shard.batch_size)


def _predict(trainer: Any, loader: Any, step: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the last step, computes the loss of the short batch again, without the examples that have filled it up.

    Every rank does so, since the model may run a collective that needs equal shapes. For the same reason, one rank
    cannot be given the short batch in place of the full one: trl's `DPOTrainer` gathers a value for each example.
    """
    loss, *outputs = step(model, *args, **kwargs)
    if loss is None or not loader.end_of_dataloader:
        return loss, *outputs
    count, size = len(loader.dataset), loader.batch_sampler.batch_size
    whole, rank = loader.batch_sampler.batch_sampler, trainer.args.process_index
    is_in_order = type(whole) is BatchSampler and type(whole.sampler) is SequentialSampler
    # A subclass may count what its steps see, as trl's trainers do, and so must not be shown a batch twice.
    if is_in_order and is_stock(trainer, "evaluation_loop", "prediction_step", "compute_loss"):
        batch = loader.collate_fn([loader.dataset[index] for index in range(count - count % size, count)])
        exact = step(model, batch, True, **kwargs)[0]
        loss = exact if count // size % trainer.args.world_size == rank else loss
    elif rank == 0:
        warn_caller(
            f"The evaluation loss of this {type(trainer).__name__} differs a little from one device's: it also counts "
            f"the repeated examples that fill up the last batch. Choose an evaluation batch size that divides {count}."
        )
    return loss, *outputs


def average_other_weights(trainer: Any, undo: contextlib.ExitStack) -> None:
    """Averages the gradients of the optimizer's weights outside `trainer.model`, such as a head in the loss.

    DDP averages only those of the model, so the others would drift apart.
    """
    others: dict[int, list[Any]] = {}

    def average(optimizer: Any, *_: object) -> None:
        if optimizer is not getattr(trainer.optimizer, "optimizer", trainer.optimizer):
            return
        if id(optimizer) not in others:
            averaged = set(map(id, trainer.model.parameters()))
            weights = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
            others[id(optimizer)] = [each for each in weights if id(each) not in averaged]
        for weight in others[id(optimizer)]:  # one that a rank has not used must not leave the others waiting
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad.div_(dist.get_world_size()))

    if trainer.args.world_size > 1 and trainer.accelerator.distributed_type.startswith("MULTI_"):
        undo.enter_context(register_optimizer_step_pre_hook(average))


def average_last_losses(trainer: Any, undo: contextlib.ExitStack) -> None:
    """Makes `train_loss` cover all ranks. A trainer averages the loss over them only when it logs."""

    def finish(usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = transformers.unlogged_loss(trainer)
        loss.copy_(trainer.accelerator.reduce(loss, "mean"))
        return usual(*args, **kwargs)

    intercept(trainer, transformers.END_OF_TRAINING, finish, undo)


def evaluate_all_rows(trainer: Any, undo: contextlib.ExitStack) -> None:
    """Keeps the last batch in evaluation. On several ranks sentence-transformers drops it, as only training needs."""

    def with_last_batch(get_loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(trainer.args, "dataloader_drop_last", False):
            return get_loader(*args, **kwargs)

    if "dataloader_drop_last" in changed_fields(trainer.args):
        intercept(trainer, "get_eval_dataloader", with_last_batch, undo)
        intercept(trainer, "get_test_dataloader", with_last_batch, undo)
