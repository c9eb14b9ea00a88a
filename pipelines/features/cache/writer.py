"""The public way for a backbone job to add rows to a cache."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import xxhash

from heads.decoding import decode
from heads.rows import REASON, Problems, Rows
from heads.rows.conversion import feature_sequences, is_one_value, to_column
from heads.rows.sequences import Sequences
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.features.arrow_types import plain_table
from pipelines.features.cache.appender import CacheAppender, layout_of, unpadded_bytes
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.record import Record, Source
from pipelines.features.cache.rewriting import ready_to_commit
from pipelines.features.read_options import ReadOptions, checked_backbone, checked_fps, torch_dtype
from pipelines.features.specs import column_errors, make_spec
from pipelines.features.videos import Videos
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
        fps: float | None = None,
        **head_options: Any,
    ) -> None:
        self.rows_written = 0
        self._cache = Cache(Location.of(cache))
        self._backbone = checked_backbone(backbone)
        self._source = None if source is None else str(source)
        self._spec = make_spec(head, head_options)
        self._dtype = torch_dtype(dtype)
        self._zone = checked_zone(timezone)
        self._fps = checked_fps(fps)
        self._videos: set[str] = set()
        self._appender: CacheAppender | None = None
        self._closed = False
        self._had_rows = False
        # Kept apart, so that they don't depend on how the rows are batched.
        self._keys_digest = xxhash.xxh3_128()
        self._features_digest = xxhash.xxh3_128()

    def __enter__(self) -> Self:
        return self

    def write(self, **columns: Any) -> None:
        """Add a batch of rows, or of whole videos. A column has one entry for each, or is one value for them all.

        A bad row raises, and then nothing of the batch is added.
        """
        if self._closed:
            raise UsageError("This CacheWriter is closed.", "Write inside its `with` block.")
        spec = self._spec
        had_rows = self._had_rows
        self._had_rows = True  # a call that raises is no empty source
        names = ReadOptions().our_names(list(columns), spec.columns.known, "CacheWriter.write")
        columns = {ours: columns[theirs] for ours, theirs in names.items()}
        key = self._key_among(columns)
        if key != spec.columns.id and is_one_value(columns[key]):
            columns = {name: _as_one_row(values) for name, values in columns.items()}
        feature = self._feature_among(columns, key)
        count = len(columns[feature])
        columns = _one_entry_a_row(columns, count)
        if not count:
            self._had_rows = had_rows
            return
        with column_errors("CacheWriter.write"):
            sequences = feature_sequences(feature, columns[feature], spec.columns.features[feature])
            others = [name for name in columns if name not in spec.columns.features]
            table = plain_table(pa.table({name: to_column(name, columns[name]) for name in others}))
            if key == spec.columns.id:
                self._write_rows(table, feature, sequences)
            else:
                self._write_videos(Videos(self._spec, table, feature, sequences, self._fps), sequences.width)

    def _write_rows(self, table: pa.Table, feature: str, sequences: Sequences) -> None:
        problems = Problems(len(table))
        table = checked_keys(self._spec, table, self._zone, problems)
        batches = list(decode(self._spec, table, feature, sequences, self._dtype, problems))
        self._require_accepted(batches)
        self._append(batches, sequences.width)

    def _write_videos(self, videos: Videos, width: int) -> None:
        """They are cut twice, so that all are checked before any is added, without being held."""
        self._require_accepted(videos.windows(self._dtype))
        names = Counter(videos.names.to_pylist())
        if again := [name for name, count in names.items() if count > 1 or name in self._videos]:
            raise DataError(f"Video {again[0]} comes twice.", "Write each video whole, in one call.")
        self._append(videos.windows(self._dtype), width)
        self._videos.update(names)

    def _require_accepted(self, batches: Iterable[Rows]) -> None:
        for rows in batches:
            if rows.rejected:
                first = rows.rejected[:1].to_pylist()[0]
                raise DataError(
                    f"Row {first[self._spec.columns.id]!r} can't be cached: {first[REASON]}.", "Fix it or leave it out."
                )

    def _append(self, batches: Iterable[Rows], width: int) -> None:
        appender = self._appender or self._start(width)
        if width != self._spec.width:
            raise DataError(f"This batch is {width} wide; expected {self._spec.width}.")
        for rows in batches:  # copied, because the caller may reuse its tensor for the next batch
            barred_before = appender.rows_barred
            appender.append(UNNAMED, replace(rows, features=rows.features.clone()))
            if not self._source:
                self._add_to_digests(rows)
            self.rows_written += len(rows.table) - (appender.rows_barred - barred_before)

    def _key_among(self, columns: dict[str, Any]) -> str:
        """The rows' id, or else the videos'. A cache that has windows needs no telling how to cut them."""
        names = self._spec.columns
        if names.id in columns or not (names.timeline and names.group and names.group in columns):
            return names.id
        if not self._appender and (layout := self._cache.layout()) and layout.head == self._spec.kind:
            given = {name: value for name, value in self._spec.given().items() if value is not None}
            self._spec = self._spec.updated(**layout.options | given)
        if not self._spec.windowing:
            raise UsageError(f"write() needs {names.id}=.", "To cut whole videos, give CacheWriter a window=.")
        return names.group

    def _feature_among(self, columns: dict[str, Any], key: str) -> str:
        """Requires the features and the ids, each with an entry a row."""
        choices = self._spec.columns.features
        given = [name for name in choices if name in columns]
        if not given or key not in columns:
            keywords = " or ".join(f"{name}=" for name in choices)
            raise UsageError(f"write() needs {key}= and {keywords}.")
        feature = given[0]
        for name in (feature, key):
            if is_one_value(columns[name]):
                raise UsageError(f"{name} needs one entry a row.", "Give a list, an array or a tensor.")
        return feature

    def _start(self, width: int) -> CacheAppender:
        if not self._spec.width:
            self._spec = self._spec.with_width(width)
        self._cache.claim()
        self._cache.require(layout_of(self._spec, self._backbone))
        self._appender = CacheAppender(self._cache, self._spec, self._backbone, Barred.of(self._cache.root))
        self._appender.begin(UNNAMED, "")
        return self._appender

    def _add_to_digests(self, rows: Rows) -> None:
        keys = stable_hashes(key_text(self._spec, rows.table), b"")
        keys_and_groups = keys + group_hashes(self._spec, rows.table)
        self._keys_digest.update(keys_and_groups.data)
        self._features_digest.update(unpadded_bytes(rows).data)

    def close(self) -> None:
        """Commit the rows, as the end of a `with` block does."""
        self.__exit__(None)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._closed:
            return
        self._closed = True
        appender = self._appender
        self._appender = None
        if appender:
            appender.__exit__(kind)
        if kind is not None:
            return
        if appender:
            self._commit(appender.record, appender.barred)
        elif self._source and not self._had_rows:
            self._commit_empty(self._source)

    def _commit(self, written: Record, known: Barred) -> None:
        source = self._source or digest([self._keys_digest.hexdigest(), self._features_digest.hexdigest()])
        record = Record(written.files, {source: written.sources[UNNAMED]})
        with self._cache.editing():
            record = ready_to_commit(self._cache, self._spec, self._backbone, record, known)
            self._cache.commit(layout_of(self._spec, self._backbone), record)

    def _commit_empty(self, source: str) -> None:
        """It retires the rows that the source had."""
        if layout := self._cache.layout():
            with self._cache.editing():
                self._cache.commit(layout, Record({}, {source: Source()}))


def _as_one_row(values: Any) -> Any:
    if isinstance(values, np.ndarray | torch.Tensor):
        return values[None]
    return [values if is_one_value(values) else list(values)]


def _one_entry_a_row(columns: dict[str, Any], count: int) -> dict[str, Any]:
    columns = {name: [values] * count if is_one_value(values) else values for name, values in columns.items()}
    if any(len(values) != count for values in columns.values()):
        sizes = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise UsageError(f"Every column needs one entry a row, but {sizes}.")
    return columns
