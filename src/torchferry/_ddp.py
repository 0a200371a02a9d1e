"""`ddp`, and the wrapper that it returns.

`DistributedDataParallel` broadcasts rank 0's buffers at the start of a forward pass. So after the last step each rank
has statistics of its own, and the first evaluation step is a collective. This wrapper also broadcasts them at the end
of each backward pass, where the ranks meet anyway. Evaluation then needs no collective.
"""

import contextlib
import datetime
import inspect
import io
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from torchferry import _context
from torchferry._compat import distributed, sharding
from torchferry._devices import accelerator
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter
from torchferry._util.user_warnings import warn
from torchferry._util.walk import Walk, children

Model = TypeVar("Model", bound=nn.Module)

_WAIT_FOR_BUFFERS = datetime.timedelta(seconds=30)
#: A `TCPStore` takes no value above 8 MiB.
_MOST_BYTES = 7 << 20
#: torch's class is given the type `Any`, since its methods have no annotations.
_TorchWrapper: Any = nn.parallel.DistributedDataParallel


def ddp(module: Model, **options: Any) -> Model:
    """Returns `module` in a `DistributedDataParallel` wrapper in a rank, and `module` itself outside one.

    The wrapper has the module's attributes, and its `state_dict` has the module's own keys. In `eval()` it uses rank
    0's buffers and its forward pass runs no collective, so the ranks may evaluate different numbers of batches.

    Example:
        ```python
        def train(model, loader):
            model = torchferry.ddp(model)
            ...
        ```

    Args:
        module: Any module. One that is wrapped already, or has nothing to train, is returned as it is.
        options: Those of `DistributedDataParallel`, such as `find_unused_parameters`.

    Raises:
        TypeError: `module` is not a module, or `DistributedDataParallel` has no such option.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"ddp() takes a torch.nn.Module, not a {type(module).__name__}")
    if unknown := options.keys() - inspect.signature(nn.parallel.DistributedDataParallel).parameters.keys():
        raise TypeError(f"ddp() got an unexpected keyword argument {min(unknown)!r}")
    if not _context.has_group() or isinstance(module, nn.parallel.DistributedDataParallel):
        return module
    if _context.device().type != "cpu" and all(weight.is_cpu for weight in module.parameters()):
        accelerator.move(module, _context.device())
    is_frozen = not any(weight.requires_grad for weight in module.parameters())
    return module if is_frozen else cast(Model, DistributedDataParallel(module, **options))


class DistributedDataParallel(_TorchWrapper):  # type: ignore[misc]
    """torch's wrapper with its module's attributes and keys, so that code for one device need not say `.module`."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        self.training = module.training
        self.register_load_state_dict_pre_hook(_add_prefix)
        self._buffer_sync = _BufferSync(self)  # from here on, the module gets the attributes that are set

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        sync = self._buffer_sync
        if sync.was_training and not self.module.training:  # `eval` was called on the module itself
            sync.catch_up(self)
        sync.was_training = self.module.training
        is_step = sync.was_training and torch.is_grad_enabled()
        # A pass in `eval()` goes through DDP too, so that fine-tuning with frozen statistics still averages gradients.
        if is_step or (torch.is_grad_enabled() and distributed.is_joining(self)):
            output = super().forward(*inputs, **kwargs)
        else:
            with distributed.without_collectives(self):
                output = super().forward(*inputs, **kwargs)
        if torch.is_grad_enabled() and self.require_backward_grad_sync and not distributed.is_joining(self):
            sync.expect_backward(self, output, broadcasts=is_step)
        return output

    def train(self, mode: bool = True) -> "DistributedDataParallel":
        if self.module.training and not mode:
            self._buffer_sync.catch_up(self)
        self.module.train(mode)
        self.training = mode
        return self

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_children()  # type: ignore[no-any-return]

    def apply(self, fn: Callable[[nn.Module], None]) -> "DistributedDataParallel":
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "DistributedDataParallel":
        self.module._apply(*args, **kwargs)
        return self

    def _update_process_group(self, new_process_group: Any) -> None:
        super()._update_process_group(new_process_group)
        self._buffer_sync.start_again()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)  # type: ignore[no-any-return]

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(*args, **kwargs)  # type: ignore[no-any-return]

    def __getitem__(self, key: object) -> Any:
        return self.module[key]

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        """Python would otherwise ask `__len__`, which most modules lack."""
        return True

    def __reduce_ex__(self, protocol: object) -> Reduced:
        """Pickles only the module, so that a copy, a checkpoint or a result is what it would be in one process."""
        return operator.getitem, ([self.module], 0)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_buffer_sync" not in vars(self):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets new attributes on the module. One that stayed on the wrapper would not be written back to the caller."""
        is_own = "_buffer_sync" not in vars(self) or name in ("module", *vars(self)) or hasattr(type(self), name)
        if is_own or (name.startswith("_") and not hasattr(self.module, name)):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)


