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
from pipelines.base.errors import DataError
from pipelines.base.progress import warn
from pipelines.evaluation.results import RowCounts
from pipelines.evaluation.slices import Slices, names_in, slices_of
from pipelines.features.discovery import Data
from pipelines.features.rejects import enforce_reject_limit
from pipelines.keys.repeats import count_distinct, count_repeats, key_hashes
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import Labelled, label_rows
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring.driver import check_data
from pipelines.scoring.score_file import INPUT, LINEAR, OUTPUT, SIGNATURE, section
from pipelines.scoring.store import SavedScores, Saving
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location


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
    """Labelled rows, as metrics take them. A video that is labelled as a whole has only its highest row."""

    scores: pa.Table
    targets: Targets
    groups: Array

    @staticmethod
    def of(spec: HeadSpec, scores: pa.Table, targets: Targets, groups: Array) -> "Judged":
        if not (are_pooled := spec.labels.is_of_a_group(targets)).any():
            return Judged(scores, targets, groups)
        rows = _with_peaks_alone(scores[spec.bands.score_column].to_numpy(), groups, are_pooled)
        return Judged(scores, targets, groups).take(rows)

    def take(self, rows: Array) -> "Judged":
        return Judged(self.scores.take(rows), self.targets.take(rows), self.groups[rows])

    def assess(self, spec: HeadSpec, options: MetricOptions) -> Assessment:
        return spec.metrics.assess(self.scores, self.targets, Resamples(self.groups), options)

    def rarer_groups(self, spec: HeadSpec) -> int:
        """Resampling a handful of positives, or of negatives, gives an interval that looks sure and is not."""
        positive = spec.labels.is_positive(self.targets)
        return min(count_distinct(self.groups[positive]), count_distinct(self.groups[~positive]))


@dataclass(frozen=True)
class HeldOut(Judged):
    linear_logits: Array | None  # the baseline's
    slices: Slices | None
    counts: RowCounts
    # For drift, with the features' statistics.
    every_score: pa.Table
    every_group: Array


def score_held_out(
    session: Session, version: Version, data: Data, request: EvaluateRequest, spec: HeadSpec, seen: Sequence[SeenRows]
) -> HeldOut:
    """Score `data` with `version`, label it as `spec` does, and leave out the rows in any of `seen`."""
    bundle, columns = session.registry.download(version), spec.columns
    if windowing := request.options.read.applied_to(spec, data).windowing:  # so that two models get the same rows
        cutting = bundle.model.spec.updated(window=windowing.length, stride=windowing.stride)
        bundle = replace(bundle, model=replace(bundle.model, spec=cutting))
    by = (request.by,) if request.by else ()
    check_data(bundle, data, request.options, by)
    labels = LabelTable(request.labels, spec, request.options.read) if request.labels else None
    keep = (*columns.for_labelling, *by)
    options = replace(request.options, keep=keep, linear=bundle.linear)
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
    targets, groups = labelled.targets.take(np.flatnonzero(unseen)), labelled.groups[unseen]
    are_pooled = spec.labels.is_of_a_group(targets)
    judged = _with_peaks_alone(scores[spec.bands.score_column].to_numpy(), groups, are_pooled)
    tables = [table for _, table in inputs]
    if columns.group:
        scores = scores.append_column(columns.group, names_in(tables, columns.group).take(rows))
    linear_logits = None
    if bundle.linear:
        lists = pa.concat_tables(table.select([LINEAR]) for _, table in scored).take(rows)
        linear_logits = column_of(lists, LINEAR).flatten().to_numpy().reshape(len(rows), -1)
        linear_logits = linear_logits[_with_peaks_alone(linear_logits[:, -1] - linear_logits[:, 0], groups, are_pooled)]
    slices = slices_of(tables, request.by, rows[judged]) if request.by else None
    counts = RowCounts(
        rows_in=labelled.rows_in,
        rows_evaluated=len(rows),
        rows_seen=int((~unseen).sum()),
        rows_unlabelled=labelled.rows_unlabelled,
        rows_rejected=len(labelled.rejected),
    )
    of_judged = scores.take(judged) if are_pooled.any() else scores
    targets = targets.take(judged)
    if slices:
        of_judged = spec.metrics.in_context(of_judged, targets, groups[judged])
    return HeldOut(of_judged, targets, groups[judged], linear_logits, slices, counts, scores, groups)


def _with_peaks_alone(scores: Array, groups: Array, are_pooled: Array) -> Array:
    """The rows that are judged by themselves, and then the highest of each group of the others."""
    pooled = np.flatnonzero(are_pooled)
    highest_first = pooled[np.lexsort((-scores[pooled], groups[pooled]))]
    _, peaks = np.unique(groups[highest_first], return_index=True)
    return np.concatenate([np.flatnonzero(~are_pooled), highest_first[peaks]])


def _unseen(spec: HeadSpec, labelled: Labelled, seen: Sequence[SeenRows], zone_stated: bool) -> Array:
    unseen = np.ones(len(labelled.positions), bool)
    for record in seen:
        unseen &= ~labelled.by_key(partial(record.contains, spec, zone_stated=zone_stated))
    return unseen


def _scores_and_stats(saved: pa.Table) -> pa.Table:
    scores, stats = section(OUTPUT, saved), section(SIGNATURE, saved)
    return pa.table([*scores.columns, *stats.columns], [*scores.column_names, *stats.column_names])
