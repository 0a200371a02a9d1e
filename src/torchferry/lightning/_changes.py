"""What a call has changed in rank 0's copies, and how the caller's own objects take that on."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
import pickle
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchferry._pickling import arena
from torchferry._util.objects import attribute_state, set_attributes
from torchferry.lightning._twins import SCALARS, SEQUENCES, Kind, Link, Twins, attributes_of, container_base, kind_of

_GONE: Any = object()


@dataclasses.dataclass
class Change:
    """`how(obj, key, value)` repeats it on the object of that number."""

    number: int
    how: Any
    key: Any = None
    value: Any = None

    @property
    def link(self) -> Link | None:
        return self.key if self.how is _set_attribute else (self.key,) if self.how is _set_item else None


def repeat(changes: list[Change], objects: list[Any]) -> None:
    for change in changes:
        change.how(objects[change.number], change.key, change.value)


class Watch:
    """Remembers the copies as they arrived."""

    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self._before = {
            number: _snapshot(obj, twins.in_dataset[number]) for number, obj in twins.objects.items() if number
        }

    def changes(self) -> tuple[list[Change], list[Change]]:
        """The new values of tensors, and all the rest."""
        values: list[Change] = []
        rest: list[Change] = []
        for number, before in self._before.items():
            obj = self._twins.objects[number]
            kind, now = kind_of(type(obj)), _snapshot(obj, self._twins.in_dataset[number])
            if now.cls is not before.cls:  # as a lazy module's is, or one that is given a parametrization
                rest.append(Change(number, _set_class, value=now.cls))
            if now.contents != before.contents:
                if kind is Kind.GENERATOR:
                    rest.append(Change(number, _set_random_state, value=_random_state(obj)))
                elif kind is Kind.ARRAY:
                    values.append(Change(number, _set_array, value=obj.copy()))
                else:
                    values.append(Change(number, _set_tensor, value=obj.detach()))
            if kind is Kind.TENSOR and obj.is_leaf:
                values.append(Change(number, _set_gradient, obj.requires_grad, obj.grad))
            rest += _changed_attributes(number, obj, before.attributes, now.attributes)
            rest += _changed_items(number, before.items, now.items)
        return values, rest


@dataclasses.dataclass
class _Snapshot:
    cls: type
    attributes: dict[str, Any]
    items: Any = None
    contents: object = None


def _snapshot(obj: Any, in_dataset: bool) -> _Snapshot:
    cls = type(obj)
    kind = kind_of(cls)
    if kind is Kind.OBJECT:
        base = container_base(cls)
        if base in (None, tuple):
            return _Snapshot(cls, attributes_of(obj))
        return _Snapshot(
            cls, attributes_of(obj), dict(base.items(obj)) if issubclass(cls, dict) else [*base.__iter__(obj)]
        )
    if kind is Kind.GENERATOR:
        state = _random_state(obj)
        return _Snapshot(cls, {}, contents=checksum(state) if torch.is_tensor(state) else pickle.dumps(state))
    if kind is Kind.TENSOR:
        if torch.nn.parameter.is_lazy(obj) or obj.is_inference():
            return _Snapshot(cls, attributes_of(obj))
        return _Snapshot(cls, attributes_of(obj), contents=obj._version if in_dataset else checksum(obj))
    if kind is Kind.ARRAY and not in_dataset and _is_private(obj):
        return _Snapshot(cls, {}, contents=checksum(obj))
    return _Snapshot(cls, {})


def _is_private(array: Any) -> bool:
    """A mapped file may be far larger than memory, and the caller sees what is written to it anyway."""
    return bool(array.flags.writeable and not array.dtype.hasobject and not hasattr(array.base, "filename"))


def checksum(values: Any) -> object:
    """Tells whether a tensor or an array has changed. A tensor's version misses whatever is done through `.data`."""
    if not isinstance(values, torch.Tensor):
        return values.shape, str(values.dtype), zlib.crc32(values.ravel().view("uint8"))
    is_dense = values.layout is torch.strided and not (values.is_quantized or values.is_nested)
    if not is_dense or type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return object()  # unlike any other, so the tensor is always sent
    if values.is_meta or values.numel() == 0:
        return values.shape, values.dtype, values.device
    dense = values.detach().resolve_conj().resolve_neg().cpu().contiguous()
    memory = arena.memory_at(dense.data_ptr(), dense.numel() * dense.element_size())
    return values.shape, values.dtype, values.device, zlib.crc32(memory)


