"""One cache file: plain Parquet, with each row's features as a single binary value.

Reading needs no torch, so the tasks that stream training data start quickly.
"""

import base64
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from heads.checksums import checksum
from pipelines.base.errors import require_known_format
from pipelines.features.cache.record import DataFile
from pipelines.storage.location import Location
from pipelines.storage.shard import GroupSlice, Shard, overlapping_groups, read_errors

FORMAT_VERSION = 2
FOOTER_KEY = "riskheads"
ROW_GROUP_BYTES = 16 << 20
PAGE_BYTES = 1 << 20
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
RAGGED = -1
Bytes = NDArray[np.uint8]
Counts = NDArray[Any]


@dataclass(frozen=True)
class Encoding:
    """How to view the bytes of `column` as one row's tensor. `shape` starts with RAGGED if rows differ in length."""

    column: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def vector_bytes(self) -> int:
        return self.shape[-1] * ITEM_BYTES[self.dtype]


class CacheFileWriter:
    """The file appears at `finish`; leaving `cleanup` before that leaves nothing behind."""

    def __init__(self, file: Location, schema: pa.Schema, encoding: Encoding, footer: dict[str, Any]) -> None:
        self.file, self.schema, self.encoding, self.footer = file, schema, encoding, footer
        self.rows = self.bytes = 0
        self._described = footer | vars(encoding) | {"format_version": FORMAT_VERSION}
        self._digest = xxhash.xxh3_128(json.dumps([self._described, str(schema)], sort_keys=True).encode())
        self._waiting: list[pa.Table] = []
        self._bytes_written = 0
        self._group_hashes: list[str] = []
        small = [name for name in schema.names if name != encoding.column]
        self.cleanup = ExitStack()
        self._staged = self.cleanup.enter_context(file.staged())
        self._writer = self.cleanup.enter_context(
            pq.ParquetWriter(
                self._staged,
                schema,
                compression=dict.fromkeys(small, "zstd") | {encoding.column: "none"},
                use_dictionary=small,
                write_statistics=small,
                write_page_checksum=True,
                write_batch_size=max(1, PAGE_BYTES // (encoding.vector_bytes * _typical_length(encoding))),
            )
        )

    def write(self, table: pa.Table, content_digest: str) -> None:
        self._digest.update(content_digest.encode())
        self.rows += len(table)
        self.bytes += pc.sum(pc.binary_length(table[self.encoding.column])).as_py()
        self._waiting.append(table)
        while self.bytes - self._bytes_written >= ROW_GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        waiting = pa.concat_tables(self._waiting)
        ends = pc.binary_length(waiting[self.encoding.column]).to_numpy().cumsum(dtype=np.int64)
        rows = max(1, int(ends.searchsorted(ROW_GROUP_BYTES, "right")))
        group, self._waiting = waiting[:rows], [waiting[rows:]]
        self._bytes_written += int(ends[rows - 1])
        self._group_hashes.append(_hash(group[self.encoding.column]))
        self._writer.write_table(group)

    def finish(self) -> DataFile:
        """Make the file visible."""
        with self.cleanup:
            if self.bytes > self._bytes_written:
                self._write_group()
            content = self._digest.hexdigest()
            footer = self._described | {"digest": content, "row_group_hashes": self._group_hashes}
            self._writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})
            self._writer.close()
            with pa.OSFile(str(self._staged)) as written:
                sums = _footer_checksum(written) + _small_columns_checksum(written, pq.read_metadata(written))
        return DataFile(content, self.rows, self.bytes, sums)


def _typical_length(encoding: Encoding) -> int:
    return 1 if len(encoding.shape) == 1 else 8 if encoding.shape[0] == RAGGED else encoding.shape[0]


