"""The keys of a cache's rows, by source, as hashes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from heads.rows import Array
from heads.rows.sequences import column_of
from heads.spec import HeadSpec
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.cache.record import Record, Source, spans_of
from pipelines.features.cache.rewriting import whole_file
from pipelines.features.specs import column_errors
from pipelines.keys.ids import canonical, is_number, unpadded_if_different
from pipelines.keys.repeats import key_hashes, quick_hashes
from pipelines.keys.row_keys import groups_of
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads

KEY, GROUP = "key", "group"  # a group of 0 is none


@dataclass(frozen=True)
class _Hashes:
    """One for each row of a file."""

    keys: Array
    groups: Array


@dataclass(frozen=True)
class _FileHashes:
    as_written: _Hashes
    unpadded: _Hashes  # without leading zeros
    are_windows: bool


class CacheKeys:
    def __init__(self, cache: Cache, record: Record, spec: HeadSpec, zone: str | None) -> None:
        self._cache = cache
        self._spec = spec
        self._zone = zone
        self._by_file: dict[str, _FileHashes] = {}
        self._numbers: set[str] = set()  # the columns that are numbers in some file
        self.add(record)

    def add(self, record: Record) -> None:
        """Read the key columns of all its files."""
        shards = [whole_file(self._cache, record, name) for name in record.files]
        self._by_file |= zip(record.files, in_threads(self._read, shards), strict=True)

    def _read(self, shard: Shard) -> _FileHashes:
        columns = self._spec.columns
        with CacheFile(shard.file, shard) as file, column_errors(shard.file):
            table = file.columns(None, columns.key_and_group(file.small_columns))
            unpadded_table = table
            for name in set(table.column_names) - {columns.date}:
                column = column_of(table, name)
                if is_number(column.type):
                    self._numbers.add(name)
                    continue
                unpadded = unpadded_if_different(canonical(column))
                if unpadded is not None:
                    unpadded_table = unpadded_table.set_column(table.column_names.index(name), name, unpadded)
            as_written = self._hashes(table)
            without_zeros = as_written if unpadded_table is table else self._hashes(unpadded_table)
            return _FileHashes(as_written, without_zeros, are_windows=bool(file.encoding.window))

    def _hashes(self, table: pa.Table) -> _Hashes:
        return _Hashes(key_hashes(self._spec, table, self._zone), _group_hashes(self._spec, table))

    def _to_compare(self, file: str, column: str | None) -> _Hashes:
        """Against numbers, leading zeros don't count."""
        hashes = self._by_file[file]
        return hashes.unpadded if column in self._numbers else hashes.as_written

    def of(self, sources: Iterable[Source]) -> pl.DataFrame:
        """A row for each of theirs, in order."""
        columns = self._spec.columns
        keys = [np.empty(0, np.uint64)]
        groups = [np.empty(0, np.uint64)]
        for span in spans_of(sources):
            keys.append(self._to_compare(span.file, columns.id).keys[span.start : span.stop])
            groups.append(self._to_compare(span.file, columns.group).groups[span.start : span.stop])
        return pl.DataFrame({KEY: np.concatenate(keys), GROUP: np.concatenate(groups)})

    def superseded(self, sources: Mapping[str, Source]) -> dict[str, Array]:
        """For each source that has any, which of its rows a later commit brought again.

        Clips that share an id but name different videos are different clips. A video's windows go together.
        """
        sizes = np.array([source.rows for source in sources.values()], np.int64)
        # Commits are named in order, and the one that is being made comes last.
        arrivals = [source.arrival or "~" for source in sources.values()]
        _, commit_numbers = np.unique(arrivals, return_inverse=True)
        rows = self.of(sources.values()).with_columns(commit=np.repeat(commit_numbers, sizes)).with_row_index()
        spans = spans_of(sources.values())
        span_rows = np.array([span.stop - span.start for span in spans], np.int64)
        is_window = np.repeat([self._by_file[span.file].are_windows for span in spans], span_rows)
        if is_window.any():
            rows = rows.with_columns(pl.when(pl.Series(is_window)).then(GROUP).otherwise(KEY).alias(KEY))

        commit = pl.col("commit")
        has_group = pl.col(GROUP) != 0
        last_of_key = commit.max().over(KEY)
        last_in_group = commit.max().over(KEY, GROUP)
        last_without_group = pl.when(~has_group).then(commit).max().over(KEY)
        last = pl.when(has_group).then(pl.max_horizontal(last_in_group, last_without_group)).otherwise(last_of_key)
        repeated = rows.filter(pl.col(KEY).is_duplicated())
        flags = np.zeros(len(rows), bool)
        flags[repeated.filter(last > commit)["index"].to_numpy()] = True
        by_source = zip(sources, np.split(flags, sizes.cumsum()[:-1]), strict=False)
        return {name: some for name, some in by_source if some.any()}


def _group_hashes(spec: HeadSpec, table: pa.Table) -> Array:
    groups = groups_of(spec, table)
    if groups is None:
        return np.zeros(len(table), np.uint64)
    has_group = groups.is_valid().to_numpy(zero_copy_only=False)
    return np.where(has_group, quick_hashes(groups), np.uint64(0))
