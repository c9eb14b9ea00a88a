"""`review`: score as `score` does, choose the queue, and read its rows again for their reasons."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from heads.reasons import can_explain
from heads.rows import Array
from heads.rows.sequences import column_of, value_counts
from heads.spec import BAND, HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import UsageError
from pipelines.features.discovery import Data, discover
from pipelines.features.reader import Reader
from pipelines.features.rejects import enforce_reject_limit, join_rejects
from pipelines.keys.ids import concat_unlike
from pipelines.keys.row_keys import key_text
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import Labelled, label_rows
from pipelines.quality.bands import is_flagged
from pipelines.registry.bundle import Bundle
from pipelines.registry.records import Version
from pipelines.reviewing import previous, queue_files, reasons
from pipelines.reviewing.choosing import Candidates
from pipelines.reviewing.curves import risk_curves
from pipelines.reviewing.results import ReviewResult
from pipelines.reviewing.worker import Explaining, Found, Wanted
from pipelines.runtime.pool import run_tasks
from pipelines.runtime.workers import Workers
from pipelines.scoring import publishing
from pipelines.scoring.driver import check_data
from pipelines.scoring.score_file import GROUP, INPUT, OUTPUT, PLACE, TIME, section
from pipelines.scoring.store import TASK_BYTES, SavedScores, Saving
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import pack

MOST_ROWS = 100_000


@dataclass(frozen=True)
class ReviewRequest:
    data: Location
    to: Location
    top: int = 200
    previous: Location | None = None
    describe: str | None = None
    keep: tuple[str, ...] = ()
    labels: Location | None = None
    errors: bool = False
    options: ScoreOptions = field(default_factory=ScoreOptions)
    workers: Workers | None = None

    @property
    def other_columns(self) -> tuple[str, ...]:
        return (*self.keep, self.describe) if self.describe else self.keep


def review(session: Session, version: Version, request: ReviewRequest) -> ReviewResult:
    _check_places(session, request)
    data, bundle, read = discover([request.data]), session.registry.download(version), request.options.read
    check_data(bundle, data, request.options, request.other_columns)
    spec, options = bundle.model.spec, request.options
    labels = LabelTable(request.labels, spec, read) if request.labels else None
    if labels or request.errors:
        options = replace(options, keep=spec.columns.for_labelling)
    saving = Saving("review", purpose=(version.number, request.data))

    with session.tracker.run("review", str(version)) as run:
        run.log_params(version.as_params() | {"to": request.to, "top": request.top, "errors": request.errors})
        run.log_data("review", str(data), data.digest)
        with SavedScores(session, version, bundle, data, options, saving, request.workers) as saved:
            labelled = _labelled(spec, saved, labels) if options.keep else None
            rejected = labelled.rejected if labelled else join_rejects(spec, saved.rejected().values())
            file = session.workspace.rejected(digest(saving, data.digest))
            enforce_reject_limit(rejected, saved.rows_in, read.max_rejects, file, data)
            if labelled:
                labelled.require_some(spec, data)
            scores = _every_score(spec, saved)
            rows, verdicts = _choose(spec, scores, labelled, request)
            found = _read_again(session, bundle, saved, scores.take(rows), rows, request)
        queue = _with_keys(spec, scores, rows, found)
        earlier = None
        if request.previous and len(queue):
            earlier = previous.earlier_scores(spec, request.previous, data.digest, queue)
            queue = _with(queue, previous.previous_columns(spec, earlier, queue))
        queue = _with(queue, verdicts)
        queue = _finished(spec, version, queue, scores, rows, found, request.keep)
        explained = sum(bool(one and one.explanation) for one in found)
        result = ReviewResult(
            model_name=version.name,
            model_version=version.number,
            run_id=run.id,
            queue=str(request.to),
            report=str(queue_files.page_beside(request.to)),
            rows_in=saved.rows_in,
            rows_rejected=len(rejected),
            rows=len(queue),
            bands=value_counts(queue[BAND]),
            rows_with_reasons=explained,
            no_reasons=_why_no_reasons(spec, data) if explained < len(queue) else None,
            previous=earlier and str(earlier),
        )
        data.require_current()
        queue_files.write(spec, queue, request.to, result, request.errors)
        run.log_metrics({"rows_in": saved.rows_in, "rows": len(queue)})  # the queue names people, and stays out
    return result


def _check_places(session: Session, request: ReviewRequest) -> None:
    if request.top > MOST_ROWS:
        raise UsageError(f"--top takes up to {MOST_ROWS:,}.", "`score` publishes every row.")
    if request.data.contains(request.to):
        raise UsageError(f"{request.to} would be among the features.", "Choose another --to.")
    session.require_lasting(request.to, "queue")
    queue_files.check_place(request.to)
    if request.previous:
        previous.require_scores(request.previous)


def _labelled(spec: HeadSpec, saved: SavedScores, labels: LabelTable | None) -> Labelled:
    inputs = [(str(shard.file), section(INPUT, table)) for shard, table in saved.tables()]
    return label_rows(spec, inputs, labels, list(saved.rejected().values()))


def _every_score(spec: HeadSpec, saved: SavedScores) -> pa.Table:
    """Each row's key, time, score and band, and its GROUP."""
    pieces = []
    for table in publishing.with_one_schema(spec, saved):
        inputs = section(INPUT, table)
        columns = {name: inputs[name] for name in spec.columns.key(inputs.column_names)}
        columns |= {TIME: table[PLACE + TIME]} if PLACE + TIME in table.column_names else {}
        columns |= {name: table[OUTPUT + name] for name in (spec.bands.score_column, BAND)}
        pieces.append(pa.table(columns | {GROUP: table[GROUP]}))
    return pa.concat_tables(pieces)


