"""The labelled rows that a model has not seen, scored as `score` scores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples
from heads.rows import Array
from heads.rows.sequences import column_of
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn
from pipelines.evaluation.results import RowCounts
from pipelines.features.discovery import Data
from pipelines.features.rejects import enforce_reject_limit
from pipelines.keys.ids import as_text
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import Labelled, label_rows
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring.driver import check_data
from pipelines.scoring.score_file import INPUT, OUTPUT, SIGNATURE, section
from pipelines.scoring.store import SavedScores, Saving
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location

NO_VALUE = "(none)"


@dataclass(frozen=True)
class EvaluateRequest:
    data: Location
    labels: Location | None = None
    by: str | None = None
    options: ScoreOptions = field(default_factory=ScoreOptions)
    metrics: MetricOptions = field(default_factory=MetricOptions)
    workers: Workers | None = None


@dataclass(frozen=True)
class HeldOut:
    scores: pa.Table  # with the features' statistics, for drift
    targets: Targets
    groups: Array
    slices: pa.Array | None
    counts: RowCounts

    def assess(self, spec: HeadSpec, options: MetricOptions, rows: Array | None = None) -> Assessment:
        if rows is None:
            return spec.metrics.assess(self.scores, self.targets, Resamples(self.groups), options)
        return spec.metrics.assess(
            self.scores.take(rows), self.targets.take(rows), Resamples(self.groups[rows]), options
        )


def score_held_out(
    session: Session, version: Version, data: Data, request: EvaluateRequest, spec: HeadSpec, seen: Sequence[SeenRows]
) -> HeldOut:
    """Score `data` with `version`, label it as `spec` does, and leave out the rows in any of `seen`."""
    bundle, columns = session.registry.download(version), spec.columns
    by = (request.by,) if request.by else ()
    check_data(bundle, data, request.options, by)
    labels = LabelTable(request.labels, spec, request.options.read) if request.labels else None
    options = replace(request.options, keep=(*columns.labels, *columns.inputs, columns.group or columns.id, *by))
    saving = Saving("evaluation", purpose=("evaluate", version.number, request.data))
    with SavedScores(session, version, bundle, data, options, saving, request.workers) as saved:
        scored = list(saved.tables())
        unscored = list(saved.rejected().values())

    inputs = [(str(shard.file), section(INPUT, table)) for shard, table in scored]
    labelled = label_rows(spec, inputs, labels, unscored)
    file = session.workspace.rejected(digest(saving.purpose, data.digest, bundle.digest, request.labels))
    enforce_reject_limit(
        labelled.rejected, labelled.rows_in, options.read.max_rejects, file, data, [labelled.labelled_rows]
    )
    labelled.require_some(spec, data)

    unseen = _unseen(spec, labelled, seen, zone_stated=bool(options.read.timezone))
    if not unseen.any():
        raise DataError(
            f"All {len(unseen):,} labelled rows of {data} were used to train or validate.", "Evaluate on other rows."
        )
    if repeats := count_repeats(labelled.by_key(partial(key_hashes, spec))[unseen]):
        warn(f"{repeats:,} rows repeat the key of an earlier row; all are counted")
    rows = labelled.positions[unseen]
    scores = pa.concat_tables(_scores_and_stats(table) for _, table in scored).take(rows)
    slices = None
    if request.by:
        slices = pa.concat_arrays([_slice_names(table, request.by) for _, table in inputs]).take(rows)
    counts = RowCounts(
        rows_in=labelled.rows_in,
        rows_evaluated=len(rows),
        rows_seen=int((~unseen).sum()),
        rows_unlabelled=labelled.rows_unlabelled,
        rows_rejected=len(labelled.rejected),
    )
    return HeldOut(scores, labelled.targets.take(np.flatnonzero(unseen)), labelled.groups[unseen], slices, counts)


def _unseen(spec: HeadSpec, labelled: Labelled, seen: Sequence[SeenRows], zone_stated: bool) -> Array:
    unseen = np.ones(len(labelled.positions), bool)
    for record in seen:
        unseen &= ~labelled.by_key(partial(record.contains, spec, zone_stated=zone_stated))
    return unseen


def _scores_and_stats(saved: pa.Table) -> pa.Table:
    scores, stats = section(OUTPUT, saved), section(SIGNATURE, saved)
    return pa.table([*scores.columns, *stats.columns], [*scores.column_names, *stats.column_names])


def _slice_names(table: pa.Table, column: str) -> pa.Array:
    if column not in table.column_names:
        return pa.repeat(pa.scalar(NO_VALUE, pa.large_string()), len(table))
    try:
        return as_text(column_of(table, column)).fill_null(NO_VALUE)
    except pa.ArrowException as error:
        raise UsageError(
            f"Can't slice by {column}, which holds {table[column].type}.", "Choose a column of names or numbers."
        ) from error
