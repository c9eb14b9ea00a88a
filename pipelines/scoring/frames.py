"""Tables in memory: pandas, Polars and Arrow, each behind the same few methods."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from heads.rows import ColumnError
from heads.rows.conversion import feature_sequences, to_column
from heads.rows.sequences import Sequences, column_of
from pipelines.base.errors import UsageError
from pipelines.features.arrow_types import plain
from pipelines.features.tensor_columns import as_lists_of_vectors


class Frame(ABC):
    names: list[str]

    def __init__(self, frame: Any) -> None:
        self._frame, self.rows = frame, len(frame)

    @abstractmethod
    def _arrow(self, name: str, rows: slice) -> pa.Table:
        """With that one column."""

    @abstractmethod
    def with_keys(self, keys: Mapping[str, str], scores: pa.Table) -> Any:
        """A frame of this kind: the columns that `keys` maps our names to, as they are, and then `scores`."""

    def column(self, name: str, rows: slice) -> pa.Array:
        return plain(column_of(self._arrow(name, rows), name))

    def features(self, name: str, rows: slice, axes: int, flat_width: int | None) -> Sequences:
        """With a `flat_width`, each row is one vector, to be cut into positions."""
        table = self._arrow(name, rows)
        vectors = as_lists_of_vectors(column_of(table, name), table.field(name))
        return Sequences.from_arrow(vectors, flat_width, flat=flat_width is not None)


class ArrowFrame(Frame):
    def __init__(self, frame: pa.Table | pa.RecordBatch) -> None:
        super().__init__(pa.table(frame))
        self.names, self._is_batch = frame.column_names, isinstance(frame, pa.RecordBatch)

    def _arrow(self, name: str, rows: slice) -> pa.Table:
        return self._frame.select([name])[rows]

    def with_keys(self, keys: Mapping[str, str], scores: pa.Table) -> Any:
        columns = [*(self._frame[theirs] for theirs in keys.values()), *scores.columns]
        names = [*keys, *scores.column_names]
        if self._is_batch:
            return pa.record_batch([column.combine_chunks() for column in columns], names)
        return pa.table(columns, names)


class PolarsFrame(Frame):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self.names = frame.columns

    def _arrow(self, name: str, rows: slice) -> pa.Table:
        return self._frame[name][rows].to_frame().to_arrow()

    def with_keys(self, keys: Mapping[str, str], scores: pa.Table) -> Any:
        polars = sys.modules["polars"]
        key_columns = [self._frame[theirs].alias(ours) for ours, theirs in keys.items()]
        return polars.DataFrame([*key_columns, *polars.from_arrow(scores).get_columns()])


class PandasFrame(Frame):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.set_axis([str(name) for name in frame.columns], axis=1))
        self.names = list(self._frame.columns)

    def _arrow(self, name: str, rows: slice) -> pa.Table:
        values = self._frame[name].iloc[rows]
        return pa.table({name: to_column(name, values.tolist() if _holds_tensors(values) else values)})

    def features(self, name: str, rows: slice, axes: int, flat_width: int | None) -> Sequences:
        values = self._frame[name].iloc[rows]
        if not _holds_tensors(values):
            return super().features(name, rows, axes, flat_width)
        try:
            return feature_sequences(name, values.tolist(), axes)
        except ColumnError:  # as lists, a missing or misshapen row is found and named
            lists = pa.array([cell.tolist() if hasattr(cell, "ndim") else None for cell in values])
            return Sequences.from_arrow(lists, flat_width, flat=flat_width is not None)

    def with_keys(self, keys: Mapping[str, str], scores: pa.Table) -> Any:
        frame = scores.to_pandas().set_axis(self._frame.index)
        for place, (ours, theirs) in enumerate(keys.items()):
            frame.insert(place, ours, self._frame[theirs].array)
        return frame


def _holds_tensors(series: Any) -> bool:
    """Arrow takes lists and NumPy vectors, but not matrices or torch's tensors."""
    first = next((cell for cell in series if hasattr(cell, "__len__")), None) if series.dtype == object else None
    return hasattr(first, "detach") or (isinstance(first, np.ndarray) and first.ndim > 1)


def as_frame(frame: object) -> Frame:
    """A library that the caller has not imported can't have made it."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return ArrowFrame(frame)
    if pandas and isinstance(frame, pandas.DataFrame):
        return PandasFrame(frame)
    if polars and isinstance(frame, polars.DataFrame):
        return PolarsFrame(frame)
    raise UsageError(
        f"predict can't take a {type(frame).__name__}.",
        "Give it a pandas or Polars DataFrame, or an Arrow table. For files, use `score`.",
    )
