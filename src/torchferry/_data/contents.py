"""Describes batches and datasets in a way that is equal in any process, so that the ranks can compare theirs.

`digest` reads all of a batch, and may decide how a loader is split. `sample` and `describe` read only a few values,
since a dataset may have millions of rows and loading them could take hours. They decide only whether the ranks report
that their data differ. So they may miss a difference, but never change which batch a rank gets.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import os
import types
from typing import Any

import torch
import xxhash
from torch.utils import data

from torchferry._data import streams
from torchferry._data.layout import is_table, length
from torchferry._graph import digest as graph_digest
from torchferry._graph import ownership
from torchferry._util import objects, walk

#: This many rows of a dataset are compared. Another random split differs in nearly every one.
_ROWS = 64


def sample(obj: Any, depth: int = 4) -> Any:
    """Returns the first few values in a batch, in a form whose `repr` holds no address."""
    if type(obj) in objects.SCALARS:
        return obj
    if hasattr(obj, "tolist"):
        with contextlib.suppress(RuntimeError, AttributeError):  # sparse, nested and meta tensors have no such list
            return [each for each in obj.reshape(-1)[:256].tolist() if type(each) in objects.SCALARS]
    parts = objects.contents(obj) if isinstance(obj, (list, tuple, dict)) and depth else ()
    return [sample(each, depth - 1) for each in itertools.islice(parts, 32)]


def digest(batch: object, *, as_saved: bool = False) -> int:
    """Returns a number that changes with any of the batch's data, and is the same for equal batches in any process.

    `_graph.digest` cannot take the batch as a whole. A batch may refer to its dataset, whose caches differ by rank, or
    hold a handle that cannot be read, as PyG's hold a weak reference. Neither is the batch's data, so both are skipped.

    With `as_saved`, only numbers and strings count. A share's `state_dict` holds that number, so it must never change.
    """
    found = xxhash.xxh3_64()

    def parts(obj: Any) -> list[Any]:
        held = []
        if isinstance(obj, torch.Tensor):
            with contextlib.suppress(RuntimeError, TypeError):  # it is nested, or on the meta device
                values = obj.detach().to_dense().cpu().contiguous()
                found.update(ctypes.string_at(values.data_ptr(), values.nbytes))
        elif hasattr(obj, "__array_interface__"):
            found.update(repr(obj.tolist()).encode() if getattr(obj, "dtype", None) == "O" else obj.tobytes())
        elif callable(obj) or isinstance(obj, (data.Dataset, data.DataLoader, types.ModuleType)):
            return []
        else:
            held = walk.children(obj)
            found.update(repr([each if type(each) in objects.SCALARS else ... for each in held]).encode())
        if not as_saved:  # shapes, keys, and values that are kept in C, such as dates
            keys = list(dict.keys(obj)) if isinstance(obj, dict) else []
            found.update(repr(graph_digest.of([obj] if graph_digest.has_native_state(type(obj)) else keys)).encode())
        return held

    for _ in walk.Walk({"": [batch]}, parts):
        pass
    return found.intdigest()


def describe(dataset: Any, depth: int = 4) -> object:
    """Returns a dataset's length, and some rows of each table in it that is as long. It loads no item."""
    if isinstance(dataset, data.IterableDataset):
        return [_portable(each) if type(each) is list else _cells(each) for each in streams.shard_names(dataset)]
    if not (size := length(dataset)) or not depth:
        return size
    rows = list(range(0, size, -(-size // _ROWS)))
    if is_table(dataset):
        return size, _portable(dataset.with_format("arrow")[rows[:: _ROWS // 8]].to_pylist())
    if objects.comes_from(dataset, "pandas", "DataFrame", "Series"):
        return size, sample(dataset.index.to_numpy()[rows]), _portable(dataset.iloc[rows].to_numpy().tolist())
    if (
        type(dataset) in (list, tuple, range)
        or objects.comes_from(dataset, "numpy", "ndarray")
        or torch.is_tensor(dataset)
    ):
        found = [dataset[row] for row in rows]
        return size, None if any(each is None for each in found) else _portable(found)  # a cache that is filling up
    held = list(objects.attributes(dataset).values())
    held += [
        part
        for each in held
        if type(each) in (list, tuple, dict) and len(each) < _ROWS
        for part in objects.contents(each)
    ]
    parts = [each for each in held if isinstance(each, data.Dataset) or _has_rows(each, size)]
    return size, [describe(each, depth - 1) for each in parts]


def _has_rows(obj: object, size: int) -> bool:
    """Whether `obj` may be the table behind a dataset of this size. A dataset may cut windows from a longer array."""
    if type(obj) is torch.Tensor or objects.comes_from(obj, "numpy", "ndarray"):
        return (length(obj) or 0) >= size
    is_frame = objects.comes_from(obj, "pandas", "DataFrame", "Series")
    return (is_frame or is_table(obj) or type(obj) in (list, tuple, range)) and length(obj) == size


def _portable(rows: list[Any]) -> list[Any]:
    """Returns the rows as columns, without the folder that a column's paths share. It may differ by machine."""
    found = []
    for column in itertools.zip_longest(*(_cells(row) for row in rows)):
        texts = [each for each in column if isinstance(each, str)]
        start = os.path.commonprefix(texts).rfind(os.sep) + 1  # noqa: RUF071 (`commonpath` raises for other texts)
        found.append([each[start:] if isinstance(each, str) else each for each in column])
    return found


def _cells(row: Any, depth: int = 4) -> list[Any]:
    if isinstance(row, (str, os.PathLike)):
        return [os.fspath(row)]
    if isinstance(row, (list, tuple, dict)):
        parts = objects.elements(row)
    elif dataclasses.is_dataclass(row) or ownership.is_user_code(row):
        parts = objects.attributes(row).values()
    else:
        return [sample(row, 0)]
    return [cell for each in itertools.islice(parts, _ROWS if depth else 0) for cell in _cells(each, depth - 1)]
