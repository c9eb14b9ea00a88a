"""`train`: from labelled features to a registered challenger. The same request resumes, and registers once."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from heads.checksums import encode_record
from heads.model import Model
from pipelines.base.digest import digest
from pipelines.base.errors import RiskheadsError
from pipelines.base.progress import note
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import stats_table
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHALLENGER
from pipelines.registry.records import Version
from pipelines.session import Session
from pipelines.storage.locks import exclusive
from pipelines.storage.records import read_derived
from pipelines.training import checkpoint, launch
from pipelines.training.checkpoint import BEST, SAMPLE, STATS, VAL, Checkpoint, RunFolder
from pipelines.training.learner import peak_lr
from pipelines.training.plan import TrainInputs, TrainPlan, TrainRequest, check_inputs, prepare
from pipelines.training.ranks import ROW
from pipelines.training.results import TrainResult

if TYPE_CHECKING:
    from pipelines.registry.tracking import Run


def train(session: Session, request: TrainRequest) -> TrainResult:
    inputs = check_inputs(request)
    recipe = _recipe(request, inputs)
    labels_digest = inputs.labels.digest if inputs.labels else None
    asked = digest(recipe, [data.digest for data in inputs.data.values()], labels_digest)
    registry, folder = session.registry, RunFolder(session.workspace.training(asked))
    # A twin of this run waits, and then finds the work done.
    with exclusive(folder.root.parent / f"{asked}.lock"):
        version = existing = registry.find(request.name, asked)
        if not version:
            plan = prepare(session, request, inputs, folder, asked)
            identity = digest(recipe, plan.digests)  # rows without labels change nothing
            existing = registry.find(request.name, identity)
            version = existing or _train_new(session, request, inputs, plan, identity)
            registry.also_known_as(version, asked)
        if existing:
            note(f"{version} was trained on these rows with these settings; there is nothing to redo.")
        registry.point(CHALLENGER, version)
        folder.root.delete_folder()
    summary = version.summary.to_dict()
    return TrainResult(model_name=version.name, model_version=version.number, run_id=version.run_id, **summary)


def _recipe(request: TrainRequest, inputs: TrainInputs) -> str:
    """A digest of all that decides the model, but for its rows."""
    spec = inputs.spec
    return digest(
        checkpoint.FORMAT_VERSION,
        [request.name, request.workers, request.read.settings(), inputs.backbone],
        [spec.kind, spec.settings(), sorted(spec.given().keys() & {"trained_with"})],
        request.settings.model_dump(),
    )


def _train_new(session: Session, request: TrainRequest, inputs: TrainInputs, plan: TrainPlan, identity: str) -> Version:
    folder = plan.job.folder
    interrupted = read_derived(folder.run_id, checkpoint.FORMAT_VERSION) or {}
    with session.tracker.run("train", request.name, resume=interrupted.get("run_id")) as run:
        folder.run_id.write(encode_record({"run_id": run.id}, checkpoint.FORMAT_VERSION))
        _log_request(run, inputs, plan)
        result = checkpoint.load(folder.result)
        if not result:
            launch.fit(session.cluster, request.name, plan.job, request.workers, run)
            result = checkpoint.load(folder.result)
        if not result:
            raise RiskheadsError(f"The workers left no result in {folder.root}.", "Run the same command again.")
        state = result.state
        launch.Curves(run).log(state.history)
        run.log_metrics({"best_epoch": state.best_epoch, "best_val_loss": state.best.val_loss})
        speed = float(np.median([epoch.rows_per_second for epoch in state.history]))
        best = state.best.updated(rows_per_second=speed)
        summary = plan.counts.updated(epochs=len(state.history), best_epoch=state.best_epoch, **best.to_dict())
        return session.registry.add(request.name, _bundle(plan, inputs, result), plan.seen, run, identity, summary)


def _log_request(run: "Run", inputs: TrainInputs, plan: TrainPlan) -> None:
    job = plan.job
    chosen = {"epochs": job.epochs, "batch_size": job.batch_size, "lr": peak_lr(job.spec, job.settings)}
    run.log_params({f"train.{key}": value for key, value in (job.settings.model_dump() | chosen).items()})
    run.log_params({f"head.{key}": value for key, value in job.spec.settings().items()})
    run.log_params({"head": job.spec.kind, "backbone": inputs.backbone, **plan.counts.to_dict()})
    for role, data in inputs.data.items():
        run.log_data(role, str(data), data.digest)
    if inputs.labels:
        run.log_data("labels", str(inputs.labels.file), inputs.labels.digest)


def _bundle(plan: TrainPlan, inputs: TrainInputs, result: Checkpoint) -> Bundle:
    """The best weights, with their bands fitted on the validation rows, and a reference for drift."""
    spec, sample = plan.job.spec, result.sections[SAMPLE]
    reference = drift.describe(stats_table(sample[STATS]), plan.train_groups[sample[ROW].numpy()])
    if logits := result.sections.get(VAL):
        spec = spec.updated(**spec.bands.fit(logits, plan.job.val.targets))
        reference |= drift.describe(pa.table(spec.bands.score_and_band(logits)), plan.val_groups)
    return Bundle(Model(spec, result.sections[BEST], inputs.backbone), reference, result.state.history)
