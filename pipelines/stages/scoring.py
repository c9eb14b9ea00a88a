"""`score`: score what is new, check the whole result, and publish it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from pipelines.adapters.registry import Version
from pipelines.adapters.tracking import Run
from pipelines.base.config import Workers
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.progress import note, warn
from pipelines.base.storage import Location, digest
from pipelines.data.bundle import Bundle
from pipelines.data.compatibility import fit_to_data, require_backbone
from pipelines.data.discovery import Data, discover
from pipelines.data.part import Part
from pipelines.data.read_options import known_columns
from pipelines.data.reader import column_names
from pipelines.data.rejects import Subset, join_rejects, settle_rejects
from pipelines.stages import output, publishing
from pipelines.stages.deliveries import Deliveries
from pipelines.stages.drift_check import DriftCheck, how_to_remove
from pipelines.stages.output import Stamp
from pipelines.stages.score_store import SavedScores
from pipelines.stages.session import Session
from pipelines.workers.part_scorer import ScoreOptions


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
    before_replacing: Callable[[Stamp | None], None] = lambda earlier: None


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
    if options.summary and not spec.summary_output:
        raise UsageError(f"The {spec.kind} head has no summary.", "Leave out --summary.")
    missing, seen = set(wanted), set[str]()
    for part in reversed(data.parts) if missing else ():
        sharing = [spec.id_column, spec.group_column]
        seen |= options.read.our_names(column_names(part), known_columns(spec), part.file, sharing).keys()
        seen -= spec.feature_columns.keys()
        if not (missing := missing - {*seen, spec.id_column}):
            return
    if missing:
        raise UsageError(f"{data} has no column {min(missing)} beside its features.", did_you_mean(min(missing), seen))


def score(session: Session, version: Version, request: ScoreRequest, started: int | None = None) -> dict[str, Any]:
    """`started` is the run's place in line, which is taken before its model is chosen."""
    clock, options, out = time.monotonic(), request.options, request.out
    check_places(session, request)
    started = started or output.place_in_line(session.workspace, out)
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
            by_part = saved.rejected()
            rejected = join_rejects(bundle.model.spec, by_part.values())
            counts = {"rows_in": saved.scored + len(rejected), "rows_rejected": len(rejected)}
            run.log_metrics(counts)
            new_rows = _unchecked_rows(bundle, saved, deliveries, by_part)
            settle_rejects(rejected, counts["rows_in"], options.read.max_rejects, rejected_file, data, new_rows)
            stamp = Stamp(version.name, version.number, data.digest, started)
            published = _publish(session, run, stamp, bundle, saved, deliveries, request)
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
        "precision": " and ".join(sorted({summary.precision for summary in saved.parts.values() if summary.scored})),
        **published,
    }


def _unchecked_rows(
    bundle: Bundle, saved: SavedScores, deliveries: Deliveries, rejected: dict[Part, pa.Table]
) -> list[Subset]:
    subsets = []
    for delivery in deliveries.unsettled() if rejected else ():
        parts = deliveries.parts_of(delivery)
        if delivery.state == "unchecked" and (with_rejects := [part for part in rejected if part in parts]):
            rows = sum(saved.parts[part].scored + saved.parts[part].rejected for part in parts)
            table = join_rejects(bundle.model.spec, map(rejected.__getitem__, with_rejects))
            subsets.append(Subset("new rows", rows, table, how_to_remove(with_rejects)))
    return subsets


def _publish(
    session: Session,
    run: Run,
    stamp: Stamp,
    bundle: Bundle,
    saved: SavedScores,
    deliveries: Deliveries,
    request: ScoreRequest,
) -> dict[str, Any]:
    spec, is_published = bundle.model.spec, True
    check = DriftCheck(spec, saved, deliveries)
    try:
        with output.replacing(session.workspace, request.out, stamp.started, request.before_replacing) as staged:
            written = publishing.write_scores(staged, spec, stamp, saved, request.options.keep, check.samples)
            drifts = check.verdict(bundle.reference, request.accept_drift)
            run.log_tags({"riskheads.drift": drifts["status"]})
            run.log_metrics(
                {f"drift.{name}": measure["distance"] for name, measure in drifts["measures"].items()}
                | {f"band.{name}": count for name, count in written.bands.items()}
                | {"rows_repeated": written.repeats}
            )
            _react_to_drift(drifts, check, request, f"{stamp.model_name}/{stamp.model_version}")
    except output.Overtaken:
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
