"""What `train` gives."""

from pipelines.base.display import Block, Facts, Table
from pipelines.base.result import ModelResult
from pipelines.quality.results import band_table
from pipelines.registry.model_history import TrainingRecord
from pipelines.registry.records import VersionSummary

NOT_AMONG_THE_FACTS = {"bands", "baselines", "trials", "rows_digest"}


class _OfRun(ModelResult):
    run_id: str | None


class TrainResult(TrainingRecord, VersionSummary, _OfRun):
    """The version, its summary, and how it did on the validation rows."""

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Facts(self.model_dump(exclude_unset=True, exclude=NOT_AMONG_THE_FACTS))]
        if self.trials:
            blocks += ["", self._trial_table()]
        if self.bands:
            blocks += ["", band_table(self.bands)]
        if self.baselines:
            blocks += ["", *self.baselines.blocks()]
        return blocks

    def _trial_table(self) -> Table:
        rows = []
        for trial in self.trials:
            outcome = "registered" if trial.registered else trial.error or ""
            figures = [trial.val_loss, trial.val_auroc, trial.best_epoch]
            rows.append([*map(str, trial.settings.values()), *figures, outcome])
        return Table([*self.trials[0].settings, "val loss", "val AUROC", "best epoch", ""], rows)
