"""Ordinary Parquet, whoever wrote it, as batches of bounded size."""

import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heads.rows import ColumnError
from heads.rows.sequences import Sequences, column_of, is_list
from pipelines.features.arrow_types import is_spark_vector, plain
from pipelines.features.files.parquet_notes import ParquetNotes
from pipelines.storage.shard import Shard, overlapping_groups, read_errors

BATCH_VALUES = 8 << 20
GARBLED_FOOTER = (ValueError, KeyError, TypeError, AttributeError)
# Polars decodes lists up to twenty times as fast as pyarrow, but takes a millisecond to start, holds whole
# row groups and verifies no checksum. So it gets unchecksummed runs of this many feature values.
POLARS_VALUES = range(1 << 17, 128 << 20)
# In a Thrift page header, a fourth 32-bit field after the type and the two sizes is the checksum.
CHECKSUMMED_PAGE = re.compile(rb"(?:\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")


@dataclasses.dataclass(frozen=True)
class BatchRequest:
    """What to read from a file of features, under the file's own names."""

    feature: str
    others: list[str]
    axes: int  # of one row's features
    width: int | None
    flat: bool  # plain vectors are to be cut into frames of `width`
    numbered: Collection[str]
    zone: str | None


@dataclasses.dataclass
class _Run:
    """Neighbouring row groups, enough for a batch. `ranges` are their features' offsets and sizes."""

    first_row: int
    rows: int = 0
    values: int = 0
    groups: list[int] = dataclasses.field(default_factory=list)
    ranges: list[tuple[int, int]] = dataclasses.field(default_factory=list)