def _bytes_and_edges(column: pa.Array) -> tuple[Bytes, Counts]:
    """The values end to end, with no copy, and where each starts and the last stops."""
    if pa.types.is_fixed_size_binary(column.type):
        edges = np.arange(column.offset, column.offset + len(column) + 1) * column.type.byte_width
    else:
        edges = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
    return np.frombuffer(column.buffers()[-1], np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def _hash(features: pa.ChunkedArray) -> str:
    running = xxhash.xxh3_64()
    for chunk in filter(len, features.chunks):
        running.update(_bytes_and_edges(chunk)[0].data)
    return running.hexdigest()


def _footer_checksum(file: pa.NativeFile) -> str:
    size = file.size()
    length = min(size, 8 + int.from_bytes(file.read_at(4, max(0, size - 8)), "little"))
    return checksum(file.read_at(length, size - length))


def _small_columns_checksum(file: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """With their page headers, which Parquet's own checksums leave out. The features are the last column."""
    running = xxhash.xxh3_128()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        first, features = group.column(0), group.column(group.num_columns - 1)
        start = first.dictionary_page_offset or first.data_page_offset
        running.update(file.read_at(features.data_page_offset - start, start))
    return running.hexdigest()


class CacheFile:
    def __init__(self, file: Location, shard: Shard | None = None) -> None:
        """Given a `shard` of it, the file is checked against what its record says. Features are checked in any case."""
        self.file, expected = file, shard.checksum if shard else None
        with self._read_errors():
            self._source = file.mapped()
            if expected and not expected.startswith(_footer_checksum(self._source)):
                raise ValueError("its footer fails its checksum")
            self._parquet = pq.ParquetFile(self._source, page_checksum_verification=True, pre_buffer=not file.is_local)
            if expected and not expected.endswith(_small_columns_checksum(self._source, self._parquet.metadata)):
                raise ValueError("its keys or labels fail their checksum")
            footer = json.loads(self._parquet.metadata.metadata[FOOTER_KEY.encode()])
            self.encoding = Encoding(footer["column"], footer["dtype"], tuple(footer["shape"]))
            self.inputs_given: dict[str, bool] | None = footer.get("inputs_given")
            self._hashes = footer["row_group_hashes"]
            if shard and shard.fingerprint and not expected:
                self._require_consistent(footer, shard)
        require_known_format(file, footer["format_version"], FORMAT_VERSION)
        self.small_columns = [name for name in self._parquet.schema_arrow.names if name != self.encoding.column]

    def _require_consistent(self, footer: dict[str, Any], shard: Shard) -> None:
        """A footer of version 1 has no checksum, but it says most things twice."""
        metadata, schema = self._parquet.metadata, self._parquet.schema_arrow
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"])))
        rows = sum(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        row_bytes = self.encoding.vector_bytes * _typical_length(self.encoding)
        if (
            (written.names, rows, footer["digest"]) != (schema.names, metadata.num_rows, shard.fingerprint)
            or schema.field(self.encoding.column).type != pa.binary(row_bytes)
            or rows < (shard.rows or (0, 0))[1]
        ):
            raise ValueError("its footer contradicts itself or its record")

    def _read_errors(self) -> AbstractContextManager[None]:
        remedy = (
            "Restore it from a backup. Or delete it, and import or write its sources again; "
            "`riskheads forget` retires a source that you no longer have."
        )
        return read_errors(self.file, KeyError, TypeError, ValueError, IndexError, remedy=remedy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    def groups(self, shard: Shard) -> Iterator[GroupSlice]:
        return overlapping_groups(self._parquet.metadata, shard)

    def columns(self, group: int | None, names: list[str]) -> pa.Table:
        """Of one row group, or of all."""
        groups = range(self._parquet.num_row_groups) if group is None else [group]
        with self._read_errors():
            table = self._parquet.read_row_groups(groups, names, use_threads=False).replace_schema_metadata()
            table.validate(full=True)
            if len(table) != sum(self._parquet.metadata.row_group(index).num_rows for index in groups):
                raise ValueError("it has fewer rows than its footer says")
        return table

    def features(self, group: int, rows: Counts, lengths: Counts) -> Bytes:
        """The first `lengths` vectors of the `rows` of a row group, end to end.

        Verified by the footer's hash, in a tenth of the time that page checksums take.
        """
        with self._read_errors():
            unverified = pq.ParquetFile(self._source, metadata=self._parquet.metadata, pre_buffer=False)
            column = unverified.read_row_group(group, [self.encoding.column], use_threads=False)[0]
            if _hash(column) != self._hashes[group]:
                raise ValueError(f"the features in row group {group} fail their checksum")
            content, edges = _bytes_and_edges(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
            starts, stops = edges[rows], edges[rows] + lengths * self.encoding.vector_bytes
            if (stops > edges[rows + 1]).any():
                raise ValueError(f"the features in row group {group} are shorter than their masks")
        if (starts[1:] == stops[:-1]).all():
            return content[starts[0] : stops[-1]]
        if (stops - starts == edges[1]).all() and self.encoding.shape[0] != RAGGED:
            return content.reshape(-1, edges[1])[rows].ravel()
        return np.concatenate([content[start:stop] for start, stop in zip(starts, stops, strict=True)])
