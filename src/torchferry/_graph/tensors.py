"""Reads and replaces the values of a tensor, whatever its device and its layout."""

import contextlib

import torch
import xxhash

from torchferry._compat.accelerators import can_share_data
from torchferry._compat.raw_memory import memory_at


def has_values(tensor: torch.Tensor) -> bool:
    """False before a lazy module's first call, and while FSDP has freed the tensor's memory."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return not _is_strided(tensor) or _has_memory(tensor)


def _has_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def _is_strided(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_wrapper or tensor.is_quantized or tensor.is_nested)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are plain numbers in memory."""
    is_plain = not torch.nn.parameter.is_lazy(tensor) and _is_strided(tensor) and not tensor.is_meta
    return is_plain and _has_memory(tensor)


def checksum(tensor: torch.Tensor) -> object:
    """Describes the shape and all the values. A tensor's version would miss whatever is done through `.data`.

    Where the values cannot be read, the answer is equal to no other, so that the tensor counts as changed.
    """
    if tensor.is_nested:
        return object()
    if not is_dense(tensor) or not tensor.numel():
        return tensor.shape, tensor.is_meta or not tensor.numel() or object()
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return tensor.shape, xxhash.xxh3_128_intdigest(memory_at(tensor.data_ptr(), tensor.nbytes))


def copy_into(tensor: torch.Tensor, key: None, values: torch.Tensor) -> None:
    """Gives the tensor these values, in place where it can, so that the views that the caller holds follow."""
    with contextlib.suppress(RuntimeError):  # it is lazy, or expanded
        if (tensor.shape, tensor.dtype, tensor.is_meta) == (values.shape, values.dtype, False):
            is_borrowed = is_dense(tensor) and not tensor.untyped_storage().resizable()  # may be read-only
            if not is_borrowed or checksum(tensor) != checksum(values):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(values)
            return
    set_data(tensor, None, values.detach() if tensor.is_meta else values.detach().to(tensor.device))


def set_data(tensor: torch.Tensor, key: None, values: torch.Tensor) -> None:
    if tensor.is_meta == values.is_meta and (tensor.device == values.device or can_share_data(tensor, values)):
        tensor.data = values
    else:
        replacement = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
        vars(replacement).update(vars(tensor))
        torch.utils.swap_tensors(tensor, replacement)
    old = tensor.grad if tensor.is_leaf else None
    if old is not None and (old.shape, old.dtype, old.device) != (values.shape, values.dtype, values.device):
        tensor.grad = None


def set_requires_grad(tensor: torch.Tensor, requires_grad: bool, value: object) -> None:
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def set_gradient(tensor: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    set_requires_grad(tensor, requires_grad, None)
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient if gradient is None else gradient.to(tensor.device)
