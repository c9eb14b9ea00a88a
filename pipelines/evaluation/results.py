"""What `evaluate` gives."""

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import ModelResult, Result
from pipelines.base.text import figure
from pipelines.drift.results import Drift
from pipelines.quality.results import BandQuality, Baselines, Lift, band_table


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
        return "too few to tell" if self.low is None else f"{figure(self.low)} to {figure(self.high)}"


class Slice(Result):
    rows: int
    groups: int
    positives: int
    flag_rate: float  # the share in the headline band
    false_positive_rate: float | None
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
    band_quality: dict[str, BandQuality]
    lift: list[Lift]
    baselines: Baselines
    by: str | None
    slices: dict[str, Slice]
    drift: Drift
    report: str

    def blocks(self) -> list[Block]:
        details = self.details.values()
        defined = [[one.title, one.value, one.interval, one.baseline] for one in details if one.value is not None]
        blocks: list[Block] = [Table([self.model, "value", "95% interval", "baseline"], defined)]
        blocks += [f"{one.title} is undefined: {one.undefined}" for one in details if one.value is None]
        blocks += ["", *self.baselines.blocks(), "", band_table(self.band_quality)]
        if self.lift:
            budgets = [[f"{one.budget:.1%}", one.rows, one.precision, one.recall, one.lift] for one in self.lift]
            blocks += ["", Table(["review the top", "rows", "precision", "recall", "lift"], budgets)]
        if self.confusion:
            rows = [[name, *counts.values()] for name, counts in self.confusion.items()]
            blocks += ["", Table(["true class \\ band", *self.confusion], rows)]
        if self.by and self.slices:
            names = list(self.metrics)[:2]
            rows = [
                [label, one.rows, one.positives, one.flag_rate, one.false_positive_rate, *map(one.metrics.get, names)]
                for label, one in self.slices.items()
            ]
            blocks += ["", Table([self.by, "rows", "positives", "flag rate", "false-positive rate", *names], rows)]
        counts = {name: getattr(self, name) for name in RowCounts.model_fields}
        return [*blocks, "", Facts(counts | {"drift": self.drift.in_brief(), "report": self.report})]
