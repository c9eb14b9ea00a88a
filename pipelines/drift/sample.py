"""The rows of a result on which drift is judged."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from heads.rows.sequences import value_counts
from heads.spec import BAND, HeadSpec
from pipelines.drift.reference import compare, independent_rows
from pipelines.drift.results import Drift
from pipelines.registry.model_history import Reference
from pipelines.storage.shard import Shard

SAMPLE_ROWS = 50_000
GROUP = "group"  # the column with each row's video or customer, hashed


class Sample:
    """Up to SAMPLE_ROWS of the rows of some `shards`, drawn from the whole result as it streams by."""

    def __init__(self, rows_of: Mapping[Shard, int], shards: Collection[Shard]) -> None:
        """`rows_of` has every shard of the result, in order."""
        sizes = np.array(list(rows_of.values()))
        self._ends, self._is_own = sizes.cumsum(), np.array([shard in shards for shard in rows_of])
        own_sizes = np.where(self._is_own, sizes, 0)
        self.population = int(own_sizes.sum())
        count = min(SAMPLE_ROWS, self.population)
        picks = np.sort(np.random.default_rng(0).choice(self.population, count, replace=False))
        shard_of_pick = own_sizes.cumsum().searchsorted(picks, "right")
        others_before = (sizes - own_sizes).cumsum()
        self._rows = picks + others_before[shard_of_pick]
        self._drawn: list[pa.Table] = []
        self._bands: Counter[str] = Counter()  # of all its rows, since a top band may have few

    def draw(self, measures: pa.Table, start: int) -> None:
        """`measures` has GROUP and a column for each measure, for the result's rows from `start` on."""
        bands = measures[BAND]
        if not self._is_own.all():
            bands = bands.filter(self._is_own[self._ends.searchsorted(start + np.arange(len(bands)), "right")])
        self._bands.update(value_counts(bands))
        first, last = self._rows.searchsorted([start, start + len(measures)])
        if first < last:
            self._drawn.append(measures.take(self._rows[first:last] - start))

    def independent_share(self) -> float:
        """Of its rows, counting those of one video or customer as one."""
        groups = [drawn[GROUP].to_numpy() for drawn in self._drawn]
        return independent_rows(np.concatenate(groups)) / sum(map(len, groups)) if groups else 1.0

    def compare(self, spec: HeadSpec, reference: Reference) -> Drift:
        if not self._drawn:
            return Drift.unknown("too few rows")
        rows = pa.concat_tables(self._drawn)
        return compare(spec, reference, rows, rows[GROUP].to_numpy(), self._bands)
