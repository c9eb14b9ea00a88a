"""One cache file: plain Parquet, with each row's features as a single fixed-size binary value.

Reading needs no torch, so the tasks that stream training data start quickly.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pipelines.base.errors import require_known_format
from pipelines.base.storage import Location
from pipelines.data.part import Part, reading

FORMAT_VERSION = 1
FOOTER_KEY = "riskheads"
ROW_GROUP_BYTES = 16 << 20
PAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Encoding:
    """How to view the bytes of `column` as one row's tensor."""

    column: str
    dtype: str
    shape: tuple[int, ...]


class CacheFileWriter:
    """The file appears at `finish`; leaving `cleanup` before that leaves nothing behind."""

    def __init__(self, file: Location, schema: pa.Schema, encoding: Encoding, footer: dict[str, Any]) -> None:
        self.file, self.schema, self.encoding = file, schema, encoding
        self.rows = self.bytes = 0
        self._footer = footer | vars(encoding) | {"format_version": FORMAT_VERSION}
        self._digest = xxhash.xxh3_128(json.dumps([self._footer, str(schema)], sort_keys=True).encode())
        self._row_bytes = schema.field(encoding.column).type.byte_width
        self._group_rows = max(1, ROW_GROUP_BYTES // self._row_bytes)
        self._waiting = schema.empty_table()
        self._group_hashes: list[str] = []
        small = [name for name in schema.names if name != encoding.column]
        self.cleanup = ExitStack()
        self._writer = self.cleanup.enter_context(
            pq.ParquetWriter(
                self.cleanup.enter_context(file.staged()),
                schema,
                compression=dict.fromkeys(small, "zstd") | {encoding.column: "none"},
                use_dictionary=small,
                write_statistics=small,
                write_page_checksum=True,
                write_batch_size=max(1, PAGE_BYTES // self._row_bytes),
            )
        )

    def write(self, table: pa.Table, content_digest: str) -> None:
        self._digest.update(content_digest.encode())
        self.rows += len(table)
        self.bytes += len(table) * self._row_bytes
        self._waiting = pa.concat_tables([self._waiting, table])
        while len(self._waiting) >= self._group_rows:
            self._write_group()

    def _write_group(self) -> None:
        group, self._waiting = self._waiting[: self._group_rows], self._waiting[self._group_rows :]
        self._group_hashes.append(_hash(group[self.encoding.column]))
        self._writer.write_table(group)

    def finish(self) -> str:
        """Make the file visible and return its content digest."""
        with self.cleanup:
            if len(self._waiting):
                self._write_group()
            content = self._digest.hexdigest()
            self._writer.add_key_value_metadata(
                {FOOTER_KEY: json.dumps(self._footer | {"digest": content, "row_group_hashes": self._group_hashes})}
            )
        return content


def row_bytes(column: pa.FixedSizeBinaryArray) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """[N, bytes a row], with no copy."""
    width = column.type.byte_width
    return np.frombuffer(column.buffers()[1], np.uint8, len(column) * width, column.offset * width).reshape(-1, width)


def _hash(features: pa.ChunkedArray) -> str:
    running = xxhash.xxh3_64()
    for chunk in features.chunks:
        running.update(row_bytes(chunk).data)
    return running.hexdigest()


class CacheFile:
    def __init__(self, file: Location) -> None:
        self.file = file
        with reading(file, KeyError, TypeError):
            self._source = file.open()
            self._parquet = pq.ParquetFile(self._source, page_checksum_verification=True, pre_buffer=not file.is_local)
            footer = json.loads(self._parquet.metadata.metadata[FOOTER_KEY.encode()])
        require_known_format(file, footer["format_version"], FORMAT_VERSION)
        self.encoding = Encoding(footer["column"], footer["dtype"], tuple(footer["shape"]))
        self._hashes = footer["row_group_hashes"]
        self.small_columns = [name for name in self._parquet.schema_arrow.names if name != self.encoding.column]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    def groups(self, part: Part) -> Iterator[tuple[int, int, int]]:
        return overlapping_groups(self._parquet.metadata, part)

    def columns(self, group: int | None, names: list[str]) -> pa.Table:
        """Of one row group, or of all."""
        groups = range(self._parquet.num_row_groups) if group is None else [group]
        with reading(self.file):
            return self._parquet.read_row_groups(groups, names, use_threads=False).replace_schema_metadata()

    def features(self, group: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """[N, bytes a row]. Verified by the footer's hash, in a tenth of the time that page checksums take."""
        with reading(self.file):
            unverified = pq.ParquetFile(self._source, metadata=self._parquet.metadata, pre_buffer=False)
            column = unverified.read_row_group(group, [self.encoding.column], use_threads=False)[0]
            if _hash(column) != self._hashes[group]:
                raise pa.ArrowInvalid(f"the features in row group {group} fail their checksum")
        return row_bytes(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())


def overlapping_groups(metadata: pq.FileMetaData, part: Part) -> Iterator[tuple[int, int, int]]:
    """Each row group that holds rows of `part`: its index, and where those rows start and stop within it."""
    start, stop = part.rows or (0, metadata.num_rows)
    for index in range(metadata.num_row_groups):
        rows = metadata.row_group(index).num_rows
        if max(start, 0) < min(stop, rows):
            yield index, max(start, 0), min(stop, rows)
        start, stop = start - rows, stop - rows
