"""Whether a result has drifted, as a whole or in one of its deliveries, and what the user can do about it."""

import shlex
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from heads.spec import BAND, HeadSpec
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import NAMES
from pipelines.features.cache.catalog import Cache
from pipelines.features.deliveries import Deliveries
from pipelines.scoring.score_file import GROUP, OUTPUT, SIGNATURE
from pipelines.scoring.store import SavedScores
from pipelines.storage.shard import Shard

SAMPLE_ROWS = 50_000
SOURCES_SHOWN = 10


class Sample:
    """Up to SAMPLE_ROWS of the scored rows of `shards`, drawn from the whole result as it streams by."""

    def __init__(self, spec: HeadSpec, saved: SavedScores, shards: Collection[Shard]) -> None:
        sizes = np.array([summary.scored for summary in saved.shards.values()])
        own_sizes = sizes * [shard in shards for shard in saved.shards]
        self.population = int(own_sizes.sum())
        picks = np.sort(np.random.default_rng(0).choice(self.population, min(SAMPLE_ROWS, self.population), False))
        others_before = (sizes - own_sizes).cumsum()
        self._rows = picks + others_before[own_sizes.cumsum().searchsorted(picks, "right")]
        self._names = {OUTPUT + name: name for name in (spec.bands.score_column, BAND)}
        self._names |= {SIGNATURE + name: name for name in NAMES} | {GROUP: GROUP}
        self._drawn: list[pa.Table] = []

    def draw(self, table: pa.Table, start: int) -> None:
        """`table` holds the result's rows from `start` on."""
        first, last = self._rows.searchsorted([start, start + len(table)])
        if first < last:
            self._drawn.append(table.select(list(self._names)).take(self._rows[first:last] - start))

    def compare(self, reference: dict[str, dict[str, Any]]) -> dict[str, Any]:
        if not self._drawn:
            return {"status": "too few rows", "drifted": [], "measures": {}}
        rows = pa.concat_tables(self._drawn).rename_columns(self._names)
        return drift.compare(reference, rows, rows[GROUP].to_numpy())


class DriftCheck:
    def __init__(self, spec: HeadSpec, saved: SavedScores, deliveries: Deliveries) -> None:
        self._saved, self._deliveries = saved, deliveries
        judged = saved.shards.keys() - deliveries.accepted_shards()
        self._whole = Sample(spec, saved, judged)
        self._by_delivery = {
            delivery: self._whole
            if (shards := deliveries.shards_of(delivery) & judged) == judged
            else Sample(spec, saved, shards)
            for delivery in deliveries.unsettled()
        }
        self.samples = list(dict.fromkeys([self._whole, *self._by_delivery.values()]))
        self.passing = list(self._by_delivery)
        self._drifted_shards: set[Shard] = set()

    def verdict(self, reference: dict[str, dict[str, Any]], accept: bool) -> dict[str, Any]:
        """Once the samples are drawn. What has drifted is recorded, so that the next run finds it too."""
        found = {sample: sample.compare(reference) for sample in self.samples}
        for delivery, sample in self._by_delivery.items():
            if found[sample]["drifted"]:
                self._deliveries.mark(delivery, "accepted" if accept else "drifted")
                self._drifted_shards |= self._deliveries.shards_of(delivery)
            if found[sample]["drifted"] or (delivery.state == "drifted" and not reference):
                self.passing.remove(delivery)
        if accept and found[self._whole]["drifted"]:
            self._deliveries.accept_all()
            self.passing = []
        worst = max(found.values(), key=lambda one: len(one["drifted"]))
        if (accept and worst["drifted"]) or not self._whole.population:
            worst = worst | {"status": "accepted", "drifted": []}
        accepted = sum(self._saved.shards[shard].scored for shard in self._deliveries.accepted_shards())
        return worst | {"rows_accepted": accepted}

    def remedy(self) -> str:
        accept = "To accept them as they are, run once with --accept-drift."
        if not self._drifted_shards:
            return f"Check the backbone, or retrain. {accept}"
        return f"Check the backbone. {how_to_remove(self._drifted_shards)} {accept}"


def how_to_remove(shards: Collection[Shard]) -> str:
    steps = []
    if files := sorted({str(shard.file) for shard in shards if not shard.cached}):
        steps.append(f"correct or remove {', '.join(files[:SOURCES_SHOWN])}{_more(files)}")
    for root in sorted({shard.file.parent for shard in shards if shard.cached}):
        in_question = {(shard.arrival, shard.file.name) for shard in shards if shard.file.parent == root}
        sources = sorted(
            name
            for name, source in Cache(root).live().sources.items()
            if any((source.arrival, span.file) in in_question for span in source.spans)
        )
        options = [word for name in sources[:SOURCES_SHOWN] for word in ("--source", name)]
        steps.append(f"run `{shlex.join(['riskheads', 'forget', str(root), *options])}`{_more(sources)}")
    return f"To take the rows out, {'; and '.join(steps)}."


def _more(names: list[str]) -> str:
    return f" (and {len(names) - SOURCES_SHOWN:,} more, up to {names[-1]})" if len(names) > SOURCES_SHOWN else ""
