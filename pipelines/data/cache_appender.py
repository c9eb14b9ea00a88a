"""Checked rows into cache files, packing small sources together. Nothing is live until its record is committed."""

import sys
from collections.abc import Collection
from dataclasses import asdict
from typing import Self

import pyarrow as pa
import torch
import xxhash

from heads.rows import Array, Rows
from heads.specs import HeadSpec
from pipelines.data.cache import Cache, Layout, Record, joined_content
from pipelines.data.cache_file import CacheFileWriter, Encoding
from pipelines.data.rejects import to_parquet

FILE_BYTES = 128 << 20


def layout_of(spec: HeadSpec, backbone: str | None) -> Layout:
    return Layout(spec.kind, spec.width or 0, backbone, {name: getattr(spec, name) for name in spec.cache_options})


def _bytes_of(features: torch.Tensor) -> Array:
    return features.contiguous().view(len(features), -1).view(torch.uint8).numpy()


class CacheAppender:
    def __init__(self, cache: Cache, spec: HeadSpec, backbone: str | None) -> None:
        self.record = Record()
        self._cache, self._layout = cache, layout_of(spec, backbone)
        self._column = list(spec.feature_columns)[-1]
        self._open: CacheFileWriter | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._finish_file()
        elif self._open:
            self._open.cleanup.__exit__(*sys.exc_info())

    def append(self, source: str, fingerprint: str, rows: Rows, incidental: Collection[str] = ()) -> None:
        """The rows' memory must stay as it is: up to a row group waits, uncopied, to be written.

        Rows that differ only in `incidental` columns count as the same content.
        """
        entry = self.record.add_source(source, fingerprint)
        if not len(rows.table):
            return
        content = xxhash.xxh3_128(_bytes_of(rows.features).data)
        # Parquet bytes depend on the values alone; Arrow buffers also on how they were sliced.
        small = rows.table.combine_chunks().replace_schema_metadata()
        content.update(to_parquet(small.drop_columns(list(incidental))))
        entry["content"], spans = joined_content(entry["content"], content.hexdigest()), entry["spans"]
        if incidental:
            content.update(to_parquet(small.select(list(incidental))))
        features = self._padded_to_file(rows.features)
        encoding = Encoding(self._column, str(features.dtype).removeprefix("torch."), tuple(features.shape[1:]))
        raw = _bytes_of(features)
        column = pa.Array.from_buffers(pa.binary(raw.shape[1]), len(raw), [None, pa.py_buffer(raw)])
        table = rows.table.append_column(self._column, column).replace_schema_metadata()
        file = self._open
        if not file or file.encoding != encoding or file.schema != table.schema or file.bytes >= FILE_BYTES:
            self._finish_file()
            file = self._open = CacheFileWriter(self._cache.new_file(), table.schema, encoding, asdict(self._layout))
        if spans and spans[-1][0] == file.file.name:
            spans[-1][2] += len(table)
        else:
            spans.append([file.file.name, file.rows, file.rows + len(table)])
        file.write(table, content.hexdigest())

    def _padded_to_file(self, features: torch.Tensor) -> torch.Tensor:
        """Shorter sequences join the open file, so ragged rows don't each start a new one."""
        missing = self._open.encoding.shape[0] - features.shape[1] if self._open and features.ndim == 3 else 0
        return torch.nn.functional.pad(features, (0, 0, 0, missing)) if missing > 0 else features

    def _finish_file(self) -> None:
        if file := self._open:
            self._open = None
            self.record.files[file.file.name] = {"digest": file.finish(), "rows": file.rows, "bytes": file.bytes}
