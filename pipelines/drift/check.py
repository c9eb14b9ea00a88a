"""Whether a result has drifted, as a whole or in one of its deliveries, and what the user can do about it."""

import shlex
from collections.abc import Collection, Mapping

import pyarrow as pa

from heads.spec import HeadSpec
from pipelines.drift.results import Drift
from pipelines.drift.sample import Sample
from pipelines.features.cache.catalog import Cache
from pipelines.features.deliveries import Deliveries
from pipelines.registry.model_history import Reference
from pipelines.storage.shard import Shard

SOURCES_SHOWN = 10


class DriftCheck:
    """Give `draw` the whole result, and then ask for the `verdict`."""

    def __init__(self, rows_of: Mapping[Shard, int], deliveries: Deliveries) -> None:
        self._rows_of, self._deliveries = rows_of, deliveries
        judged = rows_of.keys() - deliveries.accepted_shards()
        self._whole = Sample(rows_of, judged)
        self._by_delivery = {}
        for delivery in deliveries.unsettled():
            shards = deliveries.shards_of(delivery) & judged
            self._by_delivery[delivery] = self._whole if shards == judged else Sample(rows_of, shards)
        self._samples = list(dict.fromkeys([self._whole, *self._by_delivery.values()]))
        self._passing = list(self._by_delivery)
        self._drifted_shards: set[Shard] = set()

    def draw(self, measures: pa.Table, start: int) -> None:
        for sample in self._samples:
            sample.draw(measures, start)

    def verdict(self, spec: HeadSpec, reference: Reference, accept: bool) -> Drift:
        """What has drifted is recorded, so that the next run finds it too."""
        found = {sample: sample.compare(spec, reference) for sample in self._samples}
        for delivery, sample in self._by_delivery.items():
            if found[sample].drifted:
                self._deliveries.mark(delivery, "accepted" if accept else "drifted")
                self._drifted_shards |= self._deliveries.shards_of(delivery)
            if found[sample].drifted or (delivery.state == "drifted" and not reference):
                self._passing.remove(delivery)
        if accept and found[self._whole].drifted:
            self._deliveries.accept_all()
            self._passing = []
        worst = max(found.values(), key=lambda drift: len(drift.drifted))
        if worst.drifted and worst is not found[self._whole]:
            worst = worst.updated(findings=[f"among the new rows, {words}" for words in worst.findings])
        if (accept and worst.drifted) or not self._whole.population:
            worst = worst.accepted()
        return worst.updated(rows_accepted=sum(self._rows_of[shard] for shard in self._deliveries.accepted_shards()))

    def independent_share(self) -> float:
        return self._whole.independent_share()

    def record_passed(self) -> None:
        """Once the result is published."""
        self._deliveries.record_passed(self._passing)

    def remedy(self) -> str:
        accept = "To accept them as they are, run once with --accept-drift."
        if not self._drifted_shards:
            return f"Check the input and its backbone, or retrain. {accept}"
        return f"Check the input and its backbone. {how_to_remove(self._drifted_shards)} {accept}"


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
