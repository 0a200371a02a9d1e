"""Way 3 for the memory behind tensors: copied through the arena, or shared."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.multiprocessing.reductions

from torchferry import _context
from torchferry._pickling import arena, sharing, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._pickling.registry import adapter, reduce_buffer


@adapter("torch.storage.TypedStorage", always=True)
def reduce_typed_storage(storage: Any, ctx: PackContext) -> Reduced:
    return torch.multiprocessing.reductions.reduce_typed_storage(storage)


@adapter("torch.storage.UntypedStorage", always=True)
def reduce_storage(storage: torch.UntypedStorage, ctx: PackContext) -> Reduced:
    size, device = storage.nbytes(), storage.device
    if device.type == "meta" or not size:
        return _make_empty, (size, device)
    if device.type != "cpu":
        return _move, (storage.cpu(), device)
    if not (storage.resizable() or storage.is_shared()) and (
        memory := reduce_buffer(storage, storage.data_ptr(), size, ctx)
    ):
        return _storage_over, (memory,)
    if (shared := sharing.reduce_shared(storage, ctx)) is not None:
        return shared
    return _make_storage, (ctx.arena.add(storage, storage.data_ptr(), size), size)


def _make_empty(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device=device)


def _move(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    return storage if device.type == "cpu" else _make_empty(storage.nbytes(), device).copy_(storage)


def _storage_over(memory: memoryview) -> torch.UntypedStorage:
    with warnings.catch_warnings():  # torch told the sender that its memory is read-only
        warnings.simplefilter("ignore")
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _make_storage(region: int, size: int) -> torch.UntypedStorage:
    memory, copy = unpack_context.current().region(region, size)
    if not copy:
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(size)
    arena.memory_at(storage.data_ptr(), size)[:] = memory
    return storage


@adapter("torch.device")
def reduce_device(device: torch.device, ctx: PackContext) -> Reduced:
    """A GPU that was named on one device must mean the rank's own on N."""
    if device.type == "cuda" and (ctx.route is Route.LAUNCH or ctx.route.is_exchange):
        return own_gpu, ()
    return NotImplemented


def own_gpu() -> torch.device:
    """What takes the place of another process's GPU: the rank's device, or the launching process's current GPU."""
    if _context.process.rank is not None:
        return _context.device()
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


@adapter("torch._C.Generator")
def reduce_generator(generator: torch.Generator, ctx: PackContext) -> Reduced:
    if generator is torch.default_generator and ctx.route is not Route.BYTES:
        return getattr, (torch, "default_generator")
    return _make_generator, (generator.device, generator.device.type, generator.get_state(), generator.initial_seed())


def _make_generator(device: torch.device, kind: str, state: torch.Tensor, seed: int) -> torch.Generator:
    generator = torch.Generator(device)
    # In a rehearsal on the CPU, a GPU generator's state means nothing.
    return generator.set_state(state.clone()) if device.type == kind else generator.manual_seed(seed)
