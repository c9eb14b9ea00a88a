"""`train`: from labelled features to a registered challenger. The same request resumes, and registers once."""

import math
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from filelock import FileLock

from heads.model import Model
from pipelines.adapters.registry import Version
from pipelines.adapters.tracking import Run
from pipelines.adapters.train_layout import TrainLayout
from pipelines.base.errors import RiskheadsError
from pipelines.base.model_ref import CHALLENGER
from pipelines.base.progress import note, progress
from pipelines.base.storage import Location, digest
from pipelines.data.bundle import Bundle
from pipelines.stages import drift
from pipelines.stages.session import Session
from pipelines.stages.training_plan import Inputs, Prepared, TrainRequest, check_inputs, prepare
from pipelines.workers import checkpoint
from pipelines.workers.checkpoint import RunFolder
from pipelines.workers.signature import NAMES
from pipelines.workers.train_loop import TrainJob


def train(session: Session, request: TrainRequest) -> dict[str, Any]:
    inputs = check_inputs(request)
    identity = digest(
        checkpoint.FORMAT_VERSION,
        [request.name, request.workers, request.read.columns, request.read.shape, inputs.backbone],
        [inputs.spec.kind, inputs.spec.model_dump(), request.settings.model_dump()],
        [[data.digest for data in inputs.data.values()], inputs.labels and inputs.labels.digest],
    )
    registry, folder = session.registry, RunFolder(session.workspace.training(identity))
    with _exclusive(folder.root):
        if version := registry.find(request.name, identity):
            note(f"{version} was trained on this data with these settings; there is nothing to redo.")
        else:
            version = _train_new(session, request, inputs, folder, identity)
        registry.point(CHALLENGER, version)
        folder.root.delete_folder()
    return {**version.names(), "run_id": version.run_id, **version.summary}


def _exclusive(folder: Location) -> AbstractContextManager[Any]:
    """A twin of this run waits, and then finds the work done. Object stores have no lock."""
    folder.parent.make_folder()
    return FileLock(f"{folder.path}.lock") if folder.is_local else nullcontext()


def _train_new(session: Session, request: TrainRequest, inputs: Inputs, folder: RunFolder, identity: str) -> Version:
    prepared = prepare(session, request, inputs, folder, identity)
    job, note_file = prepared.job, folder.root / "run.json"
    with session.tracker.run("train", request.name, resume=note_file.read_json()) as run:
        note_file.write_json(run.id)
        chosen = {
            "epochs": job.epochs,
            "batch_size": job.batch_size,
            "lr": job.spec.learning_rate if job.settings.lr is None else job.settings.lr,
        }
        run.log_params({f"train.{key}": value for key, value in (job.settings.model_dump() | chosen).items()})
        run.log_params({f"head.{key}": value for key, value in job.spec.model_dump().items()})
        run.log_params({"head": job.spec.kind, "backbone": inputs.backbone, **prepared.counts})
        for role, data in inputs.data.items():
            run.log_data(role, str(data), data.digest)
        if inputs.labels:
            run.log_data("labels", str(inputs.labels.file), inputs.labels.digest)
        if not folder.result.exists():
            _fit(session, request, job, run)
        if not (result := checkpoint.load(folder.result)):
            raise RiskheadsError(f"The workers left no result in {folder.root}.", "Run the same command again.")
        position, sections = result
        _log_epochs(run, position.history, run.last_step("train_loss"))
        bundle = _bundle(prepared, inputs.backbone, sections, position.history)
        best = position.history[position.best_epoch - 1]
        speed = float(np.median([entry["rows_per_second"] for entry in position.history]))
        summary = {"epochs": len(position.history), "best_epoch": position.best_epoch, **best, "rows_per_second": speed}
        run.log_metrics({"best_epoch": position.best_epoch, "best_val_loss": best.get("val_loss")})
        return session.registry.add(request.name, bundle, run, identity, summary | prepared.counts)


def _fit(session: Session, request: TrainRequest, job: TrainJob, run: Run) -> None:
    cluster = session.cluster
    cluster.require_shared([job.folder.root, job.train.row_groups[0].file])
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in job.spec.build().parameters())
    step_work = job.batch_size * parameters * math.prod(job.row_shape[:-1])
    layout = TrainLayout.plan(
        cluster.capacity(), request.workers, step_work, 2 * len(job.train) * math.prod(job.row_shape)
    )
    run.log_tags({"riskheads.layout": str(layout)})
    if job.folder.checkpoint.exists():
        note("Continuing from the last checkpoint")
    from pipelines.adapters.ray_train import fit

    logged, last, retry_at = run.last_step("train_loss"), None, 0.0
    with progress(f"Training {request.name} on {layout}") as update:

        def watch() -> bool:
            nonlocal logged, last, retry_at
            before = last
            with suppress(OSError):
                last = job.folder.progress.read_json()
            if last == before or not last:
                return False
            history = last["history"]
            losses = ", ".join(
                f"{title} {history[-1][name]:.4f}"
                for name, title in (("train_loss", "loss"), ("val_loss", "val"))
                if history and name in history[-1]
            )
            update(last["done"], f"epoch {len(history) + 1}/{job.epochs}  {losses}")
            try:
                logged = _log_epochs(run, history, logged) if time.monotonic() >= retry_at else logged
            except RiskheadsError:  # training outlasts an MLflow outage, and the curves catch up
                retry_at = time.monotonic() + 60
            return True

        fit(cluster, job, layout, watch)


def _log_epochs(run: Run, history: list[dict[str, float]], logged: int) -> int:
    if len(history) > logged:
        run.log_steps(dict(enumerate(history[logged:], logged + 1)))
    return max(logged, len(history))


def _bundle(
    prepared: Prepared, backbone: str | None, sections: checkpoint.Sections, history: list[dict[str, float]]
) -> Bundle:
    job, sample = prepared.job, sections["sample"]
    features = pa.table(list(sample["signature"].numpy().T), NAMES)
    spec, reference = job.spec, drift.describe(features, prepared.groups[0][sample["row"].numpy()])
    if logits := sections.get("val"):
        spec = spec.calibrated(logits, job.val.targets)
        reference |= drift.describe(pa.table(spec.verdicts(logits)), prepared.groups[1])
    return Bundle(Model(spec, sections["best"], backbone), prepared.seen, reference, history)
