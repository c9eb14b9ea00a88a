"""The driver's index of a training set: each row's place, targets and side. Features stay in storage."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from heads.rows import Array
from heads.specs import HeadSpec
from pipelines.base.config import TrainSettings
from pipelines.base.errors import UsageError, did_you_mean
from pipelines.base.storage import Location, in_threads
from pipelines.data.cache import Cache
from pipelines.data.cache_file import CacheFile
from pipelines.data.discovery import Data
from pipelines.data.label_table import LabelTable
from pipelines.data.labelled import Labelled, label_rows, take
from pipelines.data.part import Part
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.stages.importing import convert
from pipelines.stages.session import Session
from pipelines.workers.feature_reads import RowGroup
from pipelines.workers.feed import Split
from pipelines.workers.importer import Importer


@dataclass(frozen=True)
class Index:
    """The arrays have an entry for each labelled row."""

    row_groups: list[RowGroup]
    row_group_of: Array
    row_in_group: Array
    labelled: Labelled
    rejected: list[pa.Table]
    rows_in: int

    def split(self, spec: HeadSpec, rows: Array, class_weights: Array) -> Split:
        targets = take(self.labelled.targets, rows)
        weights = class_weights[spec.class_of(targets)].astype(np.float32)
        counts = spec.loss_counts({name: torch.from_numpy(values) for name, values in targets.items()}).numpy()
        return Split(
            self.row_groups,
            self.row_group_of[rows],
            self.row_in_group[rows],
            targets,
            weights,
            counts * weights[:, None],
        )


def build_index(
    session: Session, spec: HeadSpec, data: Data, labels: LabelTable | None, options: ReadOptions, staging: Location
) -> Index:
    """Files outside a cache are first converted under `staging`: decoded and checked once, not each epoch."""
    parts = [(str(part.file), part) for part in data.parts if part.cached]
    reader, rejected = Reader(spec, options, spec.label_columns), []
    if raw := [part for part in data.parts if not part.cached]:
        importer = Importer(Cache(staging), reader, None)
        converted = convert(session, importer, raw, "Converting the files for training")
        rejected = [converted.rejected] if converted.rejected else []
        for source, entry in converted.record.sources.items():
            parts += [
                (source, Part(staging / name, "", 0, (start, stop), True)) for name, start, stop in entry["spans"]
            ]

    def small_columns(part: Part) -> list[tuple[RowGroup, int, pa.Table]]:
        with CacheFile(part.file) as file:
            return [
                (RowGroup(part.file, group, file.encoding), start, reader.small_columns(file, group)[start:stop])
                for group, start, stop in file.groups(part)
            ]

    groups: list[RowGroup] = []
    tables, group_of, within = [], [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for (source, _), pieces in zip(parts, in_threads(small_columns, (part for _, part in parts)), strict=True):
        for group, start, table in pieces:
            if groups[-1:] != [group]:
                groups.append(group)
            tables.append((source, table))
            group_of.append(np.full(len(table), len(groups) - 1, np.int32))
            within.append(np.arange(start, start + len(table), dtype=np.int32))
    labelled = label_rows(spec, tables, labels)
    places = (np.concatenate(values)[labelled.positions] for values in (group_of, within))
    rows_in = labelled.rows_in + sum(map(len, rejected))
    return Index(groups, next(places), next(places), labelled, rejected + labelled.rejected, rows_in)


def class_weights(spec: HeadSpec, settings: TrainSettings, classes: Array) -> Array:
    names = list(spec.class_names())
    if settings.class_weights == "balanced":
        weights: Array = len(classes) / len(names) / np.bincount(classes, minlength=len(names)).clip(min=1)
        return weights
    given = settings.class_weights or {}
    if unknown := given.keys() - names:
        raise UsageError(
            f"train.class_weights names {min(unknown)}, which is not a class.", did_you_mean(min(unknown), names)
        )
    return np.array([given.get(name, 1.0) for name in names])
