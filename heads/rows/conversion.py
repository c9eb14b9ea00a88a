"""Columns as Python programs hold them (tensors, arrays, lists, pandas series), made ready for a spec."""

import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.rows import Array, ColumnError
from heads.rows.sequences import Sequences, tensor_to_lists


def names_like(wanted: str, names: Iterable[str]) -> list[str]:
    """The name itself, else those that differ from it only in letter case, spaces, dashes and underscores."""

    def fold(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if fold(name) == fold(wanted)]


def is_one_value(values: Any) -> bool:
    return isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0


def to_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    array = np.asarray(values)
    if array.dtype == object:
        array = np.array(array.tolist())  # pandas holds a nested list as an array of arrays
    if _is_bfloat16(array):
        return torch.from_numpy(np.ascontiguousarray(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


def _is_bfloat16(array: Array) -> bool:
    """NumPy has no such type, and takes that of JAX and ml_dtypes for two opaque bytes."""
    return array.dtype.kind == "V" and array.dtype.itemsize == 2 and not array.dtype.names


def feature_sequences(name: str, values: Any, axes: int) -> Sequences:
    """From one array [N, ...], or from N arrays whose lengths may differ."""
    try:
        if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype != object):
            rows = [to_tensor(values)]
        elif _are_alike(values):
            rows = [to_tensor(np.stack(list(values)))]
        else:
            rows = [to_tensor(row)[None] for row in values]
        for row in rows:
            if row.ndim != axes + 1:
                raise ValueError(f"a row has shape {list(row.shape[1:])}, but needs {axes} axes")
        return _joined([Sequences.from_tensor(row) for row in rows])
    except (ValueError, TypeError, RuntimeError) as error:
        raise ColumnError(f"{name}: {error}") from error


def _are_alike(rows: Iterable[Any]) -> bool:
    """Whether they are NumPy arrays of one shape and type, which are much quicker to take all at once."""
    kinds = {(row.shape, row.dtype) if isinstance(row, np.ndarray) else None for row in rows}
    return len(kinds) == 1 and None not in kinds


def _joined(pieces: list[Sequences]) -> Sequences:
    first, *rest = pieces
    if not rest:
        return first
    values = torch.cat([piece.values for piece in pieces])
    lengths = np.concatenate([piece.lengths for piece in pieces])
    return Sequences(values, lengths)


def to_column(name: str, values: Any) -> pa.Array:
    """A copy of `values` as an Arrow array."""
    try:
        column = _as_arrow(_plain(values))
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise ColumnError(f"{name}: {error}") from error
    if pa.types.is_struct(column.type) and not column.type.num_fields:
        return pa.nulls(len(column))  # Parquet has no empty struct
    return column


def _as_arrow(values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return tensor_to_lists(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":
        is_ascii = values.view(np.uint8).max(initial=0) < 128
        if is_ascii:
            return pa.array(values.astype(str))
        return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, pa.py_buffer(values)])
    if isinstance(values, list | tuple):
        values = [item.tolist() if isinstance(item, Tensor | np.ndarray) else item for item in values]
        if all(isinstance(item, int) for item in values) and max(values, default=0) >= 2**63:
            return pa.array(values, pa.uint64())
    return pa.array(values, from_pandas=True)


def _plain(values: Any) -> Any:
    if isinstance(values, list | tuple) and values and all(getattr(item, "ndim", None) == 0 for item in values):
        # Single values keep their type, which says how many digits an id has and what a date means.
        values = np.array([_plain(item.reshape(1))[0] for item in values])
    if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and _is_bfloat16(values)):
        tensor = to_tensor(values)
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()
        values = tensor.numpy()
    if isinstance(values, np.ndarray):
        return values.astype(values.dtype.newbyteorder("="), "C")
    return values.copy() if hasattr(values, "iloc") else values
