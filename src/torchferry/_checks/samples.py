"""Short descriptions of values, for warnings alone. They read samples, so equal descriptions prove nothing."""

import array
import io
import itertools
import pickle
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from torchferry._graph import ownership
from torchferry._graph.digest import of_array
from torchferry._graph.tensors import checksum, is_dense
from torchferry._util import objects
from torchferry._util.walk import Walk
from torchferry._writeback.links import VALUES, Kind, Reader

#: `sample` reads a smaller tensor or array whole, and so many values of a larger one.
_SMALL, _SAMPLED = 4096, 32
#: Outside a model, a tensor or an array of up to so many bytes is read whole.
READ_WHOLE = 1 << 26
#: `digest` looks at so many objects, and at so many elements of each.
_MOST_OBJECTS, _MOST_ELEMENTS = 500, 64


def sample(values: Any, whole_up_to: int = _SMALL) -> object:
    """Describes a tensor or an array. Of more than so many bytes it reads only a few values, evenly spaced."""
    if not isinstance(values, torch.Tensor):
        if values.dtype.hasobject:
            return values.shape
        return of_array(values if values.nbytes <= whole_up_to else values.flat[:: values.size // 1024 + 1])
    if not is_dense(values):
        return type(values).__name__
    if (size := values.numel()) * values.element_size() <= whole_up_to:
        return checksum(values)
    rows = len(values) if values.dim() == 2 else 0  # training changes only some rows of a large embedding
    values, step = values.detach(), size // min(max(rows // 64, _SAMPLED), 1024) | 1  # an even one may meet one column
    if values.is_contiguous():
        return values.shape, checksum(values.view(-1)[::step])
    positions = torch.arange(0, size, step, device=values.device)
    return values.shape, checksum(values[torch.unravel_index(positions, values.shape)])


def spread(elements: Iterable[Any], size: int, most: int) -> list[Any]:
    """Returns all of the elements, or evenly spaced ones if there are too many."""
    step = max(1, -(-size // most))
    if isinstance(elements, (list, tuple, range)):  # going through a long one would copy all the memory that it shares
        return list(elements[::step])
    return list(itertools.islice(elements, 0, None, step))


def spread_in(container: object, size: int, most: int) -> list[Any]:
    """`spread` for a container's elements. It runs no code of a subclass."""
    elements: Any = container if type(container) in (list, tuple) else objects.elements(container)
    return spread(elements, size, most)


def is_memory(cls: type) -> bool:
    return issubclass(cls, (bytearray, array.array, io.BytesIO, io.StringIO))


def is_table(cls: type) -> bool:
    """Whether it is a library's array with labels, such as a data frame, whose insides are all private.

    An array without `axes`, such as h5py's or zarr's, may be a file that is far too large to read.
    """
    return hasattr(cls, "__array__") and hasattr(cls, "axes") and not ownership.is_user_code(cls)


def memory_checksum(obj: Any) -> object:
    """Describes the content of an object whose class `is_memory` accepts."""
    if not isinstance(obj, io.IOBase):
        return zlib.crc32(obj)
    return not obj.closed and len(obj.getvalue())  # type: ignore[attr-defined]


def digest(value: object, reader: Reader) -> int:
    """Equal for equal values in any process. Of a module only the weights count, and of a handle only its class."""
    described: list[object] = []

    def parts(obj: Any) -> list[Any]:
        own, held = _describe(obj, reader)
        described.append((own, [_text(part) if type(part) in VALUES else ... for part in held]))
        return [part for part in held if type(part) not in VALUES]

    for _ in itertools.islice(Walk({"": [value]}, parts), _MOST_OBJECTS):
        pass
    return zlib.crc32(pickle.dumps(list(map(repr, described))))


def _text(value: Any) -> str:
    return hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long integer


def _describe(obj: Any, reader: Reader) -> tuple[object, list[Any]]:
    """Returns what there is to say about the object itself, and the parts that count."""
    cls, kind = type(obj), reader.kind(obj)
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return sample(obj), []
    if issubclass(cls, torch.nn.Module):
        return None, spread(weights := list(obj.parameters()), len(weights), _MOST_ELEMENTS)
    if issubclass(cls, torch.optim.Optimizer):
        settings = [[value for name, value in group.items() if name != "params"] for group in obj.param_groups]
        return None, [settings, next(iter(obj.state.values()), None)]
    if (base := objects.container_of(cls)) is not None:
        size = base.__len__(obj)
        if base in (set, frozenset):  # whose order differs from process to process
            return sorted(repr(each) for each in objects.elements(obj) if type(each) in VALUES), [size]
        keys = spread(base.keys(obj), size, _MOST_ELEMENTS) if issubclass(base, dict) else []
        return size, keys + spread_in(obj, size, _MOST_ELEMENTS)
    if is_literal(obj):
        return repr(obj), []
    if is_table(cls):
        return sample(values := obj.__array__(), READ_WHOLE), [repr(obj.axes), *_objects_in(values)]
    if is_memory(cls):
        return memory_checksum(obj), []
    is_data = kind is Kind.OBJECT and (ownership.is_user_code(obj) or cls.__name__.endswith("Namespace"))
    if is_data or issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
        return cls.__name__, list(objects.attributes(obj).values())
    return cls.__name__, []


def _objects_in(values: Any) -> list[Any]:
    return spread(values.flat, values.size, _SMALL) if values.dtype.hasobject else []


def is_literal(obj: object) -> bool:
    """Whether it is a value that its `repr` describes, though it is not of a built-in type."""
    modules = {objects.package_of(base) for base in type(obj).__mro__}
    is_numpy_scalar = objects.comes_from(obj, "numpy", "generic")
    return is_numpy_scalar or not modules.isdisjoint(("enum", "pathlib", "datetime", "decimal", "fractions"))
