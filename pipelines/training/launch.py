"""Starting the ranks on Ray, and following them until they have left their result."""

import time
from typing import TYPE_CHECKING

from pipelines.base.errors import RiskheadsError
from pipelines.base.progress import Update, note, progress
from pipelines.features.specs import parameter_count
from pipelines.registry.model_history import Epoch
from pipelines.runtime.cluster import Cluster
from pipelines.runtime.watchdog import Watchdog
from pipelines.runtime.workers import Workers
from pipelines.training.job import TrainJob
from pipelines.training.layout import TrainLayout
from pipelines.training.progress_file import Progress, ProgressFile

if TYPE_CHECKING:
    from pipelines.registry.tracking import Run

OUTAGE_PAUSE_SECONDS = 60


class Curves:
    """Logs each epoch once, whichever process of a resumed run trained it."""

    def __init__(self, run: "Run") -> None:
        self._run, self._logged = run, run.last_step("train_loss")

    def log(self, history: list[Epoch]) -> None:
        if new := history[self._logged :]:
            self._run.log_steps({step: epoch.to_dict() for step, epoch in enumerate(new, self._logged + 1)})
            self._logged = len(history)


class _Follower:
    def __init__(self, job: TrainJob, curves: Curves, update: Update, watchdog: Watchdog) -> None:
        self._epochs, self._file = max(trial.epochs for trial in job.trials), ProgressFile(job.folder.progress)
        self._trials = len(job.trials)
        self._curves, self._update, self._watchdog = curves, update, watchdog
        self._last: Progress | None = None
        self._next_log = 0.0

    def look(self) -> None:
        progress = self._file.read()
        if not progress or progress == self._last:
            self._watchdog.check()
            return
        self._last = progress
        self._watchdog.feed()
        detail = _losses(progress.history) if self._trials == 1 else f"{self._trials} trials"
        self._update(progress.done, f"epoch {len(progress.history) + 1}/{self._epochs}  {detail}")
        if self._trials == 1 and time.monotonic() >= self._next_log:
            try:
                self._curves.log(progress.history)
            except RiskheadsError:  # training outlasts an MLflow outage, and the curves catch up
                self._next_log = time.monotonic() + OUTAGE_PAUSE_SECONDS


def _losses(history: list[Epoch]) -> str:
    if not history:
        return ""
    last = history[-1]
    return f"loss {last.train_loss:.4f}" + ("" if last.val_loss is None else f", val {last.val_loss:.4f}")


def begin(cluster: Cluster) -> None:
    """Have Ray start while the driver fits the baseline."""
    cluster.connect()


def fit(cluster: Cluster, name: str, job: TrainJob, workers: Workers | None, run: "Run") -> None:
    cluster.require_shared([job.folder.root, job.train.row_groups[0].file])
    first = job.trials[0]
    step_work = first.batch_size * parameter_count(first.spec) * float(job.train.lengths.mean())
    value_bytes = 2 if job.spec.task.allows_bf16 and job.settings.precision != "fp32" else 4
    layout = TrainLayout.plan(cluster.capacity(), workers, step_work, value_bytes * job.feature_values)
    run.log_tags({"riskheads.layout": str(layout)})
    if job.folder.checkpoint.exists():
        note("Continuing from the last checkpoint")
    child = cluster.connected()
    meeting_folder = str(child.folder) if cluster.is_private else None
    with progress(f"Training {name} on {layout}") as update:
        follower = _Follower(job, Curves(run), update, Watchdog(f"{layout.workers.least} training workers"))
        if failure := child.call("pipelines.training.ray_train:fit", job, layout, meeting_folder, tick=follower.look):
            raise failure
