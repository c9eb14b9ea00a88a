"""One cache file: plain Parquet, with each row's features as a single binary value.

Reading needs no torch, so the tasks that stream training data start quickly.
"""

import base64
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from heads.checksums import checksum
from heads.rows.windows import MOST_SLOTS
from pipelines.base.errors import DataError, require_known_format
from pipelines.features.cache.erased import require_not_erased
from pipelines.features.cache.record import DataFile, Layout
from pipelines.storage.location import Location
from pipelines.storage.shard import GroupSlice, Shard, overlapping_groups, read_errors

FORMAT_VERSION = 4
FOOTER_KEY = "riskheads"
ROW_GROUP_BYTES = 16 << 20
PAGE_BYTES = 1 << 20
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
RAGGED = -1
NEW_FRAMES = "_new_frames"  # a column beside windows: how many frames each one's value has
TYPICAL_RAGGED_LENGTH = 8
Bytes = NDArray[np.uint8]
Counts = NDArray[Any]


@dataclass(frozen=True)
class Encoding:
    """How to view the bytes of `column` as one row's tensor. `shape` starts with RAGGED if rows differ in length.

    With a `window`, a row has only the frames that the row before lacks, and finds the rest there.
    """

    column: str
    dtype: str
    shape: tuple[int, ...]
    window: int | None = None

    @property
    def vector_bytes(self) -> int:
        return self.shape[-1] * ITEM_BYTES[self.dtype]

    @property
    def typical_row_bytes(self) -> int:
        """Exact, unless the rows are ragged."""
        if len(self.shape) == 1:
            return self.vector_bytes
        length = TYPICAL_RAGGED_LENGTH if self.shape[0] == RAGGED else self.shape[0]
        return length * self.vector_bytes


@dataclass(frozen=True)
class FileFormat:
    """What all the rows of one file have in common."""

    schema: pa.Schema
    encoding: Encoding
    layout: Layout
    inputs_given: dict[str, bool]

    def to_json(self) -> dict[str, Any]:
        """The part of the footer that is known before any row is."""
        return {
            **asdict(self.layout),
            "inputs_given": self.inputs_given,
            **asdict(self.encoding),
            "format_version": FORMAT_VERSION,
        }


@dataclass(frozen=True)
class _Footer:
    """What a reader needs of the JSON under FOOTER_KEY."""

    format_version: int
    encoding: Encoding
    inputs_given: dict[str, bool] | None
    digest: str | None
    row_group_hashes: list[str]

    @classmethod
    def of(cls, metadata: pq.FileMetaData) -> Self:
        stored = json.loads(metadata.metadata[FOOTER_KEY.encode()])
        return cls(
            encoding=Encoding(stored["column"], stored["dtype"], tuple(stored["shape"]), stored.get("window")),
            inputs_given=stored.get("inputs_given"),
            row_group_hashes=stored["row_group_hashes"],
            digest=stored.get("digest"),
            format_version=stored["format_version"],
        )


class CacheFileWriter:
    """The file appears at `finish`; leaving `cleanup` before that leaves nothing behind."""

    def __init__(self, file: Location, file_format: FileFormat) -> None:
        schema = file_format.schema
        encoding = file_format.encoding
        self.file = file
        self.format = file_format
        self.rows = 0
        self.bytes = 0
        self._column, self._window = encoding.column, encoding.window
        self._digest = xxhash.xxh3_128(json.dumps([file_format.to_json(), str(schema)], sort_keys=True).encode())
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
                write_batch_size=max(1, PAGE_BYTES // encoding.typical_row_bytes),
            )
        )

    def write(self, table: pa.Table, content_digest: str) -> None:
        self._digest.update(content_digest.encode())
        self.rows += len(table)
        self.bytes += pc.sum(pc.binary_length(table[self._column])).as_py()
        self._waiting.append(table)
        while self._group_is_full():
            self._write_group()

    def _group_is_full(self) -> bool:
        """A batch of windows stays in one row group, since they lean on each other."""
        waiting_bytes = self.bytes - self._bytes_written
        if not self._window:
            return waiting_bytes >= ROW_GROUP_BYTES
        return 2 * waiting_bytes >= ROW_GROUP_BYTES or 2 * sum(map(len, self._waiting)) * self._window >= MOST_SLOTS

    def _write_group(self) -> None:
        waiting = pa.concat_tables(self._waiting)
        ends = pc.binary_length(waiting[self._column]).to_numpy().cumsum(dtype=np.int64)
        rows = len(ends) if self._window else max(1, int(ends.searchsorted(ROW_GROUP_BYTES, "right")))
        group = waiting[:rows]
        self._waiting = [waiting[rows:]]
        self._bytes_written += int(ends[rows - 1])
        self._group_hashes.append(_hash(group[self._column]))
        self._writer.write_table(group)

    def finish(self) -> DataFile:
        """Make the file visible."""
        with self.cleanup:
            if self.bytes > self._bytes_written:
                self._write_group()
            content = self._digest.hexdigest()
            footer = self.format.to_json() | {"digest": content, "row_group_hashes": self._group_hashes}
            self._writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})
            self._writer.close()
            with pa.OSFile(str(self._staged)) as written:
                sums = _footer_checksum(written) + _small_columns_checksum(written, pq.read_metadata(written))
        return DataFile(content, self.rows, self.bytes, sums)


