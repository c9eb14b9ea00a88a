"""Ordinary Parquet, whoever wrote it, as batches of bounded size."""

import math
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from heads.rows import ColumnError
from heads.rows.sequences import Sequences, column_of, is_list
from pipelines.features.files.batches import BATCH_VALUES, BatchRequest, FileBatch
from pipelines.features.files.parquet_notes import ParquetNotes
from pipelines.features.tensor_columns import as_lists_of_vectors
from pipelines.storage.shard import Shard, overlapping_groups, read_errors

GARBLED_FOOTER = (ValueError, KeyError, TypeError, AttributeError)
# Polars decodes lists up to twenty times as fast as pyarrow, but takes a millisecond to start, holds whole
# row groups and verifies no checksum. So it gets unchecksummed runs of this many feature values.
POLARS_VALUES = range(1 << 17, 128 << 20)


class _ByteRange(NamedTuple):
    offset: int
    size: int


@dataclass
class _Run:
    """Neighbouring row groups, enough for a batch."""

    first_row: int
    rows: int = 0
    values: int = 0
    groups: list[int] = field(default_factory=list)
    feature_chunks: list[_ByteRange] = field(default_factory=list)


class ParquetSource:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        with read_errors(shard.file, *GARBLED_FOOTER):
            self._content = shard.file.filesystem.open_input_file(shard.file.path)
            self._file = pq.ParquetFile(
                self._content, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            self._notes = ParquetNotes(self._file)
        self.names = self._notes.names
        self.is_empty = not self._file.metadata.num_rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._content.close()

    def batches(self, request: BatchRequest) -> Iterator[FileBatch]:
        feature = request.feature
        if not self._notes.stored([feature]):
            raise ColumnError(f"{feature} is the table's index; expected a list for each row")
        feature_field = self._file.schema_arrow.field(feature)
        next_row = self._shard.first_row
        with read_errors(self._shard.file):
            for run in self._runs(feature):
                for table in self._tables(run, feature, self._notes.stored(request.others)):
                    vectors = as_lists_of_vectors(column_of(table, feature), feature_field)
                    is_flat = is_list(vectors.type) and not is_list(vectors.type.value_type)
                    if is_flat and request.axes == 2 and not request.flat and len(vectors.flatten()):
                        raise ColumnError(f"{feature} holds flat vectors; give one row's shape with --shape")
                    rows = range(next_row, next_row + len(table))
                    next_row = rows.stop
                    others = self._notes.restore(table, request.others, rows, request.numbered, request.zone)
                    yield FileBatch(others, Sequences.from_arrow(vectors, request.width, request.flat))

    def table(self, names: list[str], numbered: Collection[str], zone: str | None) -> pa.Table:
        """Whole columns, of a file without features."""
        with read_errors(self._shard.file):
            stored = self._file.read(self._notes.stored(names))
        return self._notes.restore(stored, names, range(self._file.metadata.num_rows), numbered, zone)

    def _runs(self, feature: str) -> Iterator[_Run]:
        metadata = self._file.metadata
        schema = self._file.schema
        leaves = [index for index in range(len(schema)) if f"{schema.column(index).path}.".startswith(f"{feature}.")]
        run = _Run(self._shard.first_row)
        for part in overlapping_groups(metadata, self._shard):
            run.groups.append(part.group)
            run.rows += part.stop - part.start
            for leaf in leaves:
                chunk = metadata.row_group(part.group).column(leaf)
                offset = chunk.dictionary_page_offset or chunk.data_page_offset
                run.feature_chunks.append(_ByteRange(offset, chunk.total_compressed_size))
                run.values += chunk.num_values
            if run.values >= BATCH_VALUES:
                yield run
                run = _Run(run.first_row + run.rows)
        if run.rows:
            yield run

    def _tables(self, run: _Run, feature: str, others: list[str]) -> Iterator[pa.Table]:
        batch_count = max(1, round(run.values / BATCH_VALUES))
        batch_rows = math.ceil(run.rows / batch_count)
        features = self._read_with_polars(run, feature) if self._suits_polars(run) else None
        if features is None:
            for batch in self._file.iter_batches(batch_rows, run.groups, [*others, feature], use_threads=False):
                yield pa.Table.from_batches([batch])
            return
        table = features
        if others:
            table = self._file.read_row_groups(run.groups, others, use_threads=False)
            table = table.append_column(feature, features[0])
        for row in range(0, len(table), batch_rows):
            yield table[row : row + batch_rows]

    def _suits_polars(self, run: _Run) -> bool:
        has_one_leaf = len(run.feature_chunks) == len(run.groups)
        if run.values not in POLARS_VALUES or not has_one_leaf:
            return False
        from pipelines.features.files.page_headers import HEADER_START_BYTES, lacks_checksum  # a cache needs no Thrift

        return lacks_checksum(self._content.read_at(HEADER_START_BYTES, run.feature_chunks[0].offset))

    def _read_with_polars(self, run: _Run, feature: str) -> pa.Table | None:
        """None if some column has a type that Polars lacks; or if the file is damaged, which pyarrow will say."""
        import polars as pl  # reading a cache never needs it

        try:
            with self._local_file(run) as path:
                scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
                column = scan.select(pl.nth(self.names.index(feature))).slice(run.first_row, run.rows).collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
            return None
        return column.to_arrow()

    @contextmanager
    def _local_file(self, run: _Run) -> Iterator[str]:
        """A path for Polars. Of a remote file, just the run's features and the footer, in a sparse copy."""
        if self._shard.file.is_local:
            yield self._shard.file.path
            return
        footer_size = self._file.metadata.serialized_size + 8  # its length and the magic number follow it
        footer = _ByteRange(self._content.size() - footer_size, footer_size)
        with tempfile.NamedTemporaryFile() as sparse:
            for piece in (*run.feature_chunks, footer):
                sparse.seek(piece.offset)
                sparse.write(self._content.read_at(piece.size, piece.offset))
            sparse.flush()
            yield sparse.name
