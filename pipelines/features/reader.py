"""One way in: any shard, of a cache or not, as batches of checked rows."""

from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from heads.decoding import decode, prepared_batches
from heads.rows import Array, Problems, Rows
from heads.rows.sequences import Sequences, column_of
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.features.arrow_types import plain_table
from pipelines.features.cache.data_file import CacheFile, Encoding
from pipelines.features.files.file_kinds import is_tensor_file
from pipelines.features.files.parquet_source import BatchRequest, ParquetSource
from pipelines.features.files.tensor_source import TensorSource
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import column_errors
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


@dataclass(frozen=True)
class Reader:
    spec: HeadSpec
    options: ReadOptions
    wanted: Collection[str] | None = None  # columns to read besides those the head needs; None for all
    dtype: torch.dtype | None = None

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
        for index, (table, column, sequences) in enumerate(self._raw(shard, self.spec.width)):
            if index == 0 and (shard.rows or (0,))[0] == 0:
                self._require_width(shard, sequences)
            if self.options.shape and len(self.options.shape) == 2:
                sequences = sequences.only_of_length(self.options.shape[0])
            problems = Problems(len(table))
            try:
                table = checked_keys(self.spec, table, self.options.timezone, problems)
            except AmbiguousDateError:
                table = checked_keys(self.spec, table, self.options.timezone, problems, self._dates_of(shard.file))
            yield from decode(self.spec, table, column, sequences, self.dtype, problems)

    def _dates_of(self, file: Location) -> pa.Array | None:
        """The distinct ones of a whole Parquet file."""
        if is_tensor_file(file):
            return None
        with ParquetSource(Shard(file, "", 0)) as source:
            name = self.options.our_names(source.names, self.spec.columns.known, file).get(self.spec.columns.date or "")
            return column_of(source.table([name], (), None), name).unique() if name else None

    def with_checked_keys(self, cached: pa.Table, problems: Problems) -> pa.Table:
        """A cache of format version 1 may have dates in any spelling. Unless a zone is stated, they keep it."""
        with suppress(AmbiguousDateError):
            settled = checked_keys(self.spec, cached, self.options.timezone, problems)
            return settled if self.options.timezone else cached
        return cached

    def width_of(self, shard: Shard) -> int | None:
        """The commonest width among the first rows of a shard that is not in a cache."""
        with column_errors(shard.file), closing(self._raw(shard, None)) as batches:
            return next((sequences.width for _, _, sequences in batches if sequences.lengths.any()), None)

    def _require_width(self, shard: Shard, first: Sequences) -> None:
        fits = first.width == self.spec.width and first.lengths.any()
        if not fits and (found := self.width_of(shard)) not in (None, self.spec.width):
            raise DataError(
                f"{shard.file} has features {found} wide; expected {self.spec.width}.",
                "They may come from another backbone than the model's or the cache's.",
            )

    def _needed(self, name: str) -> bool:
        spec = self.spec
        ours = (spec.columns.id, spec.columns.date, spec.columns.group, *spec.columns.inputs)
        return name not in spec.columns.features and (self.wanted is None or name in self.wanted or name in ours)

    def _cached(self, shard: Shard, with_key_checks: bool) -> Iterator[Rows]:
        with CacheFile(shard.file, shard) as file:
            for rows in self.without_features(file, shard):
                problems, lengths = Problems(len(rows.table)), self.spec.inputs.frame_counts(rows.table)
                table = self.with_checked_keys(rows.table, problems) if with_key_checks else rows.table
                vectors = as_vectors(file.features(rows.group, rows.positions, lengths), file.encoding)
                yield from prepared_batches(self.spec, table, Sequences(vectors, lengths), rows.inputs_given, problems)

    def without_features(self, file: CacheFile, shard: Shard) -> Iterator[CachedRows]:
        names = self.options.feature_names(file.small_columns, self.spec, file.file, cached=True)
        names = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
        for group, start, stop in file.groups(shard):
            stored = file.columns(group, list(dict.fromkeys(names.values())))[start:stop]
            table = plain_table(pa.table({ours: stored[theirs] for ours, theirs in names.items()}))
            given = self.spec.inputs.evident(table) if file.inputs_given is None else file.inputs_given
            yield CachedRows(group, np.arange(start, stop), table, given)

    def _raw(self, shard: Shard, width: int | None) -> Generator[tuple[pa.Table, str, Sequences], None, None]:
        spec, options, file = self.spec, self.options, shard.file
        first_name = next(iter(spec.columns.features))
        with _open(shard, options.columns.get(first_name, first_name)) as source:
            if source.is_empty:
                return
            constants = {name: value for name, value in partitions(file).items() if name not in source.names}
            found = [*source.names, *constants]
            names = options.feature_names(found, spec, file)
            feature = next((ours for ours in spec.columns.features if names.get(ours) in source.names), None)
            if feature is None:
                raise _missing(file, " or ".join(spec.columns.features), found)
            if spec.columns.id not in names and not is_tensor_file(file):
                raise _missing(file, spec.columns.id, found)
            needed = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
            request = BatchRequest(
                feature=names[feature],
                others=[name for name in source.names if name in needed.values()],
                axes=spec.columns.features[feature],
                width=options.shape[-1] if options.shape else width,
                flat=options.shape is not None and spec.columns.features[feature] == 2,
                numbered=[names[ours] for ours in spec.columns.numbered if ours in names],
                zone=options.timezone,
            )
            for table, sequences in source.batches(request):
                rows = len(sequences.lengths)
                columns = under_our_names(table, needed, constants, rows)
                if spec.columns.id not in columns:
                    if rows > 1:
                        raise _missing(file, spec.columns.id, found)
                    columns = {spec.columns.id: pa.array([file.name.rpartition(".")[0]]), **columns}
                yield plain_table(pa.table(columns)), feature, sequences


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
    """None for a file without rows."""
    if shard.cached:
        with CacheFile(shard.file, shard) as file:
            return file.small_columns
    with _open(shard, "one unnamed tensor") as source:
        return [] if source.is_empty else [*source.names, *partitions(shard.file)]


def _missing(file: Location, name: str, found: list[str]) -> DataError:
    first = name.partition(" ")[0]
    return DataError(
        f"{file} has no column {name}; it has {', '.join(found[:30]) or 'none'}.",
        f"Check the head, or name yours with --column {first}=NAME.",
    )


def as_vectors(raw: Array, encoding: Encoding) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, encoding.dtype)).view(-1, encoding.shape[-1])
