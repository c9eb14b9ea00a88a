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
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training.checkpoint import RunFolder
from pipelines.training.index import Index, build_index, class_weights
from pipelines.training.loop import TrainJob
from pipelines.training.settings import TrainSettings
from pipelines.training.split import TEST, TRAIN, VAL, sides

STEPS_PER_EPOCH, BATCH_SIZES = 64, (16, 1024)
STEPS_PER_RUN, EPOCHS = 20_000, (5, 40)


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
class Inputs:
    spec: HeadSpec
    backbone: str | None
    data: dict[str, Data]  # by role
    labels: LabelTable | None


@dataclass(frozen=True)
class Prepared:
    job: TrainJob
    seen: SeenRows
    groups: tuple[Array, Array]  # of the training rows, and of the validation rows
    counts: dict[str, int]
    digests: list[str]  # of the labelled rows, by role


def check_inputs(request: TrainRequest) -> Inputs:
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
    return Inputs(spec, backbone, data, LabelTable(request.labels, spec, request.read) if request.labels else None)


def prepare(session: Session, request: TrainRequest, inputs: Inputs, folder: RunFolder, identity: str) -> Prepared:
    spec, settings = inputs.spec, request.settings
    indexes = [
        build_index(session, spec, data, inputs.labels, request.read, folder.root / role)
        for role, data in inputs.data.items()
    ]
    rejected = join_rejects(spec, (index.labelled.rejected for index in indexes))
    rows_in = sum(index.labelled.rows_in for index in indexes)
    file, subsets = session.workspace.rejected(identity), [index.labelled.labelled_rows for index in indexes]
    enforce_reject_limit(rejected, rows_in, request.read.max_rejects, file, request.data, subsets)
    for index, data in zip(indexes, inputs.data.values(), strict=True):
        index.labelled.require_some(spec, data)
    train, val = indexes[0], indexes[-1]
    shares = (0.0, 0.0) if request.val else (settings.val_share, settings.test_share)
    side = sides(train.labelled.groups, *shares)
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
    batch_size = settings.batch_size or int(
        np.clip(2 ** round(math.log2(len(train_rows) / STEPS_PER_EPOCH)), *BATCH_SIZES)
    )
    epochs = settings.epochs or int(np.clip(STEPS_PER_RUN * batch_size // len(train_rows), *EPOCHS))
    splits = (train.split(spec, train_rows, weights), val.split(spec, val_rows, weights))
    with column_errors(request.data):
        spec = spec.updated(**spec.inputs.fit([summary for index in indexes for summary in index.summaries]))
        for warning in spec.labels.review(splits[0].targets, splits[1].targets):
            warn(warning)
    counts = {
        "rows_train": len(train_rows),
        "rows_val": len(val_rows),
        "rows_test": int((side == TEST).sum()),
        "rows_unlabelled": sum(index.labelled.rows_unlabelled for index in indexes),
        "rows_rejected": len(rejected),
    }
    groups = (train.labelled.groups[train_rows], val.labelled.groups[val_rows])
    seen = SeenRows.joined([trained.hashes, SeenRows.of(spec, val.labelled.keys(val_rows)).hashes])
    job = TrainJob(spec, settings, epochs, batch_size, *splits, folder)
    return Prepared(job, seen, groups, counts, [index.digest for index in indexes])


def _not_trained_on(spec: HeadSpec, val: Index, trained: SeenRows) -> Array:
    """Rows that are on both sides would flatter the validation loss, and so spoil the calibration."""
    leaked = val.labelled.by_key(partial(trained.contains, spec))
    if leaked.any():
        warn(f"{leaked.sum():,} validation rows are also trained on, and are left out of validation")
    return np.flatnonzero(~leaked)
