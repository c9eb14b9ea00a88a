"""One way in: any part, of a cache or not, as batches of checked rows."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
import torch

from heads.rows import Array, Rows
from heads.sequences import Sequences
from heads.specs import HeadSpec
from pipelines.base.errors import DataError
from pipelines.base.storage import Location
from pipelines.data.cache_file import CacheFile, Encoding
from pipelines.data.discovery import Data, is_tensor_file
from pipelines.data.parquet_source import ParquetSource
from pipelines.data.part import Part, fingerprint, partitions
from pipelines.data.read_options import ReadOptions
from pipelines.data.specs import blaming
from pipelines.data.tensor_source import TensorSource


@dataclass(frozen=True)
class Reader:
    spec: HeadSpec
    options: ReadOptions
    wanted: Collection[str] | None = None  # columns to read besides those the head needs; None for all
    dtype: torch.dtype | None = None

    def rows(self, part: Part) -> Generator[Rows, None, None]:
        with blaming(part.file):
            if part.cached:
                yield from self._cached(part)
                return
            for index, (table, column, sequences) in enumerate(self._raw(part, self.spec.width)):
                if index == 0 and (part.rows or (0,))[0] == 0:
                    self._require_width(part, sequences)
                if self.options.shape and len(self.options.shape) == 2:
                    sequences = sequences.only_of_length(self.options.shape[0])
                yield self.spec.decode(table, column, sequences, self.dtype)
        if fingerprint(part.file, part.file.info()) != part.fingerprint:
            raise DataError(f"{part.file} changed while it was being read.", "Run again once it is complete.")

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

    def _cached(self, part: Part) -> Iterator[Rows]:
        with CacheFile(part.file) as file:
            for group, start, stop in file.groups(part):
                features = as_tensor(file.features(group)[start:stop], file.encoding)
                yield Rows(self.small_columns(file, group)[start:stop], features)

    def small_columns(self, file: CacheFile, group: int) -> pa.Table:
        ours = self.options.feature_names(file.small_columns, self.spec, file.file, cached=True)
        names = [name for name in ours if self._needed(ours[name])]
        return file.columns(group, names).rename_columns([ours[name] for name in names])

    def _raw(self, part: Part, width: int | None) -> Generator[tuple[pa.Table, str, Sequences], None, None]:
        spec, options, file = self.spec, self.options, part.file
        first_name = next(iter(spec.feature_columns))
        unnamed = options.columns.get(first_name, first_name)
        with _open(part, unnamed) as source:
            constants = {name: value for name, value in partitions(file).items() if name not in source.names}
            theirs = [*source.names, *constants]
            ours = options.feature_names(theirs, spec, file)
            feature = next(
                (name for wanted in spec.feature_columns for name in source.names if ours[name] == wanted), None
            )
            if feature is None:
                raise _missing(file, " or ".join(spec.feature_columns), theirs)
            if spec.id_column not in ours.values() and not is_tensor_file(file):
                raise _missing(file, spec.id_column, theirs)
            others = [name for name in source.names if self._needed(ours[name])]
            axes = spec.feature_columns[ours[feature]]
            flat = options.shape is not None and axes == 2
            for table, sequences in source.batches(
                feature, others, axes, options.shape[-1] if options.shape else width, flat
            ):
                columns = {ours[name]: _without_views(table[name]) for name in table.column_names}
                rows = len(sequences.lengths)
                columns |= {
                    ours[name]: pa.repeat(pa.scalar(value, pa.string()), rows)
                    for name, value in constants.items()
                    if self._needed(ours[name])
                }
                if spec.id_column not in columns:
                    if rows > 1:
                        raise _missing(file, spec.id_column, theirs)
                    columns = {spec.id_column: pa.array([file.name.rpartition(".")[0]]), **columns}
                yield pa.table(columns), ours[feature], sequences


def _without_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Few of Arrow's functions take view types."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return (
        column.cast(plain[column.type])
        if pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type)
        else column
    )


def _open(part: Part, unnamed: str) -> TensorSource | ParquetSource:
    return TensorSource(part, unnamed) if is_tensor_file(part.file) else ParquetSource(part)


def column_names(part: Part) -> list[str]:
    with _open(part, "one unnamed tensor") as source:
        return [*source.names, *partitions(part.file)]


def _missing(file: Location, name: str, found: list[str]) -> DataError:
    first = name.partition(" ")[0]
    return DataError(
        f"{file} has no column {name}; it has {', '.join(found[:30]) or 'none'}.",
        f"Check the head, or name yours with --column {first}=NAME.",
    )


def as_tensor(raw: Array, encoding: Encoding) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, encoding.dtype)).view(-1, *encoding.shape)


def fit_to_data(spec: HeadSpec, data: Data, options: ReadOptions) -> tuple[HeadSpec, str | None]:
    """`spec` with the options that the data settles, and the data's backbone tag.

    Refuses data that contradicts an option which `spec` already has.
    """
    options.check(spec)
    backbone = options.backbone
    for root, layout in data.layouts.items():
        if layout.head != spec.kind:
            raise DataError(
                f"{root} is a cache for the {layout.head} head, not for {spec.kind}.", "Check the head and the path."
            )
        for name, held in (layout.options | {spec.width_option: layout.width}).items():
            if name in spec.model_fields_set and getattr(spec, name) not in (None, held):
                what = "a feature width" if name == spec.width_option else name
                raise DataError(
                    f"{root} has {what} of {held}; expected {getattr(spec, name)}.",
                    "Use the features that this model was made for, imported with the same options.",
                )
            spec = spec.updated(**{name: held})
        require_backbone(root, layout.backbone, backbone)
        backbone = backbone or layout.backbone
    raw = [part for part in data.parts if not part.cached]
    if spec.width is None:
        width = next(filter(None, map(Reader(spec, options, ()).width_of, raw)), None)
        if width is None:
            raise DataError(f"The input {data} is empty: no row has features.", "Check the job that wrote it.")
        spec = spec.with_width(width)
    elif raw:
        with closing(Reader(spec, options, ()).rows(raw[0])) as batches:
            next(batches, None)  # a wrong column or width shows before any worker starts
    return spec, backbone


def require_backbone(source: object, found: str | None, expected: str | None) -> None:
    if found and expected and found != expected:
        raise DataError(
            f"{source} has features of the backbone {found}; expected {expected}.",
            "Features of different backbones look alike but don't mix. Use the matching model or data.",
        )
