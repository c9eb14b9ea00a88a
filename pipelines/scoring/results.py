"""What `score` gives."""

from pipelines.base.display import Block, Facts
from pipelines.base.result import ModelResult
from pipelines.drift.results import Drift


class ScoreResult(ModelResult):
    run_id: str
    scores: str
    alerts: str | None
    alert_count: int | None
    rejected: str
    rows_in: int
    rows_scored: int
    rows_reused: int
    rows_rejected: int
    rows_new: int | None = None  # at night: those that no recent night had
    files_passed_over: list[str] | None
    precision: str
    published: bool
    rows_repeated: int
    bands: dict[str, int]
    drift: Drift

    def blocks(self) -> list[Block]:
        shown = {"rejected": self.rejected if self.rows_rejected else None, "drift": self.drift.in_brief()}
        return [Facts(self.to_dict() | shown)]
