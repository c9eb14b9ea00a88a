"""The keys of a cache's rows, by source, as hashes."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from heads.rows.sequences import column_of
from heads.spec import HeadSpec
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.cache.record import Record, Source, Span
from pipelines.features.specs import column_errors
from pipelines.keys.ids import canonical, is_number, without_padding
from pipelines.keys.repeats import key_hashes, quick_hashes
from pipelines.keys.row_keys import groups_of
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads

KEY, GROUP = "key", "group"  # a group of 0 is none


class CacheKeys:
    def __init__(self, cache: Cache, record: Record, spec: HeadSpec, zone: str | None) -> None:
        self._cache, self._spec, self._zone = cache, spec, zone
        self._by_file: dict[str, np.ndarray] = {}
        self._numbers: set[str] = set()  # the columns that are numbers in some file
        self.add(record)

    def add(self, record: Record) -> None:
        """Read the key columns of all its files."""
        shards = [self._cache.shard(record, Span(name, 0, file.rows)) for name, file in record.files.items()]
        self._by_file |= zip(record.files, in_threads(self._read, shards), strict=True)

    def _read(self, shard: Shard) -> np.ndarray:
        """Hashes of the keys and the groups; and of both without leading zeros, if that changes any."""
        spec = self._spec
        with CacheFile(shard.file, shard) as file, column_errors(shard.file):
            table = bare = file.columns(None, spec.columns.key_and_group(file.small_columns))
            for name in set(table.column_names) - {spec.columns.date}:
                if is_number((column := column_of(table, name)).type):
                    self._numbers.add(name)
                elif not (unpadded := without_padding(ids := canonical(column))).equals(ids):
                    bare = bare.set_column(bare.column_names.index(name), name, unpadded)
            forms = [table] if bare is table else [table, bare]
            return np.array([[key_hashes(spec, form, self._zone), _group_hashes(spec, form)] for form in forms])

    def of(self, sources: Iterable[Source]) -> pl.DataFrame:
        """A row for each of theirs, in order."""
        spans = (span for source in sources for span in source.spans)
        pieces = [self._by_file[span.file][..., span.start : span.stop] for span in spans]

        def joined(name: str | None, row: int) -> np.ndarray:
            form = -1 if name in self._numbers else 0  # against numbers, leading zeros don't count
            return np.concatenate([np.empty(0, np.uint64), *(piece[form, row] for piece in pieces)])

        return pl.DataFrame({KEY: joined(self._spec.columns.id, 0), GROUP: joined(self._spec.columns.group, 1)})

    def superseded(self, sources: Mapping[str, Source]) -> dict[str, np.ndarray]:
        """For each source that has any, which of its rows a later commit brought again.

        Clips that share an id but name different videos are different clips.
        """
        sizes = np.array([source.rows for source in sources.values()], np.int64)
        # Commits are named in order, and the one that is being made comes last.
        orders = np.unique([source.arrival or "~" for source in sources.values()], return_inverse=True)[1]
        rows = self.of(sources.values()).with_columns(order=np.repeat(orders, sizes)).with_row_index()
        order, has_group = pl.col("order"), pl.col(GROUP) != 0
        latest_alike = pl.max_horizontal(order.max().over(KEY, GROUP), pl.when(~has_group).then(order).max().over(KEY))
        latest = pl.when(has_group).then(latest_alike).otherwise(order.max().over(KEY))
        flags = np.zeros(len(rows), bool)
        flags[rows.filter(pl.col(KEY).is_duplicated()).filter(latest > order)["index"].to_numpy()] = True
        by_source = zip(sources, np.split(flags, sizes.cumsum()[:-1]), strict=False)
        return {name: some for name, some in by_source if some.any()}


def _group_hashes(spec: HeadSpec, table: pa.Table) -> np.ndarray:
    groups = groups_of(spec, table)
    if groups is None:
        return np.zeros(len(table), np.uint64)
    return np.where(groups.is_valid().to_numpy(zero_copy_only=False), quick_hashes(groups), np.uint64(0))
