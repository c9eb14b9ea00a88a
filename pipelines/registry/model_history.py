"""What a model keeps of its training: its losses by epoch, and what its rows looked like."""

from typing import Any

from pydantic import Field

from pipelines.base.result import Result
from pipelines.quality.results import BandQuality, Baselines


class Epoch(Result):
    train_loss: float
    rows_per_second: float
    val_loss: float | None = None  # these three are of the epoch's best check
    val_auroc: float | None = None
    val_average_precision: float | None = None


class Distribution(Result):
    """Of a number, as `cumulative` shares at `points`; or of a name, as `shares`."""

    rows: float  # how many independent ones it stands on
    points: list[float] | None = None
    cumulative: list[float] | None = None
    shares: dict[str, float] | None = None


Reference = dict[str, Distribution]  # by measure


class TrialSummary(Result):
    settings: dict[str, Any]  # those that were tried
    run_id: str
    epochs: int
    best_epoch: int
    val_loss: float | None  # without class weights, so that any two compare
    val_auroc: float | None
    val_average_precision: float | None
    registered: bool
    error: str | None


class TrainingRecord(Result):
    """What training chose, and how that did on the validation rows. Empty for a model that it did not make."""

    conditioning: str | None = None
    members: int | None = None
    linear_share: float | None = None
    best_step: int | None = None
    bands: dict[str, BandQuality] = Field(default_factory=dict)
    baselines: Baselines | None = None
    trials: list[TrialSummary] = Field(default_factory=list)