class _BinaryValues(NamedTuple):
    content: Bytes  # the values end to end
    edges: Counts  # where each starts, and the last stops


def _binary_values(column: pa.Array) -> _BinaryValues:
    """Without a copy."""
    if pa.types.is_fixed_size_binary(column.type):
        edges = np.arange(column.offset, column.offset + len(column) + 1) * column.type.byte_width
    else:
        edges = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
    whole_buffer = np.frombuffer(column.buffers()[-1], np.uint8)
    return _BinaryValues(whole_buffer[edges[0] : edges[-1]], edges - edges[0])


def _hash(features: pa.ChunkedArray) -> str:
    running = xxhash.xxh3_64()
    for chunk in features.chunks:
        if len(chunk):
            running.update(_binary_values(chunk).content.data)
    return running.hexdigest()


def _footer_checksum(file: pa.NativeFile) -> str:
    """A Parquet file ends in its footer, four bytes for the footer's length, and four for a magic number."""
    size = file.size()
    stated_length = int.from_bytes(file.read_at(4, max(0, size - 8)), "little")
    length = min(size, stated_length + 8)
    return checksum(file.read_at(length, size - length))


def _small_columns_checksum(file: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """With their page headers, which Parquet's own checksums leave out. The features are the last column."""
    running = xxhash.xxh3_128()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        first = group.column(0)
        features = group.column(group.num_columns - 1)
        start = first.dictionary_page_offset or first.data_page_offset
        running.update(file.read_at(features.data_page_offset - start, start))
    return running.hexdigest()


class CacheFile:
    def __init__(self, file: Location, shard: Shard | None = None) -> None:
        """Given a `shard` of it, the file is checked against what its record says. Features are checked in any case."""
        self.file = file
        expected = shard.checksum if shard else None
        with self._read_errors():
            self._source = file.mapped()
            if expected and not expected.startswith(_footer_checksum(self._source)):
                raise ValueError("its footer fails its checksum")
            self._parquet = pq.ParquetFile(self._source, page_checksum_verification=True, pre_buffer=not file.is_local)
            if expected and not expected.endswith(_small_columns_checksum(self._source, self._parquet.metadata)):
                raise ValueError("its keys or labels fail their checksum")
            self._footer = _Footer.of(self._parquet.metadata)
            self.encoding = self._footer.encoding
            self.inputs_given = self._footer.inputs_given
            if shard and shard.fingerprint and not expected:
                self._require_consistent(shard)
        require_known_format(file, self._footer.format_version, FORMAT_VERSION)
        of_features = (self.encoding.column, NEW_FRAMES)
        self.small_columns = [name for name in self._parquet.schema_arrow.names if name not in of_features]

    def _require_consistent(self, shard: Shard) -> None:
        """A footer of version 1 has no checksum, but it says most things twice."""
        metadata = self._parquet.metadata
        schema = self._parquet.schema_arrow
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"])))
        rows = sum(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        rows_needed = shard.rows.stop if shard.rows else 0
        if (
            written.names != schema.names
            or rows != metadata.num_rows
            or rows < rows_needed
            or self._footer.digest != shard.fingerprint
            or schema.field(self.encoding.column).type != pa.binary(self.encoding.typical_row_bytes)
        ):
            raise ValueError("its footer contradicts itself or its record")

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        remedy = (
            "Restore it from a backup. Or delete it, and import or write its sources again; "
            "`riskheads forget` retires a source that you no longer have."
        )
        try:
            with read_errors(self.file, KeyError, TypeError, ValueError, IndexError, remedy=remedy):
                yield
        except (DataError, OSError):
            require_not_erased([self.file])
            raise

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

    def window_ends(self, group: int) -> Counts:
        """Where each row stops among the frames of a row group."""
        ends: Counts = self.columns(group, [NEW_FRAMES])[NEW_FRAMES].to_numpy().cumsum()
        return ends

    def features(self, group: int, rows: Counts, lengths: Counts) -> Bytes:
        """The first `lengths` vectors of the `rows` of a row group, end to end. Of windows, the last.

        Verified by the footer's hash, in a tenth of the time that page checksums take.
        """
        with self._read_errors():
            unverified = pq.ParquetFile(self._source, metadata=self._parquet.metadata, pre_buffer=False)
            column = unverified.read_row_group(group, [self.encoding.column], use_threads=False)[0]
            if _hash(column) != self._footer.row_group_hashes[group]:
                raise ValueError(f"the features in row group {group} fail their checksum")
            content, edges = _binary_values(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
            sizes = lengths * self.encoding.vector_bytes
            starts = edges[rows + 1] - sizes if self.encoding.window else edges[rows]
            stops = starts + sizes
            if (starts < 0).any() or (stops > edges[rows + 1]).any():
                raise ValueError(f"the features in row group {group} are shorter than their masks")
        are_adjacent = (starts[1:] == stops[:-1]).all()
        if are_adjacent:
            return content[starts[0] : stops[-1]]
        row_bytes = edges[1]
        if self.encoding.shape[0] != RAGGED and (stops - starts == row_bytes).all():
            return content.reshape(-1, row_bytes)[rows].ravel()
        return np.concatenate([content[start:stop] for start, stop in zip(starts, stops, strict=True)])
