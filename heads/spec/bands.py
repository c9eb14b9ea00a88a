"""What a head publishes: from logits to a score and a band."""

from abc import abstractmethod
from typing import ClassVar

import pyarrow as pa

from heads.rows.targets import Targets
from heads.spec.part import Part
from heads.spec.settings import SettingValues
from heads.spec.task import Tensors

BAND = "band"


class Bands(Part):
    score_column: ClassVar[str]

    @abstractmethod
    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        """Under the names `score_column` and BAND."""

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        return self.score_and_band(logits)

    def fit(self, logits: Tensors, targets: Targets) -> SettingValues:
        """Calibration and cut-offs, from validation rows."""
        return {}

    def inherited(self) -> SettingValues:
        """What a retrained model keeps, and does not fit again."""
        return {}