@adapter(f"{__name__}.DistributedDataParallel", always=True)
def reduce_wrapper(wrapper: DistributedDataParallel, ctx: PackContext) -> Reduced:
    return wrapper.__reduce_ex__(None)


def _add_prefix(wrapper: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Adds "module." to the keys. A parent module loads the wrapper by its path, and not through `load_state_dict`."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)


class _BufferSync:
    """Keeps one wrapper's buffers equal to rank 0's, for evaluation."""

    def __init__(self, wrapper: Any) -> None:
        self._is_enabled = wrapper.will_sync_module_buffers()
        self._is_due = self.was_training = False
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        group = f"ferry/buffers/{ranks[0]}-{ranks[-1]}"
        self._prefix = f"{group}/{distributed.default_store().add(f'{group}/by/{dist.get_rank()}', 1)}"
        #: The synchronized backward passes so far, and the times that the ranks have caught up since the last.
        self._steps = self._rounds = 0
        self._versions = _versions(wrapper.module)

    def start_again(self) -> None:
        """Starts counting anew, under new keys, in a new group. Its ranks may have stopped at different points."""
        self._prefix, self._steps, self._rounds = f"{self._prefix.rstrip('+')}+", 0, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def expect_backward(self, wrapper: Any, output: object, *, broadcasts: bool) -> None:
        """Has the backward pass through `output` end with a broadcast of rank 0's buffers, if it `broadcasts`."""

        def begin(gradient: object) -> None:
            if not self._is_due:  # one backward pass may go through several outputs
                self._is_due = True
                distributed.after_backward(end)

        def end() -> None:
            self._is_due = False
            distributed.rebuild_buckets(wrapper)
            if self._is_enabled and broadcasts:
                distributed.broadcast_buffers(wrapper)
                self._steps, self._rounds, self._versions = self._steps + 1, 0, _versions(wrapper.module)

        self._is_due = False  # in case the last backward pass raised
        for part in Walk({"": output}, lambda obj: () if isinstance(obj, (type, nn.Module)) else children(obj)):
            if isinstance(part, torch.Tensor) and part.grad_fn is not None:
                part.register_hook(begin)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def catch_up(self, wrapper: Any) -> None:
        """Gives the ranks those of rank 0's buffers that have changed since the last step, as under `no_sync`.

        They go through the store. A collective would hang if only rank 0 evaluates, and this way it never waits.
        """
        self.was_training = False
        if not self._is_enabled or (store := distributed.default_store()) is None:
            return
        now, module = _versions(wrapper.module), wrapper.module
        # Batch normalization writes its statistics without raising their versions, but does raise its counter's.
        changed = {name.rpartition(".")[0] for name, version in now.items() if version != self._versions.get(name)}
        if not changed:
            return
        self._rounds += 1
        key, buffers = f"{self._prefix}/{self._steps}/{self._rounds}", dict(module.named_buffers())
        for name in wrapper.parameters_to_ignore:
            buffers.pop(name, None)
        if wrapper.process_group.rank() == 0:
            sent = {name: buffer for name, buffer in buffers.items() if name.rpartition(".")[0] in changed}
            torch.save(sent, file := io.BytesIO())
            _post(store, key, file.getvalue())
        elif data := _wait_for(store, key):
            for name, values in torch.load(io.BytesIO(data), "cpu", weights_only=True).items():
                buffers[name].data.copy_(values)
        else:
            warn(
                f"Rank {_context.rank()} evaluates with its own buffers, which it has changed since the last backward "
                "pass. Call eval() in every rank, or end training with a step outside of no_sync() and no_grad()."
            )
        self._versions = _versions(module)


def _versions(module: nn.Module) -> dict[str, object]:
    return {name: (id(buffer), sharding.version(buffer)) for name, buffer in module.named_buffers()}


def _post(store: Any, key: str, data: bytes) -> None:
    for start in range(0, len(data), _MOST_BYTES):
        store.set(f"{key}/{start}", data[start : start + _MOST_BYTES])
    store.set(key, str(len(data)))


def _wait_for(store: Any, key: str) -> bytes:
    with contextlib.suppress(RuntimeError):
        store.wait([key], _WAIT_FOR_BUFFERS)
        return b"".join(store.get(f"{key}/{start}") for start in range(0, int(store.get(key)), _MOST_BYTES))
    return b""
