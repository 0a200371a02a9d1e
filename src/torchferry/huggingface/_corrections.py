"""Where transformers itself gives another result on N ranks than on one. In a lone process these change nothing."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

from torchferry._compat import transformers
from torchferry._util import objects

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
    import torch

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
        arguments = trainer.args
        undo.callback(setattr, arguments, "average_tokens_across_devices", arguments.average_tokens_across_devices)
        arguments.average_tokens_across_devices = False
        if _has_stock_steps(trainer) and _has_short_batch(loader := args[0] if args else kwargs["dataloader"]):
            undo.enter_context(_wrapped(trainer, "prediction_step", functools.partial(_predict, loader, arguments)))
        return loop(*args, **kwargs)


@contextlib.contextmanager
def _wrapped(trainer: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For the length of the block, a call of this method becomes `wrapper(method, *args, **kwargs)`."""
    own = vars(trainer).get(name)
    setattr(trainer, name, functools.partial(wrapper, getattr(trainer, name)))
    try:
        yield
    finally:
        delattr(trainer, name) if own is None else setattr(trainer, name, own)


def _has_stock_steps(trainer: Any) -> bool:
    """A subclass may count what its steps see, as trl's trainers do, and so must not be shown a batch twice."""
    methods = (getattr(type(trainer), name) for name in ("evaluation_loop", "prediction_step", "compute_loss"))
    return all(objects.package_of(each) == "transformers" for each in methods)


def _has_short_batch(loader: Any) -> bool:
    """Whether accelerate deals out the dataset's batches in order, and fills up the last one with other examples."""
    from torch.utils.data import BatchSampler, SequentialSampler

    shard: Any = getattr(loader, "batch_sampler", None)
    whole: Any = getattr(shard, "batch_sampler", None)
    if type(whole) is not BatchSampler or type(whole.sampler) is not SequentialSampler:
        return False
    is_filled_up = shard.even_batches and not shard.split_batches and not whole.drop_last
    return bool(is_filled_up and len(loader.dataset) % whole.batch_size)


def _predict(loader: Any, arguments: Any, step: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the last step, computes the loss of the short batch again, without the examples that have filled it up.

    Every rank does so, since the model may run a collective that needs equal shapes.
    """
    loss, *outputs = step(model, *args, **kwargs)
    if loss is not None and loader.end_of_dataloader:
        count, size = len(loader.dataset), loader.batch_sampler.batch_size
        batch = loader.collate_fn([loader.dataset[index] for index in range(count - count % size, count)])
        exact = step(model, batch, True, **kwargs)[0]
        loss = exact if count // size % arguments.world_size == arguments.process_index else loss
    return loss, *outputs


@contextlib.contextmanager
def averaging_other_weights(trainer: Any) -> Iterator[None]:
    """Averages the gradients of the optimizer's weights outside `trainer.model`, such as a head in the loss.

    DDP averages only those of the model, so the others would drift apart.
    """
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_pre_hook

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

    is_plain = trainer.args.world_size > 1 and trainer.accelerator.distributed_type.startswith("MULTI_")
    with register_optimizer_step_pre_hook(average) if is_plain else contextlib.nullcontext():
        yield


def averaging_last_losses(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `train_loss` cover all ranks. A trainer averages the loss over them only when it logs."""

    def finish(usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = transformers.unlogged_loss(trainer)
        loss.copy_(trainer.accelerator.reduce(loss, "mean"))
        return usual(*args, **kwargs)

    return _wrapped(trainer, transformers.END_OF_TRAINING, finish)


@contextlib.contextmanager
def evaluating_all_rows(trainer: Any, changed: Container[str]) -> Iterator[None]:
    """Keeps the last batch in evaluation.

    On several ranks sentence-transformers drops it, which only training needs.
    """

    def with_last_batch(get_loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer.args.dataloader_drop_last = False
        try:
            loader = get_loader(*args, **kwargs)
        finally:
            trainer.args.dataloader_drop_last = True
        return loader

    names = ("get_eval_dataloader", "get_test_dataloader") if "dataloader_drop_last" in changed else ()
    with contextlib.ExitStack() as undo:
        for name in names:
            undo.enter_context(_wrapped(trainer, name, with_last_batch))
        yield
