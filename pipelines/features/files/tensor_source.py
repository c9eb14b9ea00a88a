"""torch, NumPy and safetensors files, of many rows or of one, as batches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from heads.rows import ColumnError
from heads.rows.conversion import feature_sequences, is_one_value, to_column, to_tensor
from pipelines.base.errors import DataError
from pipelines.features.files.batches import BATCH_VALUES, BatchRequest, FileBatch
from pipelines.features.files.tensor_files import load_tensors
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard


class TensorSource:
    def __init__(self, shard: Shard, default_name: str) -> None:
        content = load_tensors(shard.file)
        if isinstance(content, list) and content and all(isinstance(row, Mapping) for row in content):
            content = _by_column(content, shard.file)
        named = content if isinstance(content, Mapping) else {default_name: content}
        self._columns = {str(name): values for name, values in named.items()}
        self.names = list(self._columns)
        self.is_empty = _has_no_rows(self._columns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._columns = {}

    def batches(self, request: BatchRequest) -> Iterator[FileBatch]:
        try:
            yield from self._batches(request)
        except ColumnError:
            raise
        except (TypeError, ValueError) as error:
            raise ColumnError(f"{request.feature} can't be read as numbers ({error}); save it as float32") from error

    def _batches(self, request: BatchRequest) -> Iterator[FileBatch]:
        features = self._columns[request.feature]
        shape = _shape_of(features)
        others = {name: self._columns[name] for name in request.others}
        if not shape or (len(shape) == 1 and request.axes == 2 and not request.flat):
            raise ColumnError(
                f"{request.feature} has shape {list(shape)}; for flat vectors give one row's shape with --shape"
            )
        if _is_one_row(shape, request):
            features = to_tensor(features)[None]
            shape = (1, *shape)
            others = {name: _as_one_row(values, shape) for name, values in others.items()}
        else:
            others = {name: _as_rows(name, values, shape[0]) for name, values in others.items()}
        others = {name: values for name, values in others.items() if values is not None}
        row_size = max(math.prod(shape[1:]), 1)
        batch_rows = max(1, BATCH_VALUES // row_size)
        for start in range(0, shape[0], batch_rows):
            rows = slice(start, start + batch_rows)
            batch = features[rows]
            if request.flat and request.width and len(shape) == 2 and shape[1] % request.width == 0:
                batch = to_tensor(batch).reshape(len(batch), -1, request.width)
            axes = 2 if request.flat and np.ndim(batch[0]) == 2 else request.axes
            sequences = feature_sequences(request.feature, batch, axes)
            table = pa.table({name: to_column(name, values[rows]) for name, values in others.items()})
            yield FileBatch(table, sequences)


def _by_column(rows: list[Mapping[Any, Any]], file: Location) -> dict[Any, list[Any]]:
    names = rows[0].keys()
    for row in rows:
        if row.keys() != names:
            odd_name = min(map(str, row.keys() ^ names))
            raise DataError(f"Only some rows of {file} have {odd_name}.", "Give every row the same keys.")
    return {name: [row[name] for row in rows] for name in names}


def _has_no_rows(columns: dict[str, Any]) -> bool:
    sized = [values for values in columns.values() if not is_one_value(values)]
    if not sized:
        return not columns
    if len(columns) == 1 and getattr(sized[0], "ndim", 1) == 2:
        return False  # a lone [0, D] array is one row, which has no frames
    return all(len(values) == 0 for values in sized)


def _shape_of(features: Any) -> tuple[int, ...]:
    """The rows of a list may differ in length, so its first stands for them all."""
    if isinstance(features, list | tuple) and features:
        return (len(features), *np.shape(features[0]))
    return tuple(np.shape(features))


def _is_one_row(shape: tuple[int, ...], request: BatchRequest) -> bool:
    if len(shape) == 1:
        return True
    return len(shape) == request.axes and (not request.flat or shape[1] == request.width)


def _as_one_row(values: Any, shape: tuple[int, ...]) -> Any:
    """A lone entry is the row's own, unless the row has one frame, whose entry it may be."""
    if isinstance(values, Mapping):
        return None
    has_one_frame = shape[1] == 1
    if isinstance(values, torch.Tensor | np.ndarray):
        return values if values.shape == (1,) and not has_one_frame else values[None]
    return values if isinstance(values, list) and len(values) == 1 and not has_one_frame else [values]


def _as_rows(name: str, values: Any, rows: int) -> Any:
    """A single value stands for every row; settings and the like are left out."""
    if isinstance(values, Mapping) or values is None:
        return None
    if is_one_value(values):
        return [values] * rows
    if len(values) != rows:
        raise ColumnError(f"{name} has {len(values)} entries for {rows} rows")
    return values
