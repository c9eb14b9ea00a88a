"""`score`: score what is new, check the whole result, and publish it."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.progress import note, warn
from pipelines.drift.check import DriftCheck, how_to_remove
from pipelines.drift.results import BlockedByDrift, Drift
from pipelines.features.compatibility import fit_to_data, require_backbone
from pipelines.features.deliveries import Deliveries
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import column_names
from pipelines.features.rejects import Subset, enforce_reject_limit, join_rejects
from pipelines.registry.bundle import Bundle
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring import output, publishing
from pipelines.scoring.at_night import AtNight, NightsRows
from pipelines.scoring.output import Provenance
from pipelines.scoring.results import ScoreResult
from pipelines.scoring.store import SavedScores, Saving
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location

if TYPE_CHECKING:
    from pipelines.registry.tracking import Run

CHECK_THE_DELIVERY = "Check the job that delivers the features. If the night is right, run it with --accept-drift."


@dataclass(frozen=True)
class ScoreRequest:
    data: Location
    out: Location
    options: ScoreOptions = field(default_factory=ScoreOptions)
    rescore: bool = False
    workers: Workers | None = None
    on_drift: Literal["warn", "block"] = "warn"
    accept_drift: bool = False
    alerts: Location | None = None
    use: str = "score"  # saved scores of one use never evict those of another
    keeps_groups: bool = False  # where the rows have them: intervals resample whole videos
    night: AtNight | None = None
    made_tonight: Collection[str] = ()  # by a shared read
    before_replacing: Callable[[Provenance | None], None] = lambda earlier: None

    def options_for(self, spec: HeadSpec) -> ScoreOptions:
        group = spec.columns.group if self.keeps_groups and spec.columns.group not in self.options.keep else None
        return replace(self.options, keep=(*self.options.keep, group)) if group else self.options

    def saving(self) -> Saving:
        return Saving(self.use, self.out, self.rescore, self.made_tonight)


@dataclass(frozen=True)
class _Outcome:
    published: bool
    written: publishing.Written
    drift: Drift


def check_places(session: Session, request: ScoreRequest) -> None:
    places = {output.SCORES: request.out} | ({output.ALERTS: request.alerts} if request.alerts else {})
    for kind, out in places.items():
        session.require_lasting(out, "output")
        for other in (request.data, session.workspace.root):
            if out.contains(other) or (other == request.data and other.contains(out)):
                raise UsageError(f"The output {out} overlaps {other}.", "Publish to a folder of its own.")
        out.require_writable()
        output.published_by(out, kind)
    if request.alerts and (request.alerts.contains(request.out) or request.out.contains(request.alerts)):
        raise UsageError(f"The alerts' place {request.alerts} overlaps the scores'.", "Give each a folder of its own.")


def check_request(bundle: Bundle, data: Data, request: ScoreRequest) -> None:
    spec = check_data(bundle, data, request.options, request.options.keep)
    if not request.alerts:
        return
    if not (spec.columns.timeline and spec.columns.group):
        raise UsageError(f"The {spec.kind} head has no alerts.", "Leave them out: its bands are in the scores.")
    if not spec.windowing:
        _require_columns(spec, data, request.options.read, {spec.columns.group, spec.columns.timeline.time})


def check_data(bundle: Bundle, data: Data, options: ScoreOptions, wanted: tuple[str, ...]) -> HeadSpec:
    """Refuse data that the model can't score, or that lacks a `wanted` column. Returns the spec as fitted to it."""
    spec = bundle.model.spec
    if spec.windowing:  # a cache may have any stride
        spec = spec.updated(stride=None)
    spec, backbone = fit_to_data(spec, data, options.read)
    require_backbone(data, backbone, bundle.model.backbone)
    if options.summary and not spec.task.summary_output:
        raise UsageError(f"The {spec.kind} head has no summary.", "Leave out --summary.")
    _require_columns(spec, data, options.read, set(wanted))
    return spec


def _require_columns(spec: HeadSpec, data: Data, read: ReadOptions, wanted: set[str]) -> None:
    """In any file. The newest are the likeliest to have a column that was added."""
    columns, found = spec.columns, set[str]()
    missing = wanted - {columns.id, columns.group if spec.windowing else None}  # a file's name may give them
    for shard in reversed(data.shards):
        if not missing:
            return
        ours = read.our_names(column_names(shard), columns.known, shard.file, may_share=[columns.id, columns.group])
        found |= ours.keys() - columns.features.keys()
        missing -= found
    if missing:
        raise UsageError(f"{data} has no column {min(missing)} beside its features.", did_you_mean(min(missing), found))


