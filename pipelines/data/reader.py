"""One way in: any part, of a cache or not, as batches of checked rows."""

from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from heads.rows import Array, Problems, Rows
from heads.sequences import Sequences, column_of
from heads.specs import HeadSpec
from pipelines.base.errors import DataError
from pipelines.base.storage import Location
from pipelines.data.arrow_types import plain_table
from pipelines.data.cache_file import CacheFile, Encoding
from pipelines.data.dates import AmbiguousDateError
from pipelines.data.file_kinds import is_tensor_file
from pipelines.data.keys import checked_keys
from pipelines.data.parquet_source import BatchRequest, ParquetSource
from pipelines.data.part import Part, partitions, require_unchanged
from pipelines.data.read_options import ReadOptions, known_columns
from pipelines.data.specs import blaming
from pipelines.data.tensor_source import TensorSource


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

    def rows(self, part: Part) -> Generator[Rows, None, None]:
        with blaming(part.file):
            if part.cached:
                yield from self._cached(part, check_keys=True)
                return
            try:
                yield from self._decoded(part)
            except DataError:
                require_unchanged(part)  # the likelier cause
                raise
        require_unchanged(part)

    def as_stored(self, part: Part) -> Iterator[Rows]:
        """Every row of a part of a cache, whatever its key."""
        return self._cached(part, check_keys=False)

    def _decoded(self, part: Part) -> Iterator[Rows]:
        for index, (table, column, sequences) in enumerate(self._raw(part, self.spec.width)):
            if index == 0 and (part.rows or (0,))[0] == 0:
                self._require_width(part, sequences)
            if self.options.shape and len(self.options.shape) == 2:
                sequences = sequences.only_of_length(self.options.shape[0])
            problems = Problems(len(table))
            try:
                table = checked_keys(self.spec, table, self.options.timezone, problems)
            except AmbiguousDateError:
                table = checked_keys(self.spec, table, self.options.timezone, problems, self._dates_of(part.file))
            yield from self.spec.decode(table, column, sequences, self.dtype, problems)

    def _dates_of(self, file: Location) -> pa.Array | None:
        """The distinct ones of a whole Parquet file."""
        if is_tensor_file(file):
            return None
        with ParquetSource(Part(file, "", 0)) as source:
            name = self.options.our_names(source.names, known_columns(self.spec), file).get(self.spec.date_column or "")
            return column_of(source.table([name], (), None), name).unique() if name else None

    def with_checked_keys(self, cached: pa.Table, problems: Problems) -> pa.Table:
        """A cache of format version 1 may have dates in any spelling. Unless a zone is stated, they keep it."""
        with suppress(AmbiguousDateError):
            settled = checked_keys(self.spec, cached, self.options.timezone, problems)
            return settled if self.options.timezone else cached
        return cached

    def width_of(self, part: Part) -> int | None:
        """The commonest width among the first rows of a part that is not in a cache."""
        with blaming(part.file), closing(self._raw(part, None)) as batches:
            return next((sequences.width for _, _, sequences in batches if sequences.lengths.any()), None)

    def _require_width(self, part: Part, first: Sequences) -> None:
        fits = first.width == self.spec.width and first.lengths.any()
        if not fits and (found := self.width_of(part)) not in (None, self.spec.width):
            raise DataError(
                f"{part.file} has features {found} wide; expected {self.spec.width}.",
                "They may come from another backbone than the model's or the cache's.",
            )

    def _needed(self, name: str) -> bool:
        spec = self.spec
        ours = (spec.id_column, spec.date_column, spec.group_column, *spec.input_columns)
        return name not in spec.feature_columns and (self.wanted is None or name in self.wanted or name in ours)

    def _cached(self, part: Part, check_keys: bool) -> Iterator[Rows]:
        with CacheFile(part.file, part) as file:
            for rows in self.without_features(file, part):
                problems, lengths = Problems(len(rows.table)), self.spec.frame_counts(rows.table)
                table = self.with_checked_keys(rows.table, problems) if check_keys else rows.table
                vectors = as_vectors(file.features(rows.group, rows.positions, lengths), file.encoding)
                yield from self.spec.batches(table, Sequences(vectors, lengths), rows.inputs_given, problems)

    def without_features(self, file: CacheFile, part: Part) -> Iterator[CachedRows]:
        names = self.options.feature_names(file.small_columns, self.spec, file.file, cached=True)
        names = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
        for group, start, stop in file.groups(part):
            stored = file.columns(group, list(dict.fromkeys(names.values())))[start:stop]
            table = plain_table(pa.table({ours: stored[theirs] for ours, theirs in names.items()}))
            given = self.spec.inputs_evident(table) if file.inputs_given is None else file.inputs_given
            yield CachedRows(group, np.arange(start, stop), table, given)

    def _raw(self, part: Part, width: int | None) -> Generator[tuple[pa.Table, str, Sequences], None, None]:
        spec, options, file = self.spec, self.options, part.file
        first_name = next(iter(spec.feature_columns))
        with _open(part, options.columns.get(first_name, first_name)) as source:
            if source.is_empty:
                return
            constants = {name: value for name, value in partitions(file).items() if name not in source.names}
            found = [*source.names, *constants]
            names = options.feature_names(found, spec, file)
            feature = next((ours for ours in spec.feature_columns if names.get(ours) in source.names), None)
            if feature is None:
                raise _missing(file, " or ".join(spec.feature_columns), found)
            if spec.id_column not in names and not is_tensor_file(file):
                raise _missing(file, spec.id_column, found)
            needed = {ours: theirs for ours, theirs in names.items() if self._needed(ours)}
            request = BatchRequest(
                feature=names[feature],
                others=[name for name in source.names if name in needed.values()],
                axes=spec.feature_columns[feature],
                width=options.shape[-1] if options.shape else width,
                flat=options.shape is not None and spec.feature_columns[feature] == 2,
                numbered=[names[ours] for ours in spec.numbered_columns if ours in names],
                zone=options.timezone,
            )
            for table, sequences in source.batches(request):
                rows = len(sequences.lengths)
                columns = under_our_names(table, needed, constants, rows)
                if spec.id_column not in columns:
                    if rows > 1:
                        raise _missing(file, spec.id_column, found)
                    columns = {spec.id_column: pa.array([file.name.rpartition(".")[0]]), **columns}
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


def _open(part: Part, unnamed: str) -> TensorSource | ParquetSource:
    return TensorSource(part, unnamed) if is_tensor_file(part.file) else ParquetSource(part)


def column_names(part: Part) -> list[str]:
    """None for a file without rows."""
    if part.cached:
        with CacheFile(part.file, part) as file:
            return file.small_columns
    with _open(part, "one unnamed tensor") as source:
        return [] if source.is_empty else [*source.names, *partitions(part.file)]


def _missing(file: Location, name: str, found: list[str]) -> DataError:
    first = name.partition(" ")[0]
    return DataError(
        f"{file} has no column {name}; it has {', '.join(found[:30]) or 'none'}.",
        f"Check the head, or name yours with --column {first}=NAME.",
    )


def as_vectors(raw: Array, encoding: Encoding) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, encoding.dtype)).view(-1, encoding.shape[-1])
