"""What a head publishes: from logits to a score and a band."""

from abc import abstractmethod
from typing import ClassVar

import pyarrow as pa
from torch import Tensor

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec.part import Part
from heads.spec.settings import SettingValues
from heads.spec.task import Tensors

BAND = "band"


class Bands(Part):
    score_column: ClassVar[str]
    told_of_a_peak: ClassVar[tuple[str, ...]] = ()  # the output columns that an alert takes from its highest row
    has_smooth_score: ClassVar[bool] = False

    @abstractmethod
    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        """Under the names `score_column` and BAND."""

    def smooth_score(self, logits: Tensors) -> Tensor:
        """The score as a tensor that has a gradient, for reasons."""
        raise NotImplementedError

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        return self.score_and_band(logits)

    def probability_columns(self) -> list[str]:
        """The output columns with each class's probability, in order, if it has such."""
        return []

    def classes(self) -> dict[str, str]:
        """Each band, from the least to the most urgent, and the class that it should hold. By default, one a class."""
        return {}

    def cut_offs(self) -> dict[str, float]:
        """By band, for display."""
        return {}

    def cooldown(self) -> float:
        """Flagged rows of a video that are fewer seconds apart than this are one alert."""
        return 0.0

    def check(self) -> None:
        """Raises ValueError if the cut-offs don't suit the options."""

    def fit(self, logits: Tensors, targets: Targets, class_shares: Array) -> SettingValues:
        """Calibration and cut-offs, from validation rows. `class_shares` are of all the labelled rows."""
        return {}

    def unfitted(self) -> str | None:
        """The setting that asks for cut-offs which this model lacks, if there is one."""
        return None

    def as_trained(self, settings: SettingValues) -> SettingValues:
        """With the rule that training would take spelt out, so that saying it or not makes the same run."""
        return settings

    def rule(self, given: SettingValues) -> SettingValues:
        """How bands are made, which any later model of the same name keeps unless it is `given` another way."""
        return {}

    def inherited(self, given: SettingValues) -> SettingValues:
        """What a retrained model keeps, and does not fit again, beside the settings that it is `given`."""
        return {}
