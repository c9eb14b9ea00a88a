"""One way in: any shard, of a cache or not, as batches of checked rows."""

from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from heads.decoding import decode, prepared_batches, window_rows
from heads.rows import Array, Problems, Rows
from heads.rows.sequences import Sequences, column_of
from heads.rows.windows import FRAME, Windows
from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.features.arrow_types import plain_table
from pipelines.features.cache.data_file import CacheFile, Encoding
from pipelines.features.files.batches import BatchRequest
from pipelines.features.files.file_kinds import is_tensor_file
from pipelines.features.files.parquet_source import ParquetSource
from pipelines.features.files.tensor_source import TensorSource
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import column_errors
from pipelines.features.videos import Videos
from pipelines.keys.dates import AmbiguousDateError
from pipelines.keys.row_keys import checked_keys
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard, partitions, require_unchanged


@dataclass(frozen=True)
class CachedRows:
    """Some rows of one row group, without their features."""

    group: int
    positions: Array
    table: pa.Table
    inputs_given: Mapping[str, bool]
    windows: Windows | None  # among the frames of the row group


@dataclass(frozen=True)
class _RawBatch:
    """Rows of a user's file, under our names but not yet checked."""

    table: pa.Table
    feature_column: str
    features: Sequences
    are_videos: bool


@dataclass(frozen=True)
class Reader:
    spec: HeadSpec
    options: ReadOptions
    wanted: Collection[str] | None = None  # columns to read besides those the head needs; None for all
    dtype: torch.dtype | None = None
    with_unpooled: bool = False

    def rows(self, shard: Shard) -> Generator[Rows, None, None]:
        with column_errors(shard.file):
            if shard.cached:
                yield from self._cached(shard, with_key_checks=True)
                return
            try:
                yield from self._decoded(shard)
            except DataError:
                require_unchanged(shard)  # the likelier cause
                raise
        require_unchanged(shard)

    def as_stored(self, shard: Shard) -> Iterator[Rows]:
        """Every row of a shard of a cache, whatever its key."""
        return self._cached(shard, with_key_checks=False)

    def _decoded(self, shard: Shard) -> Iterator[Rows]:
        shape = self.options.shape
        zone = self.options.timezone
        for index, batch in enumerate(self._raw(shard, self.spec.width)):
            features = batch.features
            if index == 0 and shard.first_row == 0:
                self._require_width(shard, features)
            if batch.are_videos:
                videos = Videos(self.spec, batch.table, batch.feature_column, features, self.options.fps)
                yield from videos.windows(self.dtype)
                continue
            if shape and len(shape) == 2:
                features = features.only_of_length(shape[0])
            problems = Problems(len(batch.table))
            try:
                table = checked_keys(self.spec, batch.table, zone, problems)
            except AmbiguousDateError:
                table = checked_keys(self.spec, batch.table, zone, problems, self._dates_of(shard.file))
            columns = self.spec.columns
            is_pooled_here = columns.features[batch.feature_column] == 2 and not columns.rows_have_frames
            for rows in decode(self.spec, table, batch.feature_column, features, self.dtype, problems):
                with_unpooled = self.with_unpooled and is_pooled_here
                yield replace(rows, unpooled=features.filter(problems.ok)) if with_unpooled else rows

    def _dates_of(self, file: Location) -> pa.Array | None:
        """The distinct ones of a whole Parquet file."""
        if is_tensor_file(file):
            return None
        with ParquetSource(Shard(file, "", 0)) as source:
            names = self.options.our_names(source.names, self.spec.columns.known, file)
            name = names.get(self.spec.columns.date or "")
            if not name:
                return None
            return column_of(source.table([name], numbered=(), zone=None), name).unique()

    def with_checked_keys(self, cached: pa.Table, problems: Problems) -> pa.Table:
        """A cache of format version 1 may have dates in any spelling. Unless a zone is stated, they keep it."""
        with suppress(AmbiguousDateError):
            checked = checked_keys(self.spec, cached, self.options.timezone, problems)
            return checked if self.options.timezone else cached
        return cached

    def width_of(self, shard: Shard) -> int | None:
        """The commonest width among the first rows of a shard that is not in a cache."""
        with column_errors(shard.file), closing(self._raw(shard, None)) as batches:
            for batch in batches:
                if batch.features.lengths.any():
                    return batch.features.width
        return None

    def _require_width(self, shard: Shard, first: Sequences) -> None:
        if first.width == self.spec.width and first.lengths.any():
            return
        found = self.width_of(shard)
        if found not in (None, self.spec.width):
            raise DataError(
                f"{shard.file} has features {found} wide; expected {self.spec.width}.",
                "They may come from another backbone than the model's or the cache's.",
            )

    def _needed(self, name: str) -> bool:
        columns = self.spec.columns
        if name in columns.features:
            return False
        if self.wanted is None or name in self.wanted:
            return True
        return name in (columns.id, columns.date, columns.group, *columns.inputs)

    def _cached(self, shard: Shard, with_key_checks: bool) -> Iterator[Rows]:
        with CacheFile(shard.file, shard) as file:
            for rows in self.without_features(file, shard):
                problems = Problems(len(rows.table))
                windows = rows.windows
                lengths = windows.new_frames() if windows else self.spec.inputs.frame_counts(rows.table)
                table = self.with_checked_keys(rows.table, problems) if with_key_checks else rows.table
                vectors = as_vectors(file.features(rows.group, rows.positions, lengths), file.encoding)
                if windows:
                    yield window_rows(self.spec, table, vectors, windows.packed(), rows.inputs_given, problems)
                    continue
                yield from prepared_batches(self.spec, table, Sequences(vectors, lengths), rows.inputs_given, problems)

    def without_features(self, file: CacheFile, shard: Shard) -> Iterator[CachedRows]:
        columns, window = self.spec.columns, file.encoding.window
        names = self.options.feature_names(file.small_columns, self.spec, file.file, cached=True)
        names = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
        if window:  # these are ours, whatever the videos' own columns were called
            names |= {name: name for name in (columns.id, columns.group, FRAME) if name}
        stored_names = list(dict.fromkeys(names.values()))
        for part in file.groups(shard):
            rows = slice(part.start, part.stop)
            stored = file.columns(part.group, stored_names)[rows]
            table = plain_table(pa.table({ours: stored[theirs] for ours, theirs in names.items()}))
            given = self.spec.inputs.evident(table) if file.inputs_given is None else file.inputs_given
            windows = None
            if window:
                windows = Windows.ending_at(window, file.window_ends(part.group)[rows], table[FRAME].to_numpy())
            yield CachedRows(part.group, np.arange(part.start, part.stop), table, given, windows)

    def _are_videos(self, names: Mapping[str, str], file: Location) -> bool:
        """Rows with an id of their own are clips, and stay as they are."""
        columns = self.spec.columns
        if columns.id not in names:
            return self.spec.windowing is not None
        if self.options.window and names[columns.id] != names.get(columns.group or ""):
            raise UsageError(
                f"{file} has a {columns.id}, so its rows are clips, and --window is for whole videos.",
                f"Leave it out; or, if these are videos, give --column {columns.group}={names[columns.id]}.",
            )
        return self.options.window is not None

    def _raw(self, shard: Shard, width: int | None) -> Generator[_RawBatch, None, None]:
        file = shard.file
        columns = self.spec.columns
        feature_columns = columns.features
        usual_feature = next(iter(feature_columns))
        with _open(shard, self.options.columns.get(usual_feature, usual_feature)) as source:
            if source.is_empty:
                return
            constants = partition_constants(file, source.names)
            found = [*source.names, *constants]
            names = self.options.feature_names(found, self.spec, file)
            feature = next((ours for ours in feature_columns if names.get(ours) in source.names), None)
            if feature is None:
                raise _missing(file, " or ".join(feature_columns), found)
            are_videos = self._are_videos(names, file)
            key = columns.group if are_videos and columns.group else columns.id
            hint = " For whole videos, give --window." if columns.timeline and not are_videos else ""
            if key not in names and not is_tensor_file(file):
                raise _missing(file, key, found, hint)
            needed = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
            others = [name for name in source.names if name in needed.values()]
            for batch in source.batches(self._request(feature, names, others, width)):
                rows = len(batch.features.lengths)
                values = under_our_names(batch.others, needed, constants, rows)
                if key not in values:
                    if rows > 1:
                        raise _missing(file, key, found, hint)
                    file_stem = file.name.rpartition(".")[0]
                    values = {key: pa.array([file_stem]), **values}
                yield _RawBatch(plain_table(pa.table(values)), feature, batch.features, are_videos)

    def _request(self, feature: str, names: Mapping[str, str], others: list[str], width: int | None) -> BatchRequest:
        shape = self.options.shape
        axes = self.spec.columns.features[feature]
        return BatchRequest(
            feature=names[feature],
            others=others,
            axes=axes,
            width=shape[-1] if shape else width,
            flat=shape is not None and axes == 2,
            numbered=[names[ours] for ours in self.spec.columns.numbered if ours in names],
            zone=self.options.timezone,
        )


