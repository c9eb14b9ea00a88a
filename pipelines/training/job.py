"""All that a rank is told."""

from dataclasses import dataclass, field

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.quality.scaling import Scaling, Weights
from pipelines.training.checkpoint import RunFolder
from pipelines.training.conditioning import Mixing
from pipelines.training.feed import Split
from pipelines.training.settings import TrainSettings


@dataclass(frozen=True)
class Trial:
    tried: dict[str, object]
    spec: HeadSpec
    settings: TrainSettings
    epochs: int
    batch_size: int
    class_weights: Array
    conditionings: tuple[str, ...]  # a learner is trained with each, and validation chooses


@dataclass(frozen=True)
class TrainJob:
    """`spec` and `settings` have what the trials share. With `members`, each row validates the one that skips it."""

    spec: HeadSpec
    settings: TrainSettings
    trials: list[Trial]
    train: Split
    val: Split
    folder: RunFolder
    members: int = 1
    scaling: Scaling | None = None
    mixings: dict[str, Mixing] = field(default_factory=dict)  # by conditioning
    first_weights: Weights | None = None  # for standardised features

    @property
    def feature_values(self) -> int:
        vectors = self.train.new_vectors().sum() + (0 if self.val is self.train else self.val.new_vectors().sum())
        return int(vectors) * (self.spec.width or 0)
