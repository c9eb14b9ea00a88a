"""Checked rows into cache files, packing small sources together. Nothing is live until its record is committed."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch
import xxhash

from heads.decoding import filtered
from heads.rows import Array, Rows
from heads.rows.ragged import edges_of, is_uniform, real_frames
from heads.spec import HeadSpec
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.data_file import NEW_FRAMES, RAGGED, CacheFileWriter, Encoding, FileFormat
from pipelines.features.cache.record import Layout, Record, Source, Span
from pipelines.features.rejects import to_parquet

FILE_BYTES = 128 << 20


def layout_of(spec: HeadSpec, backbone: str | None) -> Layout:
    return Layout(spec.kind, spec.width or 0, backbone, spec.options.of_cache())


def unpadded_bytes(rows: Rows) -> Array:
    features = rows.features
    if rows.lengths is not None and not is_uniform(rows.lengths):
        features = features[torch.from_numpy(real_frames(rows.lengths, features.shape[1]))]
    return features.contiguous().view(-1).view(torch.uint8).numpy()


@dataclass(frozen=True)
class _Hashed:
    features: Array
    others: pa.Table
    content: str
    with_incidental: str

    @classmethod
    def of(cls, rows: Rows, incidental: Collection[str]) -> Self:
        raw = unpadded_bytes(rows)
        running = xxhash.xxh3_128(raw.data)
        # Parquet bytes depend on the values alone; Arrow buffers also on how they were sliced.
        small = rows.table.combine_chunks().replace_schema_metadata()
        running.update(to_parquet(small.drop_columns(list(incidental))))
        content = running.hexdigest()
        if incidental:
            running.update(to_parquet(small.select(list(incidental))))
        return cls(raw, small, content, running.hexdigest())


class CacheAppender:
    def __init__(self, cache: Cache, spec: HeadSpec, backbone: str | None, barred: Barred) -> None:
        self.record, self.barred, self.rows_barred = Record(), barred, 0
        self._spec = spec
        self._cache = cache
        self._layout = layout_of(spec, backbone)
        self._column = spec.columns.cached_feature
        self._open: CacheFileWriter | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._finish_file()
        elif self._open:
            self._open.cleanup.__exit__(*sys.exc_info())

    def begin(self, source: str, fingerprint: str) -> None:
        self.record.sources.setdefault(source, Source(fingerprint))

    def append(self, source: str, rows: Rows, incidental: Collection[str] = ()) -> None:
        """The rows' memory must stay as it is: up to a row group waits, uncopied, to be written.

        Rows that differ only in `incidental` columns count as the same content. So do barred rows, though they are
        left out: a copy of their file is still a copy.
        """
        if not len(rows.table):
            return
        hashed = _Hashed.of(rows, incidental)
        self.record.sources[source] = self.record.sources[source].extended(hashed.content, [])
        if (is_barred := self.barred.matches(self._spec, rows.table)).any():
            self.rows_barred += int(is_barred.sum())
            if is_barred.all():
                return
            rows = filtered(rows, ~is_barred)
            hashed = _Hashed.of(rows, incidental)
        raw, small = hashed.features, hashed.others
        encoding = self._encoding(rows)
        if rows.windows:
            small = small.append_column(NEW_FRAMES, [rows.windows.new_frames()])
        table = small.append_column(self._column, _as_column(raw, rows, encoding))
        file = self._file_for(FileFormat(table.schema, encoding, self._layout, dict(rows.inputs_given)))
        span = Span(file.file.name, file.rows, file.rows + len(table))
        self.record.sources[source] = self.record.sources[source].extended("", [span])
        file.write(table, hashed.with_incidental)

    def _encoding(self, rows: Rows) -> Encoding:
        """Once lengths differ, rows go in a ragged file, so that they don't each start a new one."""
        features = rows.features
        encoding = Encoding(self._column, str(features.dtype).removeprefix("torch."), tuple(features.shape[1:]))
        if rows.windows:
            return replace(encoding, shape=(RAGGED, features.shape[1]), window=rows.windows.length)
        if rows.lengths is None:
            return encoding
        shape_changed = self._open and self._open.format.encoding.shape != encoding.shape
        if shape_changed or not is_uniform(rows.lengths):
            return replace(encoding, shape=(RAGGED, features.shape[2]))
        return encoding

    def _file_for(self, file_format: FileFormat) -> CacheFileWriter:
        if self._open and self._open.format == file_format and self._open.bytes < FILE_BYTES:
            return self._open
        self._finish_file()
        self._open = CacheFileWriter(self._cache.new_file(), file_format)
        return self._open

    def _finish_file(self) -> None:
        if file := self._open:
            self._open = None
            self.record.files[file.file.name] = file.finish()


def _as_column(raw: Array, rows: Rows, encoding: Encoding) -> pa.Array:
    count = len(rows.table)
    if rows.lengths is None or encoding.shape[0] != RAGGED:
        return pa.Array.from_buffers(pa.binary(len(raw) // count), count, [None, pa.py_buffer(raw)])
    lengths = rows.windows.new_frames() if rows.windows else rows.lengths
    edges = edges_of(lengths).astype(np.int64) * encoding.vector_bytes
    return pa.Array.from_buffers(pa.large_binary(), count, [None, pa.py_buffer(edges), pa.py_buffer(raw)])
