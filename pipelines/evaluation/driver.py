"""`evaluate`: figures on labelled rows that the model has not seen, scored as `score` scores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples
from heads.rows import Array
from heads.rows.sequences import column_of, value_counts
from heads.rows.targets import Targets
from heads.spec import BAND, HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn
from pipelines.drift import reference as drift
from pipelines.features.discovery import Data, discover
from pipelines.features.rejects import enforce_reject_limit
from pipelines.keys.ids import as_text
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import label_rows
from pipelines.registry.bundle import Bundle
from pipelines.registry.versions import Version
from pipelines.reports import pages
from pipelines.runtime.workers import Workers
from pipelines.scoring.driver import check_data
from pipelines.scoring.score_file import INPUT, OUTPUT, SIGNATURE, section
from pipelines.scoring.store import SavedScores
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location

MAX_SLICES = 50


@dataclass(frozen=True)
class EvaluateRequest:
    data: Location
    labels: Location | None = None
    by: str | None = None
    options: ScoreOptions = field(default_factory=ScoreOptions)
    metrics: MetricOptions = field(default_factory=MetricOptions)
    workers: Workers | None = None


@dataclass(frozen=True)
class Judged:
    """The labelled, unseen rows."""

    scores: pa.Table
    targets: Targets
    groups: Array
    slices: pa.Array | None
    counts: dict[str, int]

    def assess(self, spec: HeadSpec, options: MetricOptions, rows: Array | None = None) -> Assessment:
        if rows is None:
            return spec.metrics.assess(self.scores, self.targets, Resamples(self.groups), options)
        return spec.metrics.assess(
            self.scores.take(rows), self.targets.take(rows), Resamples(self.groups[rows]), options
        )


def judge(
    session: Session,
    version: Version,
    bundle: Bundle,
    data: Data,
    request: EvaluateRequest,
    spec: HeadSpec,
    seen: Sequence[SeenRows],
) -> Judged:
    """Score `data` with `bundle`, and label it as `spec` does."""
    by = (request.by,) if request.by else ()
    check_data(bundle, data, request.options, by)
    labels = LabelTable(request.labels, spec, request.options.read) if request.labels else None
    options = replace(
        request.options, keep=(*spec.columns.labels, *spec.columns.inputs, spec.columns.group or spec.columns.id, *by)
    )
    purpose = ("evaluate", version.number, request.data)
    with SavedScores(
        session, version, bundle, data, options, use="evaluation", purpose=purpose, workers=request.workers
    ) as saved:
        tables = [(str(shard.file), table) for shard, table in saved.tables()]
        unscored = list(saved.rejected().values())
    labelled = label_rows(spec, [(source, section(INPUT, table)) for source, table in tables], labels, unscored)
    rejected, rows_in = labelled.rejected, labelled.rows_in
    file = session.workspace.rejected(digest(purpose, data.digest, bundle.digest, request.labels))
    enforce_reject_limit(rejected, rows_in, options.read.max_rejects, file, data, [labelled.labelled_rows])
    labelled.require_some(spec, data)
    zone_stated = bool(options.read.timezone)
    unseen = ~np.any([labelled.by_key(partial(one.contains, spec, zone_stated=zone_stated)) for one in seen], axis=0)
    if not unseen.any():
        raise DataError(
            f"All {len(unseen):,} labelled rows of {data} were used to train or validate.", "Evaluate on other rows."
        )
    if repeats := count_repeats(labelled.by_key(partial(key_hashes, spec))[unseen]):
        warn(f"{repeats:,} rows repeat the key of an earlier row; all are counted")
    rows = labelled.positions[unseen]
    scores, statistics = (
        pa.concat_tables(section(prefix, table) for _, table in tables).take(rows) for prefix in (OUTPUT, SIGNATURE)
    )
    for name in statistics.column_names:
        scores = scores.append_column(name, statistics[name])
    slices = (
        pa.concat_arrays([_slice_names(section(INPUT, table), request.by) for _, table in tables]).take(rows)
        if request.by
        else None
    )
    counts = {
        "rows_in": rows_in,
        "rows_evaluated": len(rows),
        "rows_seen": int((~unseen).sum()),
        "rows_unlabelled": labelled.rows_unlabelled,
        "rows_rejected": len(rejected),
    }
    return Judged(scores, labelled.targets.take(np.flatnonzero(unseen)), labelled.groups[unseen], slices, counts)


def _slice_names(table: pa.Table, column: str) -> pa.Array:
    try:
        names = (
            as_text(column_of(table, column))
            if column in table.column_names
            else pa.nulls(len(table), pa.large_string())
        )
    except pa.ArrowException as error:
        raise UsageError(
            f"Can't slice by {column}, which holds {table[column].type}.", "Choose a column of names or numbers."
        ) from error
    return names.fill_null("(none)")


def figures(assessment: Assessment, groups: Array) -> dict[str, Any]:
    count = len(np.unique(groups))
    details = {name: metric.summary(count) for name, metric in assessment.metrics.items()}
    return {"groups": count, "metrics": {name: detail["value"] for name, detail in details.items()}, "details": details}


def evaluate(session: Session, version: Version, request: EvaluateRequest) -> dict[str, Any]:
    data, bundle = discover([request.data]), session.registry.download(version)
    spec, seen = bundle.model.spec, session.registry.seen_rows(version)
    if not seen:
        warn(f"{version} has no record of its training rows, so none is left out; see `register --trained-on`")
    with session.tracker.run("evaluate", str(version)) as run:
        run.log_params(version.names() | request.metrics.model_dump())
        run.log_data("evaluation", str(data), data.digest)
        judged = judge(session, version, bundle, data, request, spec, [seen])
        assessment = judged.assess(spec, request.metrics)
        result = {
            **version.names(),
            "run_id": run.id,
            "data": str(data),
            **judged.counts,
            "seen_rows_known": bool(seen),
            **figures(assessment, judged.groups),
            "confusion": assessment.confusion,
            "bands": value_counts(judged.scores[BAND]),
            "by": request.by,
            "slices": _slices(judged, spec, request),
            "drift": drift.compare(bundle.reference, judged.scores, judged.groups),
        }
        page, file = (
            pages.evaluation_page(result, assessment.charts, bundle),
            session.workspace.report(version.name, run.id),
        )
        file.write(page.encode())
        run.log_text("report.html", page)
        run.log_metrics(result["metrics"] | judged.counts)
        session.registry.annotate(version, metrics=result["metrics"])
    return result | {"report": str(file)}


def _slices(judged: Judged, spec: HeadSpec, request: EvaluateRequest) -> dict[str, Any]:
    if judged.slices is None:
        return {}
    encoded = judged.slices.dictionary_encode()
    if len(encoded.dictionary) > MAX_SLICES:
        raise UsageError(
            f"{request.by} has {len(encoded.dictionary):,} values; --by takes up to {MAX_SLICES}.",
            "Slice by a coarser column.",
        )
    members = {
        name: np.flatnonzero(encoded.indices.to_numpy() == code)
        for code, name in enumerate(encoded.dictionary.to_pylist())
    }
    return {
        name: {"rows": len(rows), **figures(judged.assess(spec, request.metrics, rows), judged.groups[rows])}
        for name, rows in sorted(members.items())
    }
