"""Private names of `torch.distributed`."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


def default_store() -> Any:
    """Returns the default process group's key-value store, or None if there is no group that this process may use."""
    # A forked loader worker has the rank's connection, and must not speak on it.
    if dist.is_available() and dist.is_initialized() and torch.utils.data.get_worker_info() is None:
        return dist.distributed_c10d._get_default_store()
    return None


def collectives_entered() -> int:
    """Returns how many collectives this rank has started in the default group.

    It includes those that native code starts, as DDP does in `backward`, which a stack would not show.
    """
    with contextlib.suppress(AttributeError, RuntimeError):  # no group at present, or it has just been left
        # The group answers only for the backends that torch itself has.
        for counter in (dist.group.WORLD, *default_backends()):
            with contextlib.suppress(AttributeError, RuntimeError):
                return int(counter._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0


def backends(name: str, device_type: str) -> Iterator[Any]:
    """Yields the backends of this name, such as "gloo", that this process's groups use for a type of device."""
    for group in all_groups():
        try:
            backend = group._get_backend(torch.device(device_type))
        except (RuntimeError, ValueError):  # it has none for that type
            continue
        if backend.name() == name:
            yield backend


def default_backends() -> list[Any]:
    group: Any = dist.group.WORLD
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(backend: Any) -> datetime.timedelta | None:
    return getattr(getattr(backend, "options", None), "_timeout", None)


def extend_timeout(timeout: datetime.timedelta) -> None:
    for backend in default_backends():
        if hasattr(backend, "_set_default_timeout") and (timeout_of(backend) or timeout) < timeout:
            backend._set_default_timeout(timeout)


def abort_all() -> None:
    """Aborts and forgets every group, in one of NCCL's group calls. Aborting them one by one can deadlock."""
    dist.distributed_c10d._abort_process_group()


def after_backward(action: Callable[[], None]) -> None:
    """During a backward pass: runs `action` at its end, once DDP has finished averaging the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(action))  # DDP has yet to queue its own callback


def is_joining(wrapper: Any) -> bool:
    """Whether a DDP wrapper has entered `join`, where ranks without data imitate only DDP's own collectives."""
    return bool(wrapper._join_config.enable)


@contextlib.contextmanager
def without_collectives(wrapper: Any) -> Iterator[None]:
    """Keeps a DDP wrapper from communicating, for a forward pass that other ranks may not make.

    Afterwards the wrapper is set for the next step as it is in those ranks.
    """
    before = wrapper.require_forward_param_sync, wrapper._join_config
    wrapper.require_forward_param_sync, wrapper._join_config = False, before[1]._replace(enable=False)
    try:
        yield
    finally:
        wrapper.require_forward_param_sync, wrapper._join_config = before


def broadcast_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


def rebuild_buckets(wrapper: Any) -> None:
    """Runs the one collective that DDP leaves for the forward pass after its first step. Later calls do nothing."""
    with contextlib.suppress(RuntimeError):  # the step goes on with another backward pass
        wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()


class GroupRecipe(NamedTuple):
    """The arguments with which a process group can be made again."""

    ranks: list[int]
    backend: str
    timeout: datetime.timedelta | None


def all_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def recipe_of(group: Any) -> GroupRecipe:
    timeout = timeout_of(group._get_backend(group._device_types[0]))
    return GroupRecipe(dist.get_process_group_ranks(group), str(dist.get_backend(group)), timeout)


def make_group(name: str, recipe: GroupRecipe) -> Any:
    """Calls `new_group`, and gives the group a chosen name, which no later group gets."""
    c10d: Any = dist.distributed_c10d
    c10d._process_group_name, usual = lambda *_, **__: name, c10d._process_group_name
    try:
        return dist.new_group(recipe.ranks, recipe.timeout, None if recipe.backend == "undefined" else recipe.backend)
    finally:
        c10d._process_group_name = usual
        if name.isdigit() and len(name) < 10:  # the others are hashes
            c10d._world.group_count = max(c10d._world.group_count, int(name) + 1)


def use_group(wrapper: Any, group: Any) -> None:
    """Moves a DDP wrapper to another group, and makes it forget a step that it has not finished."""
    wrapper._update_process_group(group)
    wrapper.require_forward_param_sync = True


_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
)


def before_collectives(action: Callable[[Any], None]) -> Callable[[], None]:
    """Has each collective call `action(its group)` first, also one that native code starts. Returns how to stop."""
    native: Any = torch._C
    below = native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)

    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        action(dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))))
        return operator.redispatch(keys & below, *args, **kwargs)

    library: Any = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        operator = getattr(torch.ops.c10d, name).default
        library.impl(name, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
    return library._destroy  # type: ignore[no-any-return]
