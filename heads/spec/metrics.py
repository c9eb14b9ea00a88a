"""How a head is judged."""

from abc import abstractmethod
from typing import ClassVar

import pyarrow as pa

from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples
from heads.rows.targets import Targets
from heads.spec.part import Part


class Metrics(Part):
    gate: ClassVar[str]  # the one that a challenger must win on, by default
    names: ClassVar[tuple[str, ...]] = ()  # all that `assess` may give, to catch a typo before scoring
    acted_on: ClassVar[tuple[str, ...]] = ()  # those to show at the top of a report, where they are defined

    @abstractmethod
    def assess(
        self, scores: pa.Table, targets: Targets, resamples: Resamples, options: MetricOptions
    ) -> Assessment: ...