class ParquetSource:
    def __init__(self, shard: Shard) -> None:
        self._part = shard
        with read_errors(shard.file, *GARBLED_FOOTER):
            self._content = shard.file.filesystem.open_input_file(shard.file.path)
            self._file = pq.ParquetFile(
                self._content, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            self._notes = ParquetNotes(self._file)
        self.names, self.is_empty = self._notes.names, not self._file.metadata.num_rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._content.close()

    def batches(self, request: BatchRequest) -> Iterator[tuple[pa.Table, Sequences]]:
        feature, notes = request.feature, self._notes
        if not notes.stored([feature]):
            raise ColumnError(f"{feature} is the table's index; expected a list for each row")
        field, row = self._file.schema_arrow.field(feature), self._part.rows[0] if self._part.rows else 0
        with read_errors(self._part.file):
            for run in self._runs(feature):
                for table in self._tables(run, feature, notes.stored(request.others)):
                    vectors = _vectors(column_of(table, feature), field)
                    is_flat = is_list(vectors.type) and not is_list(vectors.type.value_type)
                    if is_flat and request.axes == 2 and not request.flat and len(vectors.flatten()):
                        raise ColumnError(f"{feature} holds flat vectors; give one row's shape with --shape")
                    rows = range(row, row := row + len(table))
                    others = notes.restore(table, request.others, rows, request.numbered, request.zone)
                    yield others, Sequences.from_arrow(vectors, request.width, request.flat)

    def table(self, names: list[str], numbered: Collection[str], zone: str | None) -> pa.Table:
        """Whole columns, of a file without features."""
        with read_errors(self._part.file):
            stored = self._file.read(self._notes.stored(names))
        return self._notes.restore(stored, names, range(self._file.metadata.num_rows), numbered, zone)

    def _runs(self, feature: str) -> Iterator[_Run]:
        metadata, schema = self._file.metadata, self._file.schema
        leaves = [index for index in range(len(schema)) if f"{schema.column(index).path}.".startswith(f"{feature}.")]
        run = _Run(self._part.rows[0] if self._part.rows else 0)
        for group, _, rows in overlapping_groups(metadata, self._part):
            chunks = [metadata.row_group(group).column(leaf) for leaf in leaves]
            run.groups.append(group)
            run.ranges += [(c.dictionary_page_offset or c.data_page_offset, c.total_compressed_size) for c in chunks]
            run.rows += rows
            run.values += sum(chunk.num_values for chunk in chunks)
            if run.values >= BATCH_VALUES:
                yield run
                run = _Run(run.first_row + run.rows)
        if run.rows:
            yield run

    def _tables(self, run: _Run, feature: str, others: list[str]) -> Iterator[pa.Table]:
        batch_rows = math.ceil(run.rows / max(1, round(run.values / BATCH_VALUES)))
        suits_polars = run.values in POLARS_VALUES and len(run.ranges) == len(run.groups)
        streamed = self._streamed(run, batch_rows, [*others, feature])
        if not suits_polars or CHECKSUMMED_PAGE.match(self._content.read_at(32, run.ranges[0][0])):
            yield from streamed
            return
        import polars as pl  # read_errors a cache never needs it

        malformed = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
        try:
            with self._local_file(run) as path:
                scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
                column = scan.select(pl.nth(self.names.index(feature))).slice(run.first_row, run.rows).collect()
        except malformed:  # some column has a type that Polars lacks; or the file is damaged, and pyarrow will say so
            yield from streamed
            return
        table = self._file.read_row_groups(run.groups, others, use_threads=False)
        table = table.append_column(feature, column.to_arrow()[0]) if others else column.to_arrow()
        for row in range(0, len(table), batch_rows):
            yield table[row : row + batch_rows]

    def _streamed(self, run: _Run, batch_rows: int, names: list[str]) -> Iterator[pa.Table]:
        for batch in self._file.iter_batches(batch_rows, run.groups, names, use_threads=False):
            yield pa.Table.from_batches([batch])

    @contextmanager
    def _local_file(self, run: _Run) -> Iterator[str]:
        """A path for Polars. Of a remote file, just the run's features and the footer, in a sparse copy."""
        if self._part.file.is_local:
            yield self._part.file.path
            return
        footer = self._file.metadata.serialized_size + 8
        with tempfile.NamedTemporaryFile() as sparse:
            for offset, length in (*run.ranges, (self._content.size() - footer, footer)):
                sparse.seek(offset)
                sparse.write(self._content.read_at(length, offset))
            sparse.flush()
            yield sparse.name


def _vectors(column: pa.Array, field: pa.Field) -> pa.Array:
    """Tensor columns, which store each row flat, as lists of vectors. Other columns as they are."""
    if pa.types.is_struct(column.type) and {"data", "shape"} <= set(column.type.names):
        widths = [shape[-1] if shape else 1 for shape in pc.struct_field(column, "shape").to_pylist()]
        return _cut(pc.struct_field(column, "data"), np.array(widths))
    item = getattr(column.type, "value_type", column.type)
    if is_spark_vector(item) or "list_view" in str(column.type) or isinstance(item, pa.BaseExtensionType):
        return plain(column)
    shape = _tensor_shape(field)
    if not shape or len(shape) < 2 or is_list(column.type.value_type):
        return column
    if len(shape) > 2:
        raise ColumnError(f"{field.name} has rows of shape {shape}; a row has at most two axes")
    if getattr(field.type, "permutation", None) == [1, 0]:
        stored = np.arange(len(column) * math.prod(shape)).reshape(-1, *shape)
        column = pa.FixedSizeListArray.from_arrays(column.flatten().take(stored.mT.ravel()), math.prod(shape))
        shape = shape[::-1]
    return _cut(column, np.full(len(column), shape[-1]))


def _tensor_shape(field: pa.Field) -> list[int] | None:
    """Ray's tensor type is registered only in a process that has imported Ray Data."""
    if hasattr(field.type, "shape"):
        return list(field.type.shape)
    described = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    return list(json.loads(described)) if re.fullmatch(rb"\[[\d, ]+\]", described) else None


def _cut(flat: pa.Array, widths: np.ndarray) -> pa.Array:
    counts = pc.list_value_length(flat).fill_null(0).to_numpy() // widths.clip(min=1)
    vectors = pa.LargeListArray.from_arrays(np.r_[0, np.repeat(widths, counts).cumsum()], flat.flatten())
    return pa.LargeListArray.from_arrays(np.r_[0, counts.cumsum()], vectors)
