"""How a head is judged."""

from abc import abstractmethod
from typing import ClassVar

import pyarrow as pa

from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec.bands import BAND
from heads.spec.part import Part


class Metrics(Part):
    gate: ClassVar[str]  # the one that a challenger must win on, by default
    names: ClassVar[tuple[str, ...]] = ()  # all that `assess` may give, to catch a typo before scoring
    acted_on: ClassVar[tuple[str, ...]] = ()  # those to show at the top of a report, where they are defined
    reads: ClassVar[tuple[str, ...]] = (BAND,)  # the columns that `assess` uses, besides the score and probabilities

    def in_context(self, scores: pa.Table, targets: Targets, groups: Array) -> pa.Table:
        """With any columns that `assess` needs for a slice, and that only all the rows together can tell."""
        return scores

    @abstractmethod
    def assess(
        self, scores: pa.Table, targets: Targets, resamples: Resamples, options: MetricOptions
    ) -> Assessment: ...
