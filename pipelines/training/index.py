"""The driver's index of a training set: each row's place, targets and side. Features stay in storage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from heads.checksums import checksum
from heads.decoding import rejected_rows
from heads.rows import Array, Problems, RowSummary
from heads.spec import HeadSpec
from heads.spec.ensemble import FOLD
from pipelines.base.digest import digest
from pipelines.base.errors import UsageError, did_you_mean
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.discovery import Data
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.rejects import with_source
from pipelines.features.specs import column_errors
from pipelines.importing.conversion import convert
from pipelines.importing.worker import Importer
from pipelines.keys.row_keys import key_text, stable_hashes
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import Labelled, label_rows
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads
from pipelines.training.feature_reads import RowGroup
from pipelines.training.feed import Split
from pipelines.training.settings import TrainSettings


@dataclass(frozen=True)
class _CachedShard:
    shard: Shard
    reader: Reader
    source: str  # the file that the user knows
    origin: str  # changes when the features may have


@dataclass(frozen=True)
class _Slice:
    """The accepted rows of one shard in one row group."""

    source: str
    origin: str
    group: RowGroup
    positions: Array
    window_ends: Array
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
    window_ends: Array
    labelled: Labelled
    summaries: list[RowSummary]
    digest: str  # of the labelled rows alone

    def split(self, spec: HeadSpec, rows: Array, folds: Array | None = None) -> Split:
        targets = self.labelled.targets.take(rows)
        if folds is not None:
            targets = replace(targets, arrays=targets.arrays | {FOLD: folds})
        return Split(
            row_groups=self.row_groups,
            row_group_of=self.row_group_of[rows],
            row_in_group=self.row_in_group[rows],
            lengths=self.lengths[rows],
            window_ends=self.window_ends[rows],
            targets=targets,
            classes=spec.labels.class_of(targets),
            counts=spec.task.loss_counts(targets),
            groups=self.labelled.groups[rows],
        )


def build_index(
    session: Session,
    spec: HeadSpec,
    data: Data,
    labels: LabelTable | None,
    options: ReadOptions,
    staging: Location,
    also: Sequence[str] = (),
) -> Index:
    """Files outside a cache are first converted under `staging`: decoded and checked once, not each epoch."""
    reader = Reader(spec, options, (*spec.columns.labels, *also))
    cached = [_CachedShard(shard, reader, str(shard.file), shard.arrival) for shard in data.shards if shard.cached]
    rejected = []
    if raw := [shard for shard in data.shards if not shard.cached]:
        cache = Cache(staging)
        converted = convert(session, Importer(cache, reader, None), raw, "Converting the files for training")
        rejected.append(converted.rejected)
        under_our_names = Reader(spec, ReadOptions(timezone=options.timezone), reader.wanted)
        fingerprints = {str(shard.file): shard.fingerprint for shard in raw}
        for name, source in converted.record.sources.items():
            origin = digest(name, fingerprints[name])
            for span in source.spans:
                cached.append(_CachedShard(cache.shard(converted.record, span), under_our_names, name, origin))
    slices = [piece for some in in_threads(_slices, cached) for piece in some]
    rejected += [with_source(piece.rejected, piece.source) for piece in slices if piece.rejected]
    labelled = label_rows(spec, [(piece.source, piece.table) for piece in slices], labels, rejected, also)
    return _index(spec, slices, labelled)


def _slices(cached: _CachedShard) -> list[_Slice]:
    shard, reader, spec = cached.shard, cached.reader, cached.reader.spec
    slices = []
    with CacheFile(shard.file, shard) as file, column_errors(cached.source):
        for rows in reader.without_features(file, shard):
            problems = Problems(len(rows.table))
            table = reader.with_checked_keys(rows.table, problems)
            spec.inputs.check(table, rows.inputs_given, problems)
            if (rejected := rejected_rows(spec, table, problems)) is not None:
                table = table.filter(problems.ok)
            group = RowGroup(shard.file, rows.group, file.encoding)
            positions = rows.positions[problems.ok].astype(np.int32)
            ends = rows.windows.ends[problems.ok].astype(np.int32) if rows.windows else np.zeros_like(positions)
            source, origin = cached.source, cached.origin
            slices.append(_Slice(source, origin, group, positions, ends, table, rejected, rows.inputs_given))
    return slices


def _index(spec: HeadSpec, slices: list[_Slice], labelled: Labelled) -> Index:
    def of_labelled(values: list[Array]) -> Array:
        joined: Array = np.concatenate([np.empty(0, np.int32), *values])[labelled.positions]
        return joined

    groups: list[RowGroup] = []
    group_of_slice = []
    for piece in slices:
        if not groups or groups[-1] != piece.group:
            groups.append(piece.group)
        group_of_slice.append(len(groups) - 1)
    slice_of = of_labelled([np.full(len(one.table), index, np.int32) for index, one in enumerate(slices)])
    used = [slices[index] for index in np.unique(slice_of)]
    return Index(
        row_groups=groups,
        row_group_of=np.array(group_of_slice, np.int32)[slice_of],
        row_in_group=of_labelled([piece.positions for piece in slices]),
        lengths=of_labelled([spec.inputs.frame_counts(piece.table) for piece in slices]),
        window_ends=of_labelled([piece.window_ends for piece in slices]),
        labelled=labelled,
        summaries=[spec.inputs.summarise(piece.table, piece.inputs_given) for piece in used],
        digest=_digest(spec, labelled, {piece.origin for piece in used}) if used else "",
    )


def _digest(spec: HeadSpec, labelled: Labelled, origins: set[str]) -> str:
    keys = labelled.by_key(lambda table: stable_hashes(key_text(spec, table), b""))
    arrays = [keys, labelled.groups, *labelled.targets.arrays.values(), *labelled.targets.frames.values()]
    return digest(sorted(origins), [checksum(np.ascontiguousarray(values).data) for values in arrays])


def class_weights(spec: HeadSpec, settings: TrainSettings, classes: Array) -> Array:
    names = list(spec.labels.class_names())
    if settings.class_weights == "balanced":
        weights: Array = len(classes) / len(names) / np.bincount(classes, minlength=len(names)).clip(min=1)
        return weights.astype(np.float32)
    given = settings.class_weights or {}
    if unknown := given.keys() - names:
        raise UsageError(
            f"train.class_weights names {min(unknown)}, which is not a class.", did_you_mean(min(unknown), names)
        )
    return np.array([given.get(name, 1.0) for name in names], np.float32)
