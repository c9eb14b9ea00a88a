"""What `nightly` gives."""

from pydantic import Field

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import Result
from pipelines.drift.results import Drift
from pipelines.importing.results import ImportResult
from pipelines.monitoring.results import MonitorResult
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
    from_shadow: RetrainResult | None = None  # once a version has proved better there
    shadows: list[int] = Field(default_factory=list)  # the versions that scored in the shadow tonight
    monitor: MonitorResult | None = None
    notes: list[str] = Field(default_factory=list)

    def remarks(self) -> list[str]:
        verdicts = [one.verdict for one in (self.from_shadow, self.retrain) if one]
        in_the_shadow = [f"{self.name}/{number} scored in the shadow." for number in self.shadows]
        return [*verdicts, *in_the_shadow, *self.notes]

    def falls(self) -> list[str]:
        return [f"Quality fell on {fall}." for fall in self.monitor.falls] if self.monitor else []

    def as_row(self) -> list[object]:
        if not (score := self.score):
            return [self.name, "FAILED" if self.errors else "ready", None, None, None, None]
        outcome = "published" if score.published else "overtaken"
        return [score.model, outcome, score.rows_scored, score.rows_reused, score.rows_rejected, score.drift.status]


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
        for model in self.models:
            drifted = [f"Drift: {model.drift.in_words()}."] if model.drift and model.drift.drifted else []
            blocks += [f"{model.name}: {words}" for words in (*drifted, *model.falls(), *model.remarks())]
        reports = {f"{model.name} monitor": model.monitor.report for model in self.models if model.monitor}
        return [*blocks, Facts({"summary": self.summary} | reports)] if self.summary else blocks