def score(session: Session, version: Version, request: ScoreRequest, sequence: int | None = None) -> ScoreResult:
    """`sequence` orders runs that overlap. It is best taken before the model is chosen."""
    started = time.monotonic()
    check_places(session, request)
    sequence = sequence or output.sequence_number(session.workspace, request.out, request.alerts)
    data, bundle = discover([request.data]), session.registry.download(version)
    check_request(bundle, data, request)
    options = request.options_for(bundle.model.spec)
    identity = digest(data.digest, bundle.digest, options.read.settings())
    night = request.night
    rejected_file = session.workspace.rejected(identity, night.folder.root if night else None, "score")
    provenance = Provenance(version.name, version.number, data.digest, sequence)

    with session.tracker.run("score", str(version)) as run:
        run.log_params(version.as_params() | {"to": request.out, "precision": options.precision})
        run.log_data("scoring", str(data), data.digest)
        with SavedScores(session, version, bundle, data, options, request.saving(), request.workers) as saved:
            deliveries = Deliveries(session.workspace.deliveries(version.name), saved.origins(), request.use)
            run.log_metrics({"rows_in": saved.rows_in, "rows_rejected": saved.rows_in - saved.scored})
            _check_rejects(bundle.model.spec, data, saved, deliveries, options.read.max_rejects, rejected_file)
            nights_rows = NightsRows(night, saved.shards) if night else None
            outcome = _publish(session, run, provenance, bundle, saved, deliveries, nights_rows, request)
        rows_reused = saved.scored - saved.scored_now
        seconds = time.monotonic() - started
        run.log_metrics({"rows_scored": saved.scored_now, "rows_reused": rows_reused, "seconds": seconds})

    session.workspace.prune()
    result = ScoreResult(
        model_name=version.name,
        model_version=version.number,
        run_id=run.id,
        scores=str(output.SCORES.file_in(request.out)),
        alerts=str(output.ALERTS.file_in(request.alerts)) if request.alerts else None,
        alert_count=outcome.written.alerts,
        rejected=str(rejected_file),
        rows_in=saved.rows_in,
        rows_scored=saved.scored_now,
        rows_reused=rows_reused,
        rows_rejected=saved.rows_in - saved.scored,
        files_passed_over=data.names_passed_over(),
        precision=" and ".join(saved.precisions),
        published=outcome.published,
        rows_repeated=outcome.written.repeats,
        bands=outcome.written.bands,
        drift=outcome.drift,
    )
    if nights_rows:
        result = result.updated(rows_new=nights_rows.new_rows)
        if result.published:
            nights_rows.record(result)
    return result


def _check_rejects(
    spec: HeadSpec, data: Data, saved: SavedScores, deliveries: Deliveries, max_share: float, file: Location
) -> None:
    """The limit holds for the whole, and for each delivery that is new."""
    by_shard, new_rows = saved.rejected(), []
    for delivery in deliveries.unsettled():
        if not by_shard or delivery.state != "unchecked":
            continue
        shards = deliveries.shards_of(delivery)
        if with_rejects := [shard for shard in by_shard if shard in shards]:
            rows = sum(saved.shards[shard].scored + saved.shards[shard].rejected for shard in shards)
            rejected = join_rejects(spec, (by_shard[shard] for shard in with_rejects))
            new_rows.append(Subset("new rows", rows, rejected, how_to_remove(with_rejects)))
    enforce_reject_limit(join_rejects(spec, by_shard.values()), saved.rows_in, max_share, file, data, new_rows)


def _publish(
    session: Session,
    run: "Run",
    provenance: Provenance,
    bundle: Bundle,
    saved: SavedScores,
    deliveries: Deliveries,
    nights_rows: NightsRows | None,
    request: ScoreRequest,
) -> _Outcome:
    check = DriftCheck({shard: summary.scored for shard, summary in saved.shards.items()}, deliveries)
    spec, model, published = bundle.model.spec, f"{provenance.model_name}/{provenance.model_version}", True

    def before_replacing(earlier: Provenance | None) -> None:
        saved.data.require_current()
        request.before_replacing(earlier)

    try:
        with output.replacing(
            session.workspace, request.out, request.alerts, provenance.started, before_replacing
        ) as staged:
            written = publishing.write_scores(staged, spec, provenance, saved, check)
            drift = of_training = check.verdict(spec, bundle.reference, request.accept_drift)
            if nights_rows:
                share = check.independent_share()
                drift = nights_rows.judged(spec, model, written.bands, share, drift, request.accept_drift)
            run.log_tags({"riskheads.drift": drift.status})
            run.log_metrics(
                {f"drift.{name}": measure.distance for name, measure in drift.measures.items()}
                | {f"band.{name}": count for name, count in written.bands.items()}
                | {"rows_repeated": written.repeats, "alerts": written.alerts}
            )
            _react_to_drift(drift, check.remedy() if of_training.drifted else CHECK_THE_DELIVERY, request, model)
    except output.Superseded:
        published = False
        note(f"A run that started later has published {request.out}; its scores stay.")
    check.record_passed()
    if written.repeats:
        warn(f"{written.repeats:,} rows repeat the key of an earlier row; each has its own score")
    return _Outcome(published, written, drift)


def _react_to_drift(drift: Drift, remedy: str, request: ScoreRequest, model: str) -> None:
    if drift.status == "no reference" and request.on_drift == "block":
        warn(f"{model} was not trained here and has no drift reference, so a change in its features can't be blocked")
    if not drift.drifted:
        return
    problem = f"{request.data} has drifted for {model}: {drift.in_words()}."
    if request.on_drift == "block":
        raise DataError(f"{problem} Nothing was published.", remedy, BlockedByDrift(drift=drift))
    warn(f"{problem} {remedy}")