def partition_constants(file: Location, stored: Collection[str]) -> dict[str, str | None]:
    """The columns that the file's folders give it, besides those `stored` in it."""
    return {name: value for name, value in partitions(file).items() if name not in stored}


def under_our_names(
    table: pa.Table, names: Mapping[str, str], constants: Mapping[str, str | None], rows: int
) -> dict[str, pa.ChunkedArray]:
    """`names` maps ours to theirs, which are columns of `table` or the `constants` of its folders."""
    columns = {}
    for ours, theirs in names.items():
        if theirs in table.column_names:
            columns[ours] = table[theirs]
        elif theirs in constants:
            columns[ours] = pa.repeat(pa.scalar(constants[theirs], pa.string()), rows)
    return columns


def _open(shard: Shard, unnamed: str) -> TensorSource | ParquetSource:
    return TensorSource(shard, unnamed) if is_tensor_file(shard.file) else ParquetSource(shard)


def column_names(shard: Shard) -> list[str]:
    """Empty for a file without rows."""
    if shard.cached:
        with CacheFile(shard.file, shard) as file:
            return file.small_columns
    with _open(shard, "one unnamed tensor") as source:
        return [] if source.is_empty else [*source.names, *partitions(shard.file)]


def _missing(file: Location, name: str, found: list[str], hint: str = "") -> DataError:
    first = name.partition(" ")[0]
    return DataError(
        f"{file} has no column {name}; it has {', '.join(found[:30]) or 'none'}.",
        f"Check the head, or name yours with --column {first}=NAME.{hint}",
    )


def as_vectors(raw: Array, encoding: Encoding) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, encoding.dtype)).view(-1, encoding.shape[-1])
