"""`score`: score what is new, check the whole result, and publish it."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from pipelines.adapters.registry import Version
from pipelines.adapters.tracking import Run
from pipelines.base.config import Workers
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.progress import warn
from pipelines.base.storage import DAY, Location, digest
from pipelines.data.bundle import Bundle
from pipelines.data.discovery import Data, discover
from pipelines.data.read_options import known_columns
from pipelines.data.reader import column_names, fit_to_data, require_backbone
from pipelines.data.rejects import settle_rejects
from pipelines.stages import publishing
from pipelines.stages.arrivals import Arrivals
from pipelines.stages.drift_sample import Sample
from pipelines.stages.score_store import SavedScores, saved_scores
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


def check_places(session: Session, request: ScoreRequest) -> None:
    session.require_lasting(request.out, "output")
    for other in (request.data, session.workspace.root):
        if request.out.contains(other) or (other == request.data and other.contains(request.out)):
            raise UsageError(f"The output {request.out} overlaps {other}.", "Publish to a folder of its own.")
    request.out.require_writable()
    publishing.published_by(request.out)


def check_data(bundle: Bundle, data: Data, options: ScoreOptions, wanted: tuple[str, ...]) -> None:
    """Refuse data that the model can't score, or that lacks a `wanted` column."""
    spec = bundle.model.spec
    require_backbone(data, fit_to_data(spec, data, options.read)[1], bundle.model.backbone)
    if options.summary and not spec.summary_output:
        raise UsageError(f"The {spec.kind} head has no summary.", "Leave out --summary.")
    missing = set(wanted)
    for part in reversed(data.parts) if missing else ():
        names = options.read.our_names(column_names(part), known_columns(spec), part.file)
        names = [name for name in names if name not in spec.feature_columns]
        if not (missing := missing - {*names, spec.id_column}):
            return
    if missing:
        raise UsageError(f"{data} has no column {min(missing)} beside its features.", did_you_mean(min(missing), names))


def score(session: Session, version: Version, request: ScoreRequest) -> dict[str, Any]:
    started, options, out = time.monotonic(), request.options, request.out
    check_places(session, request)
    data, bundle = discover([request.data]), session.registry.download(version)
    check_data(bundle, data, options, options.keep)
    rejected_file = session.workspace.rejected(digest(data.digest, bundle.digest, options.read.shape))
    with session.tracker.run("score", str(version)) as run:
        run.log_params({**version.names(), "to": out, "precision": options.precision})
        run.log_data("scoring", str(data), data.digest)
        with saved_scores(
            session, version, bundle, data, options, purpose=out, rescore=request.rescore, workers=request.workers
        ) as saved:
            rejected = saved.rejected(bundle.model.spec)
            fresh = sum(saved.parts[part].scored for part in saved.fresh)
            counts = {
                "rows_in": saved.scored + len(rejected),
                "rows_scored": fresh,
                "rows_reused": saved.scored - fresh,
                "rows_rejected": len(rejected),
            }
            run.log_metrics(counts)
            settle_rejects(rejected, counts["rows_in"], options.read.max_rejects, rejected_file, data)
            published = _publish(session, run, version, bundle, saved, request)
        run.log_metrics({"seconds": time.monotonic() - started})
    session.workspace.prune()
    files = {"scores": str(publishing.scores_file(out)), "rejected": str(rejected_file)}
    return {**version.names(), "run_id": run.id, **files, **counts, **published}


def _publish(
    session: Session, run: Run, version: Version, bundle: Bundle, saved: SavedScores, request: ScoreRequest
) -> dict[str, Any]:
    spec, arrivals = bundle.model.spec, Arrivals(session.workspace.saved_scores(version.name), saved.parts)
    whole, new = Sample(spec, saved, saved.parts), Sample(spec, saved, arrivals.parts)
    samples = [whole, new] if 0 < new.population < whole.population else [whole]
    with publishing.scores_file(request.out).staged(session.workspace.scratch) as staged:
        written = publishing.write_scores(staged, spec, version, saved, request.options.keep, samples)
        drifts = max((sample.compare(bundle.reference) for sample in samples), key=lambda found: len(found["drifted"]))
        run.log_tags({"riskheads.drift": drifts["status"]})
        run.log_metrics(
            {f"drift.{name}": measure["distance"] for name, measure in drifts["measures"].items()}
            | {f"band.{name}": count for name, count in written.bands.items()}
            | {"rows_repeated": written.repeats}
        )
        _react_to_drift(drifts, request, version)
    arrivals.mark_published(request.out)
    publishing.clear_leftovers(request.out, time.time() - DAY)
    if written.repeats:
        warn(f"{written.repeats:,} rows repeat the key of an earlier row; each has its own score")
    return {"rows_repeated": written.repeats, "bands": written.bands, "drift": drifts}


def _react_to_drift(drifts: dict[str, Any], request: ScoreRequest, version: Version) -> None:
    if not drifts["drifted"]:
        return
    problem = f"{request.data} has drifted from what {version} was trained on, in {', '.join(drifts['drifted'])}"
    if request.on_drift == "block":
        raise DataError(
            f"{problem}; nothing was published.",
            "Check the backbone, retrain, or let drift only warn.",
            {"drift": drifts},
        )
    warn(problem)
