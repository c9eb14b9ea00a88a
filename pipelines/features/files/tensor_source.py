"""torch, NumPy and safetensors files, of many rows or of one, as batches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from heads.rows import ColumnError
from heads.rows.conversion import feature_sequences, is_one_value, to_column, to_tensor
from heads.rows.sequences import Sequences
from pipelines.base.errors import DataError
from pipelines.features.files.parquet_source import BATCH_VALUES, BatchRequest
from pipelines.features.files.tensor_files import load_tensors
from pipelines.storage.shard import Shard


class TensorSource:
    def __init__(self, shard: Shard, default_name: str) -> None:
        content = load_tensors(shard.file)
        if isinstance(content, list) and content and all(isinstance(row, Mapping) for row in content):
            if odd := next(
                (row.keys() ^ content[0].keys() for row in content if row.keys() != content[0].keys()), None
            ):
                raise DataError(
                    f"Only some rows of {shard.file} have {min(map(str, odd))}.", "Give every row the same keys."
                )
            content = {name: [row[name] for row in content] for name in content[0]}
        named = content if isinstance(content, Mapping) else {default_name: content}
        self._columns = {str(name): values for name, values in named.items()}
        self.names = list(self._columns)
        sized = [values for values in self._columns.values() if not is_one_value(values)]
        # A lone [0, D] array is one row, which has no frames.
        is_row = len(self._columns) == len(sized) == 1 and getattr(sized[0], "ndim", 1) == 2
        self.is_empty = not is_row and not any(map(len, sized)) and bool(sized or not self.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._columns = {}

    def batches(self, request: BatchRequest) -> Iterator[tuple[pa.Table, Sequences]]:
        feature, axes, width, flat = request.feature, request.axes, request.width, request.flat
        try:
            yield from self._batches(feature, request.others, axes, width, flat)
        except ColumnError:
            raise
        except (TypeError, ValueError) as error:
            raise ColumnError(f"{feature} can't be read as numbers ({error}); save it as float32") from error

    def _batches(
        self, feature: str, others: list[str], axes: int, width: int | None, flat: bool
    ) -> Iterator[tuple[pa.Table, Sequences]]:
        features = self._columns[feature]
        listed = isinstance(features, list | tuple) and len(features) > 0
        shape = (len(features), *np.shape(features[0])) if listed else tuple(np.shape(features))
        columns = {name: self._columns[name] for name in others}
        if not shape or (len(shape) == 1 and axes == 2 and not flat):
            raise ColumnError(f"{feature} has shape {list(shape)}; for flat vectors give one row's shape with --shape")
        if len(shape) == 1 or (len(shape) == axes and (not flat or shape[1] == width)):
            features, shape = to_tensor(features)[None], (1, *shape)
            columns = {name: _as_one_row(values, shape) for name, values in columns.items()}
        else:
            columns = {name: _as_rows(name, values, shape[0]) for name, values in columns.items()}
        batch_rows = max(1, BATCH_VALUES // max(math.prod(shape[1:]), 1))
        for start in range(0, shape[0], batch_rows):
            rows = slice(start, start + batch_rows)
            batch = features[rows]
            if flat and width and len(shape) == 2 and shape[1] % width == 0:
                batch = to_tensor(batch).reshape(len(batch), -1, width)
            sequences = feature_sequences(feature, batch, 2 if flat and np.ndim(batch[0]) == 2 else axes)
            table = pa.table(
                {name: to_column(name, values[rows]) for name, values in columns.items() if values is not None}
            )
            yield table, sequences


def _as_one_row(values: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(values, Mapping):
        return None
    if isinstance(values, torch.Tensor | np.ndarray):
        return values if values.shape == (1,) and shape[1] != 1 else values[None]
    return values if isinstance(values, list) and len(values) == 1 and shape[1] != 1 else [values]


def _as_rows(name: str, values: Any, rows: int) -> Any:
    """A single value stands for every row; settings and the like are left out."""
    if isinstance(values, Mapping) or values is None:
        return None
    if is_one_value(values):
        return [values] * rows
    if len(values) != rows:
        raise ColumnError(f"{name} has {len(values)} entries for {rows} rows")
    return values
