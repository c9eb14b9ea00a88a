"""What `nightly` gives."""

from pydantic import Field

from pipelines.base.display import Block, Table
from pipelines.base.result import Result
from pipelines.drift.results import Drift
from pipelines.importing.results import ImportResult
from pipelines.scoring.results import ScoreResult


class RetrainResult(Result):
    model_version: int | None
    promoted: bool
    verdict: str


class ModelNightResult(Result):
    """A step that did not run, or failed, is None."""

    name: str
    to: str
    errors: list[str]
    import_: ImportResult | None = Field(None, alias="import")
    retrain: RetrainResult | None = None
    score: ScoreResult | None = None
    drift: Drift | None = None

    def as_row(self) -> list[object]:
        if not (score := self.score):
            return [self.name, "FAILED" if self.errors else "ready", None, None, None, None]
        outcome = "published" if score.published else "overtaken"
        return [score.model, outcome, score.rows_scored, score.rows_reused, score.rows_rejected, score.drift.in_brief()]


class NightlyResult(Result):
    shown_on_failure = True  # the other models' nights went on

    date: str
    dry_run: bool
    models: list[ModelNightResult]
    run_id: str | None = None  # a dry run has none of these three
    failed: list[str] = Field(default_factory=list)
    summary: str | None = None

    def blocks(self) -> list[Block]:
        headers = [self.date, "", "scored", "reused", "rejected", "drift"]
        blocks: list[Block] = [Table(headers, [model.as_row() for model in self.models])]
        blocks += [f"{model.name}: {model.retrain.verdict}" for model in self.models if model.retrain]
        return [*blocks, f"summary  {self.summary}"] if self.summary else blocks
