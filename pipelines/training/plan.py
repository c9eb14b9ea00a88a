"""Which rows train and which validate."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.checksums import checksum
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn
from pipelines.features.rejects import enforce_reject_limit, join_rejects
from pipelines.features.specs import column_errors
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.keys.row_keys import days_of
from pipelines.keys.seen import SeenRows
from pipelines.registry.records import VersionSummary
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training import split
from pipelines.training.checkpoint import RunFolder
from pipelines.training.feed import Split
from pipelines.training.index import Index, build_index
from pipelines.training.request import Start, TrainInputs, TrainRequest
from pipelines.training.split import TEST, TRAIN, VAL

MEMBERS = 5
# With more rows than this, a tenth validates well enough.
MOST_ROWS_FOR_MEMBERS, FEWEST_GROUPS_A_MEMBER = 100_000, 5
FEWEST_NEW_VAL_ROWS = 50


@dataclass(frozen=True)
class TrainPlan:
    train: Split
    val: Split  # with members, the same
    members: int
    limits: dict[str, object]  # the settings that refuse rows unlike these
    seen: SeenRows
    counts: VersionSummary  # of rows
    digests: list[str]  # of the labelled rows


def plan_rows(
    session: Session, request: TrainRequest, inputs: TrainInputs, folder: RunFolder, identity: str
) -> TrainPlan:
    spec = inputs.spec
    indexes = [
        build_index(session, spec, data, inputs.labels, request.read, folder.root / role, request.split_columns)
        for role, data in inputs.data.items()
    ]
    rows_rejected = _check_rows(request, inputs, indexes, session.workspace.rejected(identity))
    train, val = indexes[0], indexes[-1]  # the same, without --val
    hashes = split.split_hashes(spec, train.labelled, request.settings.split_by)
    side = _sides(request, spec, train, hashes)
    if repeats := count_repeats(train.labelled.by_key(partial(key_hashes, spec))):
        warn(f"{repeats:,} rows repeat the key of an earlier row; all are used")

    usable = np.flatnonzero(side != TEST)
    members = _members(request, spec, hashes[usable])
    train_rows = usable if members > 1 else np.flatnonzero(side == TRAIN)
    if not len(train_rows):
        raise DataError(
            f"None of the {len(side)} labelled rows falls on the training side.", "Add data, or give --val."
        )
    keys = train.labelled.keys(train_rows)
    seen = SeenRows.of(spec, keys)
    if members > 1:
        train_split = val_split = train.split(spec, usable, split.folds(hashes[usable], members))
        rows_val = len(usable) // members  # for each member
        rows_train = len(usable) - rows_val
    else:
        val_rows = _not_trained_on(spec, val, seen) if request.val else np.flatnonzero(side == VAL)
        val_keys = val.labelled.keys(val_rows)
        seen, keys = SeenRows.joined([seen.hashes, SeenRows.of(spec, val_keys).hashes]), keys + val_keys
        if request.start:
            val_rows = _new_to_the_start(spec, val, val_rows, request.start.seen)
        train_split, val_split = train.split(spec, train_rows), val.split(spec, val_rows)
        rows_train, rows_val = len(train_rows), len(val_rows)
    if not rows_val:
        _do_without_validation(inputs)
    with column_errors(request.data):
        limits = spec.inputs.fit([summary for index in indexes for summary in index.summaries])
        reviews = [trial.spec.labels.review(train_split.targets, val_split.targets) for trial in inputs.variants]
    for warning in reviews[0]:
        warn(warning)
    return TrainPlan(
        train=train_split,
        val=val_split,
        members=members,
        limits=limits,
        seen=seen.after(request.start.seen) if request.start else seen,
        counts=VersionSummary(
            latest_row=_latest_day(spec, keys, request.start),
            rows_train=rows_train,
            rows_val=rows_val,
            rows_test=int((side == TEST).sum()),
            rows_unlabelled=sum(index.labelled.rows_unlabelled for index in indexes),
            rows_rejected=rows_rejected,
        ),
        digests=[*(index.digest for index in indexes), checksum(np.ascontiguousarray(hashes).data)],
    )


def _latest_day(spec: HeadSpec, keys: list[pa.Table], start: Start | None) -> str | None:
    days = [str(pc.max(some)) for table in keys if (some := days_of(spec, table))]
    inherited = start and start.version.summary.latest_row
    return max([*days, inherited or ""]) if days else None


def _sides(request: TrainRequest, spec: HeadSpec, index: Index, hashes: Array) -> Array:
    settings = request.settings
    test_share = settings.test_share
    if settings.test_from and "test_share" not in settings.model_fields_set:
        test_share = 0
    side = np.full(len(hashes), TRAIN) if request.val else split.sides(hashes, settings.val_share, test_share)
    if settings.test_from:
        is_late = split.is_from(spec, index.labelled, settings.test_from)
        if is_late.all():
            raise DataError(
                f"Every labelled row is from {settings.test_from} on, so none is left to train on.",
                "Check train.test_from.",
            )
        if not is_late.any():
            warn(f"no labelled row is from {settings.test_from} on, so train.test_from keeps none for testing")
        side[is_late] = TEST
    return side


def _members(request: TrainRequest, spec: HeadSpec, hashes: Array) -> int:
    asked = request.settings.members
    obstacles = {
        f"the {spec.kind} head has none": spec.task.ensemble is None,
        "--val says which rows validate": request.val is not None,
        "train.val_share says which rows validate": "val_share" in request.settings.model_fields_set,
        "--init gives one set of weights": request.start is not None,
        "guided conditioning has seen every fold": "guided"
        in (request.settings.conditioning, *request.tried.get("train.conditioning", ())),
    }
    obstacle = next((text for text, applies in obstacles.items() if applies), None)
    if asked == 1 or (asked is None and (obstacle or len(hashes) > MOST_ROWS_FOR_MEMBERS)):
        return 1
    groups = len(np.unique(hashes))
    if asked is None:
        return MEMBERS if groups >= MEMBERS * FEWEST_GROUPS_A_MEMBER else 1
    if obstacle or groups < asked:
        reason = obstacle or f"the rows make only {groups} groups"
        raise UsageError(f"Can't train {asked} members on folds: {reason}.", "Leave out train.members.")
    return asked


def _do_without_validation(inputs: TrainInputs) -> None:
    if len(inputs.variants) > 1:
        raise UsageError("No row falls on the validation side, so no trial can be chosen.", "Give --val, or more data.")
    if inputs.variants[0].spec.bands.unfitted():
        raise UsageError("No row falls on the validation side, so bands can't be fitted.", "Give --val, or more data.")
    warn("no row falls on the validation side, so there is no early stopping, calibration or fitted bands; give --val")


def _check_rows(request: TrainRequest, inputs: TrainInputs, indexes: list[Index], rejected_file: Location) -> int:
    """Returns how many were rejected."""
    by_role = [index.labelled for index in indexes]
    rejected = join_rejects(inputs.spec, (rows.rejected for rows in by_role))
    rows_in, subsets = sum(rows.rows_in for rows in by_role), [rows.labelled_rows for rows in by_role]
    enforce_reject_limit(rejected, rows_in, request.read.max_rejects, rejected_file, request.data, subsets)
    for rows, data in zip(by_role, inputs.data.values(), strict=True):
        rows.require_some(inputs.spec, data)
    return len(rejected)


def _not_trained_on(spec: HeadSpec, val: Index, trained: SeenRows) -> Array:
    """Rows that are on both sides would flatter the validation loss, and so spoil the calibration."""
    leaked = val.labelled.by_key(partial(trained.contains, spec))
    if leaked.any():
        warn(f"{leaked.sum():,} validation rows are also trained on, and are left out of validation")
    return np.flatnonzero(~leaked)


def _new_to_the_start(spec: HeadSpec, val: Index, rows: Array, seen: SeenRows) -> Array:
    """The first weights look better than they are on rows that they have seen."""
    is_seen = val.labelled.by_key(partial(seen.contains, spec))[rows]
    if (~is_seen).sum() >= FEWEST_NEW_VAL_ROWS or not is_seen.any():
        return rows[~is_seen]
    warn("the starting model has seen nearly all the validation rows, so their figures may flatter; give --val")
    return rows
