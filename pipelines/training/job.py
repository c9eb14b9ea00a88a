"""All that a rank is told."""

from dataclasses import dataclass

from heads.spec import HeadSpec
from pipelines.training.checkpoint import RunFolder
from pipelines.training.feed import Split
from pipelines.training.settings import TrainSettings


@dataclass(frozen=True)
class TrainJob:
    spec: HeadSpec
    settings: TrainSettings
    epochs: int
    batch_size: int
    train: Split
    val: Split
    folder: RunFolder

    @property
    def feature_values(self) -> int:
        return int(self.train.lengths.sum() + self.val.lengths.sum()) * (self.spec.width or 0)
