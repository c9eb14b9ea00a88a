"""What `demo` gives."""

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import ModelResult, Result
from pipelines.monitoring.results import MonitorResult


class DemoModel(ModelResult):
    rows: int
    auroc: float | None
    average_precision: float | None
    scores: str
    report: str


class DemoResult(Result):
    models: list[DemoModel]
    workspace: str
    nightly_config: str
    monitor: MonitorResult

    def blocks(self) -> list[Block]:
        rows = [[one.model, one.rows, one.auroc, one.average_precision] for one in self.models]
        places = {"workspace": self.workspace, "nightly config": self.nightly_config}
        places |= {f"{one.model_name} scores": one.scores for one in self.models}
        places |= {f"{one.model_name} report": one.report for one in self.models}
        models = Table(["model", "new rows scored", "AUROC", "average precision"], rows)
        return ["", models, "", Facts(places), "", *self.monitor.blocks()]