def _choose(
    spec: HeadSpec, scores: pa.Table, labelled: Labelled | None, request: ReviewRequest
) -> tuple[Array, dict[str, pa.Array]]:
    """The queue's rows, and what their labels say."""
    videos = scores[GROUP].to_numpy() if spec.columns.group else None
    candidates = Candidates(scores[spec.bands.score_column].to_numpy(), videos)
    verdicts = {}
    if labelled and request.errors:
        positive, positions, flagged = (
            spec.labels.is_positive(labelled.targets),
            labelled.positions,
            is_flagged(spec, scores),
        )
        rows, kinds = candidates.errors(request.top, positions[positive], positions[~positive], flagged)
        verdicts["error"] = pa.array(kinds, pa.string())
    else:
        rows = candidates.highest(request.top)
    if not labelled:
        return rows, {}
    classes = np.full(len(scores), -1)
    classes[labelled.positions] = spec.labels.class_of(labelled.targets)
    names = pa.array(spec.labels.class_names()).take(pa.array(classes[rows], mask=classes[rows] < 0))
    return rows, {"label": names} | verdicts


def _read_again(
    session: Session, bundle: Bundle, saved: SavedScores, chosen: pa.Table, rows: Array, request: ReviewRequest
) -> list[Found | None]:
    """None for a row that has nothing more to tell."""
    spec, read, found = bundle.model.spec, request.options.read, list[Found | None]([None] * len(rows))
    reader = Reader(read.applied_to(spec), read, request.other_columns, with_unpooled=True)
    keys, scores = key_text(spec, chosen).to_pylist(), chosen[spec.bands.score_column].to_pylist()
    wanted = [Wanted(place, key, score) for place, (key, score) in enumerate(zip(keys, scores, strict=True))]
    reads = reasons.where_to_read(saved, rows, wanted, are_cut=bool(reader.spec.windowing))
    if not (spec.columns.rows_have_frames or request.keep):
        reads = {shard: some for shard, some in reads.items() if not shard.cached}
    if not reads:
        return found
    typical = reasons.typical_vector(bundle, reader, [shard for shard, one in saved.shards.items() if one.scored])
    kept = list(dict.fromkeys(filter(None, (spec.columns.group, *request.keep))))
    worker = Explaining(bundle.model, typical, reader, reads, kept, request.describe)
    for some in run_tasks(session.cluster, worker, pack(reads, TASK_BYTES), "Finding reasons", workers=request.workers):
        for one in some:
            found[one.place] = one
    return found


def _with(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def _read_column(found: list[Found | None], name: str) -> pa.Array:
    nothing = pa.table({name: pa.nulls(1)})
    rows = [one.columns.select([name]) if one and name in one.columns.column_names else nothing for one in found]
    return column_of(concat_unlike(rows), name) if rows else pa.nulls(0)


def _with_keys(spec: HeadSpec, scores: pa.Table, rows: Array, found: list[Found | None]) -> pa.Table:
    queue = scores.take(rows).drop_columns(GROUP)
    if (group := spec.columns.group) and (names := _read_column(found, group)).null_count < len(names):
        queue = queue.add_column(0, group, names)
    return queue.add_column(0, "rank", [np.arange(1, len(rows) + 1)])


def _finished(
    spec: HeadSpec,
    version: Version,
    queue: pa.Table,
    scores: pa.Table,
    rows: Array,
    found: list[Found | None],
    keep: tuple[str, ...],
) -> pa.Table:
    explained = reasons.reason_columns(found)
    last = {name: explained[name] for name in explained.column_names}
    if spec.columns.group:
        last[queue_files.CURVE] = risk_curves(scores, spec.bands.score_column, rows)
    last |= {name: pa.repeat(value, len(queue)) for name, value in version.as_params().items()}
    keys, taken = spec.columns.key_and_group(queue.column_names), {*queue.column_names, *last}
    kept = {f"input_{name}" if name in taken else name: _read_column(found, name) for name in keep if name not in keys}
    return _with(queue, kept | last)


def _why_no_reasons(spec: HeadSpec, data: Data) -> str:
    raw = next(iter(spec.columns.features))
    if not can_explain(spec) or spec.columns.features[raw] == 1:
        return f"The {spec.kind} head gives no reasons."
    advice = "A cache holds only those: review the files that it was imported from." if data.layouts else ""
    return f"Reasons need {raw}, so rows that are pooled already have none. {advice}".strip()
