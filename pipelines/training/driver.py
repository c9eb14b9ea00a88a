"""`train`: from labelled features to a registered challenger. The same request resumes, and registers once."""

from dataclasses import replace

import numpy as np

from heads.checksums import checksum
from pipelines.base.digest import digest
from pipelines.base.errors import RiskheadsError
from pipelines.base.progress import note, warn
from pipelines.registry.model_ref import CHALLENGER, checked_name
from pipelines.registry.records import Version, VersionSummary
from pipelines.session import Session
from pipelines.storage.locks import exclusive
from pipelines.training import checkpoint, launch, run_log
from pipelines.training.assembly import assemble
from pipelines.training.checkpoint import RunFolder, TrialState
from pipelines.training.plan import TrainPlan, plan_rows
from pipelines.training.recipe import make_recipe
from pipelines.training.request import TrainInputs, TrainRequest, check_inputs
from pipelines.training.results import TrainResult


def train(session: Session, request: TrainRequest) -> TrainResult:
    registry = session.registry
    request = _with_band_rule(session, request)
    inputs = check_inputs(request)
    settings, start = _settings_digest(request, inputs), _start_digest(request)
    labels_digest = inputs.labels.digest if inputs.labels else None
    asked = digest(settings, start, [data.digest for data in inputs.data.values()], labels_digest)
    folder = RunFolder(session.workspace.training(asked))
    # A twin of this run waits, and then finds the work done.
    with exclusive(session.workspace.training_lock(asked)):
        version = existing = registry.find(request.name, asked)
        if not version:
            plan = plan_rows(session, request, inputs, folder, asked)
            rows_digest = digest(settings, plan.digests)  # rows without labels change nothing
            identity = digest(rows_digest, start)
            existing = registry.find(request.name, identity) or _start_if_it_has_these_rows(request, rows_digest)
            plan = replace(plan, counts=plan.counts.updated(rows_digest=rows_digest))
            version = existing or _train_new(session, request, inputs, plan, folder, identity)
            registry.also_known_as(version, asked)
        if existing:
            note(f"{version} was trained on these rows with these settings; there is nothing to redo.")
        registry.point(CHALLENGER, version)
        folder.root.delete_folder()
    record = registry.download(version).training
    if record.baselines and not record.baselines.beats_constant:
        warn(f"on the validation rows, {version} does not clearly beat a constant")
    facts = version.summary.to_dict() | record.to_dict()
    return TrainResult(model_name=version.name, model_version=version.number, run_id=version.run_id, **facts)


def _with_band_rule(session: Session, request: TrainRequest) -> TrainRequest:
    """Whoever reads a name's bands relies on what they mean, so the champion's rule stays."""
    champion = session.registry.champions_spec(checked_name(request.name), request.spec.kind)
    if not champion:
        return request
    return replace(request, spec=request.spec.updated(**champion.bands.rule(request.spec.given())))


def _settings_digest(request: TrainRequest, inputs: TrainInputs) -> str:
    """Of all that decides the model, but for its rows and its first weights."""
    spec, settings = inputs.spec, request.settings
    return digest(
        checkpoint.FORMAT_VERSION,
        [request.name, request.workers, request.read.settings(), inputs.backbone],
        [spec.kind, spec.bands.as_trained(spec.settings()), sorted(spec.fitted.given())],
        [settings.model_dump(), sorted(settings.model_fields_set & {"val_share", "test_share"})],
        list(request.tried.items()),
    )


def _start_digest(request: TrainRequest) -> str | None:
    start = request.start
    return digest(start.bundle.digest, checksum(start.seen.hashes.data)) if start else None


def _start_if_it_has_these_rows(request: TrainRequest, rows_digest: str) -> Version | None:
    """Or each night's champion would start another round on the same rows."""
    if request.start and request.only_with_new_rows and request.start.version.summary.rows_digest == rows_digest:
        return request.start.version
    return None


def _train_new(
    session: Session, request: TrainRequest, inputs: TrainInputs, plan: TrainPlan, folder: RunFolder, identity: str
) -> Version:
    with run_log.resumed_run(session, folder, "train", "train", request.name) as run:
        run.log_params({"head": inputs.spec.kind, "backbone": inputs.backbone, **plan.counts.to_dict()})
        run.log_params({f"try.{key}": values for key, values in request.tried.items()})
        for role, data in inputs.data.items():
            run.log_data(role, str(data), data.digest)
        if inputs.labels:
            run.log_data("labels", str(inputs.labels.file), inputs.labels.digest)
        result = checkpoint.load(folder.result)
        if not result:
            launch.begin(session.cluster)
        recipe = make_recipe(request, inputs, plan, folder)
        job = recipe.job
        if len(job.trials) == 1:
            run_log.log_settings(run, job.trials[0])
        if not result:
            launch.fit(session.cluster, request.name, job, request.workers, run)
            result = checkpoint.load(folder.result)
        if not result:
            raise RiskheadsError(f"The workers left no result in {folder.root}.", "Run the same command again.")

        bundle, outcome = assemble(recipe, result, inputs.backbone), result.state.trials[result.state.winner]
        run_log.log_outcome(run, job.trials[result.state.winner], outcome)
        if request.tried:
            trials = run_log.log_trials(session, request.name, job, result.state)
            bundle = replace(bundle, training=bundle.training.updated(trials=trials))
        if (compared := bundle.training.baselines) and compared.linear:
            run.log_metrics({f"linear_val_{name}": value for name, value in compared.linear.to_dict().items()})
        return session.registry.add(request.name, bundle, plan.seen, run, identity, _summary(request, plan, outcome))


def _summary(request: TrainRequest, plan: TrainPlan, outcome: TrialState) -> VersionSummary:
    best_epoch = outcome.best.epoch if outcome.best else len(outcome.history)
    speed = float(np.median([epoch.rows_per_second for epoch in outcome.history]))
    figures = outcome.history[best_epoch - 1].updated(rows_per_second=speed)
    summary = plan.counts.updated(epochs=len(outcome.history), best_epoch=best_epoch, **figures.to_dict())
    return summary.updated(initialised_from=str(request.start.version)) if request.start else summary
