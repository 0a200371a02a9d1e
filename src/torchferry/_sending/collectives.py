"""Tensors, bytes and objects among the ranks of a group."""

import contextvars
import pickle
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._devices import accelerator
from torchferry._graph import ownership
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._sending import checked, signing
from torchferry._util.objects import module_of
from torchferry._util.temporarily import setting

T = TypeVar("T")

#: A full GPU still has room for so many bytes.
_PIECE = 1 << 26


def _carrier() -> torch.device:
    """Returns the device on which a tensor must be for the group's backend to send it."""
    if "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    device = _context.device()
    return accelerator.current() if device.type == "cpu" else device


def broadcast(tensor: torch.Tensor, source: int) -> None:
    """Gives a dense tensor the values that it has in rank `source`."""
    if not tensor.numel():
        return
    sent = tensor.detach().resolve_conj().to(_carrier()).contiguous()
    dist.broadcast(sent.view(-1).view(torch.uint8), source)  # the backends know fewer dtypes than torch does
    is_copy = dist.get_rank() != source and sent.data_ptr() != tensor.data_ptr()
    if is_copy and not torch.equal(sent.to(tensor.device), tensor):  # an expanded tensor cannot be written to
        tensor.detach().copy_(sent)


def all_gather_bytes(own: bytes) -> list[memoryview]:
    """Every rank's bytes, whose signatures have been checked.

    `all_gather_object` would unpickle anything, and need as much room for each rank as for the largest.
    """
    me, table = dist.get_rank(), torch.zeros(2, dist.get_world_size(), dtype=torch.int64, device="cpu")
    table[0, me], table[1, me] = len(own) + signing.SIZE, (nonce := secrets.randbits(62))
    dist.all_reduce(table := table.to(_carrier()))
    sizes, nonces = table.tolist()
    nonces[me] = nonce  # with this process's own number in it, no earlier message has the right signature
    contexts = [f"rank {rank} to {nonces}".encode() for rank in range(len(sizes))]
    buffers = [bytearray(signing.signed(contexts[me], own) if rank == me else size) for rank, size in enumerate(sizes)]
    for rank, buffer in enumerate(buffers):
        for piece in torch.frombuffer(buffer, dtype=torch.uint8).split(_PIECE):
            broadcast(piece, rank)
    return list(map(signing.verified, contexts, buffers))


def all_gather(own: T, roots: Mapping[str, object]) -> list[T]:
    """Every rank's object. If one cannot be sent, every rank raises, so that none is left waiting."""
    classes, failure = CommonClasses(), None
    classes.keep(map(pickle.loads, all_gather_bytes(pickle.dumps(list(classes.by_name)))))
    try:
        packed = classes.pack((own, None), Route.GATHER, lambda: roots)
    except Exception as error:
        packed, failure = classes.pack((None, f"{type(error).__name__}: {error}"), Route.GATHER, dict), error
    received = [
        (own, None) if rank == dist.get_rank() and failure is None else classes.unpack(data)
        for rank, data in enumerate(all_gather_bytes(packed))
    ]
    for rank, (_, problem) in enumerate(received):
        if problem:
            raise pickle.PicklingError(f"gather() cannot send the outputs of rank {rank}. {problem}") from failure
    return [theirs for theirs, _ in received]


class CommonClasses:
    """The user's classes, by name. Ranks that each ran the same `class` statement take the results for one class.

    Of several classes with one name, the latest counts. The others cross by value.
    """

    def __init__(self) -> None:
        self.by_name = {(module_of(cls), cls.__qualname__): cls for cls in ownership.user_classes()}

    def keep(self, by_rank: Iterable[Iterable[tuple[str, str]]]) -> None:
        """Forgets those that some rank lacks."""
        self.by_name = {name: self.by_name[name] for name in set(self.by_name).intersection(*by_rank)}

    def pack(self, obj: object, route: Route, roots: checked.Roots, substitutes: Mapping[int, Reduced] = {}) -> bytes:
        classes = {id(cls): (_find_class, name) for name, cls in self.by_name.items()}
        return checked.pack_bytes(obj, route, roots, substitutes={**classes, **substitutes})

    def unpack(self, data: bytes | memoryview) -> Any:
        with setting(_UNPACKING, self):
            return checked.unpack(data)


_UNPACKING: contextvars.ContextVar[CommonClasses] = contextvars.ContextVar("classes")


def _find_class(module: str, qualname: str) -> type:
    return _UNPACKING.get().by_name[module, qualname]
