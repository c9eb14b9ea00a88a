"""The public way for a backbone job to add rows to a cache."""

import os
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
import torch
import xxhash

from heads.decoding import decode
from heads.rows import REASON, Problems
from heads.rows.conversion import feature_sequences, is_one_value, to_column
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.features.arrow_types import plain_table
from pipelines.features.cache.appender import CacheAppender, layout_of, unpadded_bytes
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.record import Record, Source
from pipelines.features.read_options import ReadOptions, checked_backbone, torch_dtype
from pipelines.features.specs import column_errors, make_spec
from pipelines.keys.dates import checked_zone
from pipelines.keys.row_keys import checked_keys, group_hashes, key_text, stable_hashes
from pipelines.storage.location import Location

UNNAMED = ""


class CacheWriter:
    """Rows become visible together when the `with` block ends, and not at all if it raises.

    Writing a `source` again replaces its rows. Without one, the rows are known by their content, so a
    retried task that writes the same rows adds nothing. Any number of writers may share a cache.
    """

    def __init__(
        self,
        cache: "str | os.PathLike[str]",
        head: str,
        *,
        source: str | None = None,
        backbone: str | None = None,
        dtype: str | torch.dtype | None = None,
        timezone: str | None = None,
        **head_options: Any,
    ) -> None:
        self.rows_written = 0
        self._cache, self._backbone = Cache(Location.of(cache)), checked_backbone(backbone)
        self._source = None if source is None else str(source)
        self._spec = make_spec(head, head_options)
        self._dtype, self._zone = torch_dtype(dtype), checked_zone(timezone)
        self._appender: CacheAppender | None = None
        self._closed = self._had_rows = False
        self._rows_digests = xxhash.xxh3_128(), xxhash.xxh3_128()  # of keys and of features, however they are batched

    def __enter__(self) -> Self:
        return self

    def write(self, **columns: Any) -> None:
        """Add a batch. A column has one entry a row, or is one value for them all; a bad row raises."""
        if self._closed:
            raise UsageError("This CacheWriter is closed.", "Write inside its `with` block.")
        spec, had_rows, self._had_rows = self._spec, self._had_rows, True  # a call that raises is no empty source
        names = ReadOptions().our_names(list(columns), spec.columns.known, "CacheWriter.write")
        columns = {ours: columns[theirs] for ours, theirs in names.items()}
        name = next((name for name in spec.columns.features if name in columns), None)
        if name is None or spec.columns.id not in columns:
            raise UsageError(
                f"write() needs {spec.columns.id}= and {' or '.join(f'{n}=' for n in spec.columns.features)}."
            )
        if single := [key for key in (name, spec.columns.id) if is_one_value(columns[key])]:
            raise UsageError(f"{single[0]} needs one entry a row.", "Give a list, an array or a tensor.")
        count = len(columns[name])
        columns = {key: [values] * count if is_one_value(values) else values for key, values in columns.items()}
        if len({len(values) for values in columns.values()}) > 1:
            sizes = ", ".join(f"{key} has {len(values)}" for key, values in columns.items())
            raise UsageError(f"Every column needs one entry a row, but {sizes}.")
        if not count:
            self._had_rows = had_rows
            return
        with column_errors("CacheWriter.write"):
            sequences = feature_sequences(name, columns[name], spec.columns.features[name])
            table = pa.table(
                {key: to_column(key, values) for key, values in columns.items() if key not in spec.columns.features}
            )
            problems = Problems(count)
            table = checked_keys(spec, plain_table(table), self._zone, problems)
            batches = list(decode(spec, table, name, sequences, self._dtype, problems))
        if rejected := batches[0].rejected:
            first = rejected[:1].to_pylist()[0]
            raise DataError(
                f"Row {first[spec.columns.id]!r} can't be cached: {first[REASON]}.", "Fix it or leave it out."
            )
        if self._appender is None:
            self._spec = spec if spec.width else spec.with_width(sequences.width)
            self._cache.claim()
            self._cache.require(layout_of(self._spec, self._backbone))
            self._appender = CacheAppender(self._cache, self._spec, self._backbone)
            self._appender.begin(UNNAMED, "")
        if sequences.width != self._spec.width:
            raise DataError(f"This batch is {sequences.width} wide; expected {self._spec.width}.")
        for rows in batches:  # copied, because the caller may reuse its tensor for the next batch
            self._appender.append(UNNAMED, replace(rows, features=rows.features.clone()))
            if not self._source:
                names_of_rows = stable_hashes(key_text(spec, rows.table), b"") + group_hashes(spec, rows.table)
                self._rows_digests[0].update(names_of_rows.data)
                self._rows_digests[1].update(unpadded_bytes(rows).data)
        self.rows_written += len(table)

    def close(self) -> None:
        """Commit the rows, as the end of a `with` block does."""
        self.__exit__(None)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        appender, was_closed = self._appender, self._closed
        self._appender, self._closed = None, True
        if appender is None:
            if self._source and not (kind or was_closed or self._had_rows) and (layout := self._cache.layout()):
                self._cache.commit(layout, Record({}, {self._source: Source()}))
            return
        appender.__exit__(kind)
        if kind is None:
            written = appender.record.sources[UNNAMED]
            record = Record(
                appender.record.files,
                {self._source or digest([one.hexdigest() for one in self._rows_digests]): written},
            )
            self._cache.commit(layout_of(self._spec, self._backbone), record)
