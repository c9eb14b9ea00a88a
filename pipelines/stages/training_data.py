"""The driver's index of a training set: each row's place, targets and side. Features stay in storage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from heads.checksums import checksum
from heads.rows import Array, Problems, RowSummary
from heads.specs import HeadSpec
from pipelines.base.config import TrainSettings
from pipelines.base.errors import UsageError, did_you_mean
from pipelines.base.storage import Location, digest, in_threads
from pipelines.data.cache import Cache
from pipelines.data.cache_file import CacheFile
from pipelines.data.discovery import Data
from pipelines.data.keys import key_text, stable_hashes
from pipelines.data.label_table import LabelTable
from pipelines.data.labelled import Labelled, label_rows
from pipelines.data.part import Part
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.data.rejects import with_source
from pipelines.data.specs import blaming
from pipelines.stages.importing import convert
from pipelines.stages.session import Session
from pipelines.workers.feature_reads import RowGroup
from pipelines.workers.feed import Split
from pipelines.workers.importer import Importer


@dataclass(frozen=True)
class _Stretch:
    """The accepted rows of one part in one row group."""

    source: str
    origin: str  # changes when the features may have
    group: RowGroup
    positions: Array
    table: pa.Table
    rejected: pa.Table | None
    inputs_given: Mapping[str, bool]


@dataclass(frozen=True)
class Index:
    """The arrays have an entry for each labelled row."""

    row_groups: list[RowGroup]
    row_group_of: Array
    row_in_group: Array
    lengths: Array
    labelled: Labelled
    summaries: list[RowSummary]
    digest: str  # of the labelled rows alone

    def split(self, spec: HeadSpec, rows: Array, class_weights: Array) -> Split:
        targets = self.labelled.targets.take(rows)
        weights = class_weights[spec.class_of(targets)].astype(np.float32)
        places = (self.row_groups, self.row_group_of[rows], self.row_in_group[rows], self.lengths[rows])
        return Split(*places, targets, weights, spec.loss_counts(targets) * weights[:, None])


def build_index(
    session: Session, spec: HeadSpec, data: Data, labels: LabelTable | None, options: ReadOptions, staging: Location
) -> Index:
    """Files outside a cache are first converted under `staging`: decoded and checked once, not each epoch."""
    reader = Reader(spec, options, spec.label_columns)
    reads = [partial(_stretches, reader, part, str(part.file), part.arrival) for part in data.parts if part.cached]
    rejected = []
    if raw := {str(part.file): part for part in data.parts if not part.cached}:
        cache = Cache(staging)
        files = [part for part in data.parts if not part.cached]
        converted = convert(session, Importer(cache, reader, None), files, "Converting the files for training")
        rejected.append(converted.rejected)
        renamed = Reader(spec, ReadOptions(timezone=options.timezone), spec.label_columns)
        reads += [
            partial(_stretches, renamed, cache.part(converted.record, span), name, digest(name, raw[name].fingerprint))
            for name, source in converted.record.sources.items()
            for span in source.spans
        ]
    stretches = [stretch for some in in_threads(lambda read: read(), reads) for stretch in some]
    rejected += [with_source(stretch.rejected, stretch.source) for stretch in stretches if stretch.rejected]
    labelled = label_rows(spec, [(stretch.source, stretch.table) for stretch in stretches], labels, rejected)
    return _index(spec, stretches, labelled)


def _stretches(reader: Reader, part: Part, source: str, origin: str) -> list[_Stretch]:
    stretches, spec = [], reader.spec
    with CacheFile(part.file, part) as file, blaming(source):
        for rows in reader.without_features(file, part):
            problems = Problems(len(rows.table))
            table = reader.with_checked_keys(rows.table, problems)
            spec.check_prepared(table, rows.inputs_given, problems)
            if (rejected := spec.rejected(table, problems)) is not None:
                table = table.filter(problems.ok)
            group = RowGroup(part.file, rows.group, file.encoding)
            positions = rows.positions[problems.ok].astype(np.int32)
            stretches.append(_Stretch(source, origin, group, positions, table, rejected, rows.inputs_given))
    return stretches


def _index(spec: HeadSpec, stretches: list[_Stretch], labelled: Labelled) -> Index:
    def of_labelled(values: list[Array]) -> Array:
        joined: Array = np.concatenate([np.empty(0, np.int32), *values])[labelled.positions]
        return joined

    groups: list[RowGroup] = []
    group_of_stretch = []
    for stretch in stretches:
        if groups[-1:] != [stretch.group]:
            groups.append(stretch.group)
        group_of_stretch.append(len(groups) - 1)
    stretch_of = of_labelled([np.full(len(one.table), index, np.int32) for index, one in enumerate(stretches)])
    used = [stretches[index] for index in np.unique(stretch_of)]
    return Index(
        row_groups=groups,
        row_group_of=np.array(group_of_stretch, np.int32)[stretch_of],
        row_in_group=of_labelled([stretch.positions for stretch in stretches]),
        lengths=of_labelled([spec.frame_counts(stretch.table) for stretch in stretches]),
        labelled=labelled,
        summaries=[spec.summarise(stretch.table, stretch.inputs_given) for stretch in used],
        digest=_digest(spec, labelled, {stretch.origin for stretch in used}) if used else "",
    )


def _digest(spec: HeadSpec, labelled: Labelled, origins: set[str]) -> str:
    keys = labelled.by_key(lambda table: stable_hashes(key_text(spec, table), b""))
    arrays = [keys, labelled.groups, *labelled.targets.arrays.values(), *labelled.targets.frames.values()]
    return digest(sorted(origins), [checksum(np.ascontiguousarray(values).data) for values in arrays])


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
