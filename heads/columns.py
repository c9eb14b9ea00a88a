"""Columns as Python programs hold them (tensors, arrays, lists, pandas series), made ready for a spec."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.rows import ColumnError
from heads.sequences import Sequences, tensor_to_lists


def is_one_value(values: Any) -> bool:
    return isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0


def to_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    array = np.asarray(values)
    if array.dtype == object:
        array = np.stack(list(array))  # pandas holds a nested list as an array of arrays
    return torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


def feature_sequences(name: str, values: Any, axes: int) -> Sequences:
    """From one array [N, ...], or from N arrays whose lengths may differ."""
    try:
        if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype != object):
            rows = [to_tensor(values)]
        else:
            rows = [to_tensor(row)[None] for row in values]
        if wrong := [list(row.shape[1:]) for row in rows if row.ndim != axes + 1]:
            raise ValueError(f"a row has shape {wrong[0]}, but needs {axes} axes")
        return _joined(Sequences.from_tensor(row) for row in rows)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ColumnError(f"{name}: {error}") from error


def _joined(pieces: Iterable[Sequences]) -> Sequences:
    first, *rest = every = list(pieces)
    if not rest:
        return first
    return Sequences(torch.cat([piece.values for piece in every]), np.concatenate([piece.lengths for piece in every]))


def to_column(name: str, values: Any) -> pa.Array:
    """A copy of `values` as an Arrow array."""
    values = _plain(values)
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            return tensor_to_lists(values)
        if isinstance(values, list | tuple):
            values = [item.tolist() if isinstance(item, Tensor) else item for item in values]
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise ColumnError(f"{name}: {error}") from error


def _plain(values: Any) -> Any:
    if isinstance(values, Tensor):
        values = to_tensor(values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if isinstance(values, np.ndarray):
        return values.astype(str) if values.dtype.kind == "S" else values.astype(values.dtype.newbyteorder("="), "C")
    return values.copy() if hasattr(values, "iloc") else values