def _changed_attributes(number: int, obj: Any, before: dict[str, Any], now: dict[str, Any]) -> Iterator[Change]:
    yield from (Change(number, _delete_attribute, name) for name in before.keys() - now.keys())
    changed = {name: value for name, value in now.items() if before.get(name, _GONE) is not value}
    kept = _own_state(obj) if changed else None
    for name, value in changed.items():
        # What a class keeps out of its pickles is usually a live handle, which must stay in its process.
        if kept is None or kept.get(name) is not None or _is_plain(value):
            yield Change(number, _set_attribute, name, value)


def _own_state(obj: Any) -> Mapping[str, object] | None:
    if not inspect.isfunction(getattr(type(obj), "__getstate__", None)) or isinstance(obj, torch.optim.Optimizer):
        return None
    try:
        state = obj.__getstate__()
    except Exception:  # as a parametrized module's does
        return None
    return state if isinstance(state, Mapping) else {}


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) in SCALARS or kind_of(type(value)) in (Kind.TENSOR, Kind.ARRAY):
        return True
    if not depth or container_base(type(value)) is None:
        return False
    return all(_is_plain(part, depth - 1) for part in (value.values() if isinstance(value, dict) else value))


def _changed_items(number: int, before: Any, now: Any) -> Iterator[Change]:
    if isinstance(now, list):
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            yield Change(number, _set_items, value=now)
    elif now is not None:
        stayed = [key for key in before if key in now]
        in_order = all(map(operator.is_, stayed, now))
        yield from (Change(number, _delete_item, key) for key in before if not in_order or key not in now)
        for key, value in now.items():
            if not in_order or before.get(key, _GONE) is not value:
                yield Change(number, _set_item, key, value)


def _set_class(obj: Any, key: None, cls: type) -> None:
    object.__setattr__(obj, "__class__", cls)


def _set_attribute(obj: Any, name: str, value: object) -> None:
    is_slot = inspect.ismemberdescriptor(inspect.getattr_static(type(obj), name, None))
    set_attributes(obj, (None, {name: value}) if is_slot else {name: value})


def _delete_attribute(obj: Any, name: str, value: None) -> None:
    values, slots = attribute_state(obj)
    if name in slots:
        object.__delattr__(obj, name)
    elif values:
        values.pop(name, None)


def _set_item(obj: Any, key: object, value: object) -> None:
    container_base(type(obj)).__setitem__(obj, key, value)


def _delete_item(obj: Any, key: object, value: None) -> None:
    with contextlib.suppress(KeyError):
        container_base(type(obj)).__delitem__(obj, key)


def _set_items(obj: Any, key: None, items: list[object]) -> None:
    base = container_base(type(obj))
    base.clear(obj)
    (base.extend if base in SEQUENCES else base.update)(obj, items)


def _set_tensor(tensor: torch.Tensor, key: None, values: torch.Tensor) -> None:
    """In place where it can be, so that the views that the caller holds follow."""
    with contextlib.suppress(RuntimeError):  # it is lazy, expanded or was made in inference mode
        if (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, values.device):
            with torch.no_grad():
                tensor.copy_(values)
            return
    if tensor.is_meta == values.is_meta:
        tensor.data = values
    else:
        torch.utils.swap_tensors(tensor, torch.Tensor._make_subclass(type(tensor), values, tensor.requires_grad))


def _set_gradient(tensor: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not gradient):
        tensor.requires_grad, tensor.grad = requires_grad, gradient


def _set_array(array: Any, key: None, values: Any) -> None:
    array[...] = values


def _random_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_random_state(generator: Any, key: None, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)
