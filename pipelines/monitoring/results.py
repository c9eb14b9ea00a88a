"""What `monitor` gives."""

from pydantic import Field

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import ModelResult, Result
from pipelines.drift.results import Drift
from pipelines.evaluation.results import MetricDetail
from pipelines.promotion.results import ShadowResult

NIGHTS_SHOWN = 14


class Outcome(Result):
    """Of some rows, by their labels or by their scores. Precision and recall are the headline band's."""

    positives: float
    share: float  # of the rows that are positives
    precision: float | None
    recall: float | None
    auroc: float | None


class Figures(Result):
    rows: int
    bands: dict[str, int]
    flagged: int  # the headline band's size
    expected: Outcome  # of all the rows
    rows_labelled: int
    groups_labelled: int
    rows_seen: int  # of the labelled ones: those that the model was trained or validated on
    metrics: dict[str, float | None]
    details: dict[str, MetricDetail]
    expected_on_labelled: Outcome | None
    actual: Outcome | None

    @property
    def share_labelled(self) -> float:
        return self.rows_labelled / self.rows


class NightFigures(Figures, ModelResult):
    date: str
    new_rows: Figures | None  # where it also has rows of the night before, which would hide a fall
    drift: Drift | None = None  # as it was found that night
    fall: str | None = None

    @property
    def has_drifted(self) -> bool:
        return bool(self.drift and self.drift.drifted)


class MonitorResult(Result):
    scores: str
    model_name: str
    run_id: str
    report: str
    nights: list[NightFigures]
    nights_recomputed: int
    falls: list[str]  # in quality, on the last few nights that can be judged
    shadows: list[ShadowResult] = Field(default_factory=list)

    def blocks(self) -> list[Block]:
        headers = ["night", "version", "rows", "labelled", "flagged", "positives", "expected", "AUROC", "95% interval"]
        rows = [[*_cells(night), _remarks(night)] for night in self.nights[-NIGHTS_SHOWN:]]
        blocks: list[Block] = [Table([*headers, ""], rows), ""]
        if (last := self.nights[-1]).drift and last.has_drifted:
            blocks.append(f"Drift on {last.date}: {last.drift.in_words()}")
        blocks += [f"Quality fell on {fall}" for fall in self.falls]
        blocks += [shadow.in_words() for shadow in self.shadows[-3:]]
        return [*blocks, Facts({"report": self.report})]


def _cells(night: NightFigures) -> list[object]:
    auroc, expected = night.details.get("auroc"), night.expected_on_labelled or night.expected
    return [
        *(night.date, night.model_version, night.rows, f"{night.share_labelled:.0%}", night.flagged),
        night.actual and round(night.actual.positives),
        round(expected.positives),
        auroc and auroc.value,
        auroc.interval if auroc and auroc.value is not None else None,
    ]


def _remarks(night: NightFigures) -> str:
    remarks = {"fell": night.fall, "drifted": night.has_drifted, "trained on": night.rows_seen}
    return ", ".join(remark for remark, applies in remarks.items() if applies)
