"""What `evaluate` gives."""

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import ModelResult, Result
from pipelines.base.text import figure
from pipelines.drift.results import Drift


class MetricDetail(Result):
    """Either a value with its 95% interval and baseline, or why it is `undefined`."""

    title: str
    value: float | None
    low: float | None = None
    high: float | None = None
    baseline: float | None = None
    undefined: str | None = None

    @property
    def interval(self) -> str:
        return "too few groups" if self.low is None else f"{figure(self.low)} to {figure(self.high)}"


class Slice(Result):
    rows: int
    groups: int
    metrics: dict[str, float | None]
    details: dict[str, MetricDetail]


class RowCounts(Result):
    rows_in: int
    rows_evaluated: int
    rows_seen: int
    rows_unlabelled: int
    rows_rejected: int


class EvaluateResult(RowCounts, ModelResult):
    run_id: str
    data: str
    seen_rows_known: bool
    groups: int
    metrics: dict[str, float | None]
    details: dict[str, MetricDetail]
    confusion: dict[str, dict[str, int]] | None
    bands: dict[str, int]
    by: str | None
    slices: dict[str, Slice]
    drift: Drift
    report: str

    def blocks(self) -> list[Block]:
        details = self.details.values()
        defined = [[one.title, one.value, one.interval, one.baseline] for one in details if one.value is not None]
        blocks: list[Block] = [Table([self.model, "value", "95% interval", "baseline"], defined)]
        blocks += [f"{one.title} is undefined: {one.undefined}" for one in details if one.value is None]
        if self.confusion:
            rows = [[name, *counts.values()] for name, counts in self.confusion.items()]
            blocks += ["", Table(["true class \\ band", *self.confusion], rows)]
        if self.by and self.slices:
            names = list(self.metrics)[:2]
            rows = [[label, one.rows, *map(one.metrics.get, names)] for label, one in self.slices.items()]
            blocks += ["", Table([self.by, "rows", *names], rows)]
        counts = {name: getattr(self, name) for name in RowCounts.model_fields}
        return [*blocks, "", Facts(counts | {"drift": self.drift.in_brief(), "report": self.report})]
