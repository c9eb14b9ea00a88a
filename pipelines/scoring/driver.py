"""`score`: score what is new, check the whole result, and publish it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.progress import note, warn
from pipelines.drift.check import DriftCheck, how_to_remove
from pipelines.features.compatibility import fit_to_data, require_backbone
from pipelines.features.deliveries import Deliveries
from pipelines.features.discovery import Data, discover
from pipelines.features.reader import column_names
from pipelines.features.rejects import Subset, enforce_reject_limit, join_rejects
from pipelines.registry.bundle import Bundle
from pipelines.registry.tracking import Run
from pipelines.registry.versions import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring import output, publishing
from pipelines.scoring.output import Provenance
from pipelines.scoring.store import SavedScores
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard


@dataclass(frozen=True)
class ScoreRequest:
    data: Location
    out: Location
    options: ScoreOptions = field(default_factory=ScoreOptions)
    rescore: bool = False
    workers: Workers | None = None
    on_drift: Literal["warn", "block"] = "warn"
    accept_drift: bool = False
    use: str = "score"  # saved scores of one use never evict those of another
    rejects_folder: Location | None = None  # to keep the rejected rows in, for good
    before_replacing: Callable[[Provenance | None], None] = lambda earlier: None


def check_places(session: Session, request: ScoreRequest) -> None:
    session.require_lasting(request.out, "output")
    for other in (request.data, session.workspace.root):
        if request.out.contains(other) or (other == request.data and other.contains(request.out)):
            raise UsageError(f"The output {request.out} overlaps {other}.", "Publish to a folder of its own.")
    request.out.require_writable()
    output.published_by(request.out)


def check_data(bundle: Bundle, data: Data, options: ScoreOptions, wanted: tuple[str, ...]) -> None:
    """Refuse data that the model can't score, or that lacks a `wanted` column."""
    spec = bundle.model.spec
    require_backbone(data, fit_to_data(spec, data, options.read)[1], bundle.model.backbone)
    if options.summary and not spec.task.summary_output:
        raise UsageError(f"The {spec.kind} head has no summary.", "Leave out --summary.")
    missing, seen = set(wanted), set[str]()
    for shard in reversed(data.shards) if missing else ():
        sharing = [spec.columns.id, spec.columns.group]
        seen |= options.read.our_names(column_names(shard), spec.columns.known, shard.file, sharing).keys()
        seen -= spec.columns.features.keys()
        if not (missing := missing - {*seen, spec.columns.id}):
            return
    if missing:
        raise UsageError(f"{data} has no column {min(missing)} beside its features.", did_you_mean(min(missing), seen))


def score(session: Session, version: Version, request: ScoreRequest, started: int | None = None) -> dict[str, Any]:
    """`started` is the run's place in line, which is taken before its model is chosen."""
    clock, options, out = time.monotonic(), request.options, request.out
    check_places(session, request)
    started = started or output.sequence_number(session.workspace, out)
    data, bundle = discover([request.data]), session.registry.download(version)
    check_data(bundle, data, options, options.keep)
    identity = digest(data.digest, bundle.digest, options.read.settings())
    rejected_file = session.workspace.rejected(identity, request.rejects_folder, "score")
    with session.tracker.run("score", str(version)) as run:
        run.log_params({**version.names(), "to": out, "precision": options.precision})
        run.log_data("scoring", str(data), data.digest)
        with SavedScores(
            session,
            version,
            bundle,
            data,
            options,
            use=request.use,
            purpose=out,
            rescore=request.rescore,
            workers=request.workers,
        ) as saved:
            deliveries = Deliveries(session.workspace.deliveries(version.name), saved.origins(), request.use)
            by_shard = saved.rejected()
            rejected = join_rejects(bundle.model.spec, by_shard.values())
            counts = {"rows_in": saved.scored + len(rejected), "rows_rejected": len(rejected)}
            run.log_metrics(counts)
            new_rows = _unchecked_rows(bundle, saved, deliveries, by_shard)
            enforce_reject_limit(rejected, counts["rows_in"], options.read.max_rejects, rejected_file, data, new_rows)
            provenance = Provenance(version.name, version.number, data.digest, started)
            published = _publish(session, run, provenance, bundle, saved, deliveries, request)
        work = {"rows_scored": saved.scored_now, "rows_reused": saved.scored - saved.scored_now}
        run.log_metrics(work | {"seconds": time.monotonic() - clock})
    session.workspace.prune()
    return {
        **version.names(),
        "run_id": run.id,
        "scores": str(output.scores_file(out)),
        "rejected": str(rejected_file),
        "rows_in": counts["rows_in"],
        **work,
        "rows_rejected": len(rejected),
        "files_passed_over": data.names_passed_over(),
        "precision": " and ".join(sorted({summary.precision for summary in saved.shards.values() if summary.scored})),
        **published,
    }


def _unchecked_rows(
    bundle: Bundle, saved: SavedScores, deliveries: Deliveries, rejected: dict[Shard, pa.Table]
) -> list[Subset]:
    subsets = []
    for delivery in deliveries.unsettled() if rejected else ():
        shards = deliveries.shards_of(delivery)
        if delivery.state == "unchecked" and (with_rejects := [shard for shard in rejected if shard in shards]):
            rows = sum(saved.shards[shard].scored + saved.shards[shard].rejected for shard in shards)
            table = join_rejects(bundle.model.spec, map(rejected.__getitem__, with_rejects))
            subsets.append(Subset("new rows", rows, table, how_to_remove(with_rejects)))
    return subsets


def _publish(
    session: Session,
    run: Run,
    provenance: Provenance,
    bundle: Bundle,
    saved: SavedScores,
    deliveries: Deliveries,
    request: ScoreRequest,
) -> dict[str, Any]:
    spec, is_published = bundle.model.spec, True
    check = DriftCheck(spec, saved, deliveries)
    try:
        with output.replacing(session.workspace, request.out, provenance.started, request.before_replacing) as staged:
            written = publishing.write_scores(staged, spec, provenance, saved, request.options.keep, check.samples)
            drifts = check.verdict(bundle.reference, request.accept_drift)
            run.log_tags({"riskheads.drift": drifts["status"]})
            run.log_metrics(
                {f"drift.{name}": measure["distance"] for name, measure in drifts["measures"].items()}
                | {f"band.{name}": count for name, count in written.bands.items()}
                | {"rows_repeated": written.repeats}
            )
            _react_to_drift(drifts, check, request, f"{provenance.model_name}/{provenance.model_version}")
    except output.Superseded:
        is_published = False
        note(f"A run that started later has published {request.out}; its scores stay.")
    deliveries.record_passed(check.passing)
    if written.repeats:
        warn(f"{written.repeats:,} rows repeat the key of an earlier row; each has its own score")
    return {"published": is_published, "rows_repeated": written.repeats, "bands": written.bands, "drift": drifts}


def _react_to_drift(drifts: dict[str, Any], check: DriftCheck, request: ScoreRequest, model: str) -> None:
    if drifts["status"] == "no reference" and request.on_drift == "block":
        warn(f"{model} was not trained here and has no drift reference, so nothing can be blocked")
    if not drifts["drifted"]:
        return
    problem = f"{request.data} has drifted from what {model} was trained on, in {', '.join(drifts['drifted'])}"
    if request.on_drift == "block":
        raise DataError(f"{problem}; nothing was published.", check.remedy(), {"drift": drifts})
    warn(f"{problem}. {check.remedy()}")
