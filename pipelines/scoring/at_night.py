"""What `score` adds when it publishes a night: a look at the nights before, and a record for those after."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from heads.spec import HeadSpec
from pipelines.drift.recent import RecentNights, Tonight
from pipelines.drift.results import Drift
from pipelines.scoring.nights import NightFolder
from pipelines.scoring.results import ScoreResult
from pipelines.scoring.score_file import ShardSummary
from pipelines.storage.shard import Shard


@dataclass(frozen=True)
class AtNight:
    folder: NightFolder
    recent: RecentNights
    later_origins: frozenset[str]  # of the latest nights, if this is an earlier one
    config: str | None


class NightsRows:
    """A shard's rows are known by their content, by the commit that brought them, and by all that came with them."""

    def __init__(self, night: AtNight, shards: Mapping[Shard, ShardSummary]) -> None:
        self._night, sums = night, Counter[str]()
        for shard, summary in shards.items():
            sums[shard.arrival] += summary.row_sum
        by_shard = []
        for shard, summary in shards.items():
            together = f"{sums[shard.arrival] % 2**64:016x}" if summary.row_sum else ""
            by_shard.append(({summary.content, shard.arrival, together} - {""}, summary.scored))
        self._origins = {origin for origins, _ in by_shard for origin in origins}
        self._own_origins = night.folder.origins()  # if it has been published before
        later_alone = night.later_origins.difference(self._own_origins, *(one.origins for one in night.recent.nights))
        self._has_later_rows = not later_alone.isdisjoint(self._origins)
        self.new_rows = None if self._has_later_rows else night.recent.new_rows(by_shard)

    def judged(
        self,
        spec: HeadSpec,
        model: str,
        bands: Mapping[str, int],
        independent_share: float,
        of_training: Drift,
        accept: bool,
    ) -> Drift:
        """Against the recent nights too. Once accepted, the same rows stay so when the night is run again."""
        if self._has_later_rows:
            return of_training
        tonight = Tonight(model, bands, self.new_rows, self._origins, independent_share)
        found, earlier = (
            of_training.with_measures(self._night.recent.measures(spec, tonight)),
            self._night.folder.record(),
        )
        was_accepted = earlier and earlier.drift.status == "accepted" and self._own_origins == self._origins
        return found.accepted() if found.drifted and not of_training.drifted and (accept or was_accepted) else found

    def record(self, result: ScoreResult) -> None:
        """Later nights' rows must stay new to those nights."""
        more = {"config": self._night.config, "has_later_rows": self._has_later_rows}
        self._night.folder.write(result.to_dict() | more, self._own_origins if self._has_later_rows else self._origins)
