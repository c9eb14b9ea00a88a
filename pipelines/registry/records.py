"""What we keep in the registry's tags: a summary of each version, and each move of `@champion` with its evidence."""

from dataclasses import dataclass, field
from datetime import date

from pydantic import ConfigDict, Field

from pipelines.base.result import Result

PROMOTION, ROLLBACK = "promotion", "rollback"


class VersionSummary(Result):
    """Empty for a version that riskheads did not make."""

    model_config = ConfigDict(extra="allow")

    head: str | None = None
    backbone: str | None = None
    adopted_from: str | None = None
    epochs: int | None = None
    best_epoch: int | None = None
    train_loss: float | None = None
    rows_per_second: float | None = None
    val_loss: float | None = None
    val_auroc: float | None = None
    val_average_precision: float | None = None
    initialised_from: str | None = None
    rows_digest: str | None = None  # of its settings and labelled rows, whatever it started from
    latest_row: str | None = None  # the date of the latest that it was trained or validated on
    rows_train: int | None = None
    rows_val: int | None = None
    rows_test: int | None = None
    rows_unlabelled: int | None = None
    rows_rejected: int | None = None
    metrics: dict[str, float | None] = Field(default_factory=dict)  # of its latest evaluation


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    run_id: str | None
    summary: VersionSummary = field(compare=False)
    created: date | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"

    def as_params(self) -> dict[str, object]:
        return {"model_name": self.name, "model_version": self.number}


class Flagging(Result):
    """What a model's headline band takes. `agreement` is its Matthews correlation with the truth."""

    rows: int
    recall: float | None
    false_positive_rate: float | None
    agreement: float


class BandEvidence(Result):
    band: str
    challenger: Flagging
    incumbent: Flagging | None
    worse_in: float  # the share of resamples


class Evidence(Result):
    """`metric` and what follows it are there only after a comparison."""

    model_config = ConfigDict(extra="allow")

    forced: bool = False
    confirmed: bool = False  # the champion was promoted again, to end a rollback's suspension
    run_id: str | None = None
    metric: str | None = None
    against: str | None = None
    challenger: float | None = None
    incumbent: float | None = None
    confidence: float = 0.0
    undefined: str | None = None
    rows: int = 0
    rows_seen: int = 0
    without_seen_rows: list[str] = Field(default_factory=list)
    groups: int = 0
    shadow_nights: int = 0  # with labels, if the rows are theirs
    data: str | None = None
    confidence_needed: float = 0.0
    bands: BandEvidence | None = None


class Move(Result):
    kind: str
    from_: int | None = Field(alias="from")
    to: int
    time: str
    evidence: Evidence
