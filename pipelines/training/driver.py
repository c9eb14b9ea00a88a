"""`train`: from labelled features to a registered challenger. The same request resumes, and registers once."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from heads.checksums import encode_record
from heads.model import Model
from pipelines.base.digest import digest
from pipelines.base.errors import RiskheadsError
from pipelines.base.progress import note, progress
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import NAMES
from pipelines.features.specs import parameter_count
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHALLENGER
from pipelines.registry.tracking import Run
from pipelines.registry.versions import Version
from pipelines.session import Session
from pipelines.storage.locks import exclusive
from pipelines.storage.records import read_derived
from pipelines.training import checkpoint
from pipelines.training.checkpoint import RunFolder
from pipelines.training.layout import TrainLayout
from pipelines.training.loop import TrainJob
from pipelines.training.plan import Inputs, Prepared, TrainRequest, check_inputs, prepare


def train(session: Session, request: TrainRequest) -> dict[str, Any]:
    inputs = check_inputs(request)
    recipe = digest(
        checkpoint.FORMAT_VERSION,
        [request.name, request.workers, request.read.settings(), inputs.backbone],
        [inputs.spec.kind, inputs.spec.settings(), sorted(inputs.spec.given().keys() & {"trained_with"})],
        request.settings.model_dump(),
    )
    asked = digest(recipe, [data.digest for data in inputs.data.values()], inputs.labels and inputs.labels.digest)
    registry, folder = session.registry, RunFolder(session.workspace.training(asked))
    # A twin of this run waits, and then finds the work done.
    with exclusive(folder.root.parent / f"{asked}.lock"):
        version = existing = registry.find(request.name, asked)
        if not version:
            prepared = prepare(session, request, inputs, folder, asked)
            identity = digest(recipe, prepared.digests)  # rows without labels change nothing
            existing = registry.find(request.name, identity)
            version = existing or _train_new(session, request, inputs, prepared, identity)
            registry.also_known_as(version, asked)
        if existing:
            note(f"{version} was trained on these rows with these settings; there is nothing to redo.")
        registry.point(CHALLENGER, version)
        folder.root.delete_folder()
    return {**version.names(), "run_id": version.run_id, **version.summary}


def _train_new(session: Session, request: TrainRequest, inputs: Inputs, prepared: Prepared, identity: str) -> Version:
    job, folder = prepared.job, prepared.job.folder
    interrupted = read_derived(folder.root / "run.json", checkpoint.FORMAT_VERSION) or {}
    with session.tracker.run("train", request.name, resume=interrupted.get("run_id")) as run:
        (folder.root / "run.json").write(encode_record({"run_id": run.id}, checkpoint.FORMAT_VERSION))
        chosen = {
            "epochs": job.epochs,
            "batch_size": job.batch_size,
            "lr": job.spec.task.learning_rate if job.settings.lr is None else job.settings.lr,
        }
        run.log_params({f"train.{key}": value for key, value in (job.settings.model_dump() | chosen).items()})
        run.log_params({f"head.{key}": value for key, value in job.spec.settings().items()})
        run.log_params({"head": job.spec.kind, "backbone": inputs.backbone, **prepared.counts})
        for role, data in inputs.data.items():
            run.log_data(role, str(data), data.digest)
        if inputs.labels:
            run.log_data("labels", str(inputs.labels.file), inputs.labels.digest)
        if not (result := checkpoint.load(folder.result)):
            _fit(session, request, job, run)
        if not (result := result or checkpoint.load(folder.result)):
            raise RiskheadsError(f"The workers left no result in {folder.root}.", "Run the same command again.")
        position, sections = result
        _log_epochs(run, position.history, run.last_step("train_loss"))
        bundle = _bundle(prepared, inputs.backbone, sections, position.history)
        best = position.history[position.best_epoch - 1]
        speed = float(np.median([entry["rows_per_second"] for entry in position.history]))
        summary = {"epochs": len(position.history), "best_epoch": position.best_epoch, **best, "rows_per_second": speed}
        run.log_metrics({"best_epoch": position.best_epoch, "best_val_loss": best.get("val_loss")})
        return session.registry.add(request.name, bundle, prepared.seen, run, identity, summary | prepared.counts)


def _fit(session: Session, request: TrainRequest, job: TrainJob, run: Run) -> None:
    cluster = session.cluster
    cluster.require_shared([job.folder.root, job.train.row_groups[0].file])
    step_work = job.batch_size * parameter_count(job.spec) * float(job.train.lengths.mean())
    layout = TrainLayout.plan(cluster.capacity(), request.workers, step_work, 2 * job.feature_values)
    run.log_tags({"riskheads.layout": str(layout)})
    if job.folder.checkpoint.exists():
        note("Continuing from the last checkpoint")
    from pipelines.training.ray_train import fit

    logged, last, retry_at = run.last_step("train_loss"), None, 0.0
    with progress(f"Training {request.name} on {layout}") as update:

        def watch() -> bool:
            nonlocal logged, last, retry_at
            before = last
            with suppress(OSError):
                last = read_derived(job.folder.progress, checkpoint.FORMAT_VERSION) or last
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
        spec = spec.updated(**spec.bands.fit(logits, job.val.targets))
        reference |= drift.describe(pa.table(spec.bands.score_and_band(logits)), prepared.groups[1])
    return Bundle(Model(spec, sections["best"], backbone), reference, history)
