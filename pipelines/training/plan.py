"""From a request to train to the job that workers run: inputs checked, rows split, defaults chosen."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.base.progress import warn
from pipelines.features.compatibility import fit_to_data, require_backbone
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.rejects import enforce_reject_limit, join_rejects
from pipelines.features.specs import column_errors, parameter_count
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.registry.model_ref import checked_name
from pipelines.registry.records import VersionSummary
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training.checkpoint import RunFolder
from pipelines.training.index import Index, build_index, class_weights
from pipelines.training.job import TrainJob
from pipelines.training.settings import TrainSettings
from pipelines.training.split import TEST, TRAIN, VAL, sides

STEPS_PER_EPOCH, LEAST_BATCH, MOST_BATCH = 64, 16, 1024
STEPS_PER_RUN, LEAST_EPOCHS, MOST_EPOCHS = 20_000, 5, 40


@dataclass(frozen=True)
class TrainRequest:
    name: str
    spec: HeadSpec
    settings: TrainSettings
    data: Location
    val: Location | None = None
    labels: Location | None = None
    workers: Workers | None = None
    read: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class TrainInputs:
    spec: HeadSpec
    backbone: str | None
    data: dict[str, Data]  # by role
    labels: LabelTable | None


@dataclass(frozen=True)
class TrainPlan:
    job: TrainJob
    seen: SeenRows
    train_groups: Array
    val_groups: Array
    counts: VersionSummary  # of rows
    digests: list[str]  # of the labelled rows, by role


def check_inputs(request: TrainRequest) -> TrainInputs:
    checked_name(request.name)
    spec, backbone, data = request.spec, None, {}
    class_weights(spec, request.settings, np.empty(0, int))
    for role, root in {"training": request.data, "validation": request.val}.items():
        if root:
            data[role] = discover([root])
            spec, found = fit_to_data(spec, data[role], request.read)
            require_backbone(root, found, backbone)
            backbone = backbone or found
    parameter_count(spec)
    return TrainInputs(spec, backbone, data, LabelTable(request.labels, spec, request.read) if request.labels else None)


def prepare(
    session: Session, request: TrainRequest, inputs: TrainInputs, folder: RunFolder, identity: str
) -> TrainPlan:
    spec, settings = inputs.spec, request.settings
    indexes = [
        build_index(session, spec, data, inputs.labels, request.read, folder.root / role)
        for role, data in inputs.data.items()
    ]
    rows_rejected = _check_rows(request, inputs, indexes, session.workspace.rejected(identity))
    train, val = indexes[0], indexes[-1]  # the same, without --val
    if request.val:
        side = np.full(len(train.labelled.groups), TRAIN)
    else:
        side = sides(train.labelled.groups, settings.val_share, settings.test_share)
    train_rows = np.flatnonzero(side == TRAIN)
    if not len(train_rows):
        raise DataError(
            f"None of the {len(side)} labelled rows falls on the training side.", "Add data, or give --val."
        )
    trained = SeenRows.of(spec, train.labelled.keys(train_rows))
    val_rows = _not_trained_on(spec, val, trained) if request.val else np.flatnonzero(side == VAL)
    if not len(val_rows):
        warn("no row falls on the validation side, so there is no early stopping or calibration; give --val")
    if repeats := count_repeats(train.labelled.by_key(partial(key_hashes, spec))):
        warn(f"{repeats:,} rows repeat the key of an earlier row; all are used")

    weights = class_weights(spec, settings, spec.labels.class_of(train.labelled.targets)[train_rows])
    train_split, val_split = train.split(spec, train_rows, weights), val.split(spec, val_rows, weights)
    with column_errors(request.data):
        limits = spec.inputs.fit([summary for index in indexes for summary in index.summaries])
        for warning in spec.labels.review(train_split.targets, val_split.targets):
            warn(warning)
    batch_size = settings.batch_size or _default_batch_size(len(train_rows))
    epochs = settings.epochs or _default_epochs(len(train_rows), batch_size)
    validated = SeenRows.of(spec, val.labelled.keys(val_rows))
    return TrainPlan(
        job=TrainJob(spec.updated(**limits), settings, epochs, batch_size, train_split, val_split, folder),
        seen=SeenRows.joined([trained.hashes, validated.hashes]),
        train_groups=train.labelled.groups[train_rows],
        val_groups=val.labelled.groups[val_rows],
        counts=VersionSummary(
            rows_train=len(train_rows),
            rows_val=len(val_rows),
            rows_test=int((side == TEST).sum()),
            rows_unlabelled=sum(index.labelled.rows_unlabelled for index in indexes),
            rows_rejected=rows_rejected,
        ),
        digests=[index.digest for index in indexes],
    )


def _check_rows(request: TrainRequest, inputs: TrainInputs, indexes: list[Index], rejected_file: Location) -> int:
    """Returns how many were rejected."""
    by_role = [index.labelled for index in indexes]
    rejected = join_rejects(inputs.spec, (rows.rejected for rows in by_role))
    rows_in, subsets = sum(rows.rows_in for rows in by_role), [rows.labelled_rows for rows in by_role]
    enforce_reject_limit(rejected, rows_in, request.read.max_rejects, rejected_file, request.data, subsets)
    for rows, data in zip(by_role, inputs.data.values(), strict=True):
        rows.require_some(inputs.spec, data)
    return len(rejected)


def _default_batch_size(rows: int) -> int:
    power_of_two = 2 ** round(math.log2(rows / STEPS_PER_EPOCH))
    return int(np.clip(power_of_two, LEAST_BATCH, MOST_BATCH))


def _default_epochs(rows: int, batch_size: int) -> int:
    return int(np.clip(STEPS_PER_RUN * batch_size // rows, LEAST_EPOCHS, MOST_EPOCHS))


def _not_trained_on(spec: HeadSpec, val: Index, trained: SeenRows) -> Array:
    """Rows that are on both sides would flatter the validation loss, and so spoil the calibration."""
    leaked = val.labelled.by_key(partial(trained.contains, spec))
    if leaked.any():
        warn(f"{leaked.sum():,} validation rows are also trained on, and are left out of validation")
    return np.flatnonzero(~leaked)
