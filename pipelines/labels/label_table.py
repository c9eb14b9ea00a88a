"""Labels that arrive apart from the features, and their join to the rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from heads.checksums import checksum
from heads.rows import Array, ColumnError
from heads.rows.ragged import edges_of
from heads.rows.sequences import column_of, is_list, is_missing
from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.features.read_options import ReadOptions
from pipelines.features.rejects import to_parquet
from pipelines.features.specs import column_errors
from pipelines.keys import dates
from pipelines.keys.ids import as_text, canonical, is_number, require_whole, unpadded_if_different
from pipelines.keys.row_keys import dated, days_of
from pipelines.labels.label_files import LabelFiles, NoLabels
from pipelines.storage.location import Location

SPREADSHEET_DIGITS = 15
THOUSANDS = r"^\d{1,3}([.,'\p{Zs}]\d{2,3})*[.,'\p{Zs}]\d{3}$"


@dataclass(frozen=True)
class _Index:
    keys: pa.Array  # distinct
    labels: pa.Table  # a row for each


class _IndexKind(NamedTuple):
    is_dated: bool
    against_numbers: bool
    days: frozenset[date] | None  # a night's rows need not be looked for among a year's labels


@dataclass(frozen=True)
class _Lookup:
    """Some rows of the data, in the form in which `index` would have them."""

    index: _Index
    ids: pa.Array
    keys: pa.Array  # the ids, with their dates if the index has dates


class LabelTable:
    def __init__(self, file: Location, spec: HeadSpec, options: ReadOptions, also: Sequence[str] = ()) -> None:
        """The rows `also` get those of these columns that it has."""
        also = [name for name in also if name not in spec.columns.known]
        self.file = file
        self._spec = spec
        self._zone = options.timezone
        files = LabelFiles(file, spec, options, also)
        tables = files.tables()
        if not tables:
            raise NoLabels(f"{file} has no row with a {spec.columns.id}.", "Check the export.")
        first = next(iter(tables.values()))
        join = spec.labels.join_columns(first)
        self._own_id = join.in_labels
        self._row_id = join.in_rows
        self._listed = join.listed
        # A null filled in for one of these could pass for "no event".
        for name in (*spec.columns.labels, spec.columns.date, *also):
            lacking = [one for one, table in tables.items() if name not in table.column_names]
            if 0 < len(lacking) < len(tables):
                raise DataError(f"{lacking[0]} has no {name}, unlike other files there.", "Give all the same columns.")
        for one, table in tables.items():
            if self._own_id not in table.column_names:
                raise files.no_header(one, table.column_names)
            tables[one] = table.filter(~is_missing(column_of(table, self._own_id)))
        self._label_names = [name for name in (*spec.columns.labels, *also) if name in first.column_names]
        self._tables = tables
        self._ids = pa.concat_arrays([self._ids_of(one, table) for one, table in tables.items()])
        if not len(self._ids):
            raise DataError(f"{file} has no row with a {self._own_id}.", "Check the export.")
        self._labels = pa.table({join.renamed.get(name, name): self._joined_labels(name) for name in self._label_names})
        self._has_numbers = all(is_number(table[self._own_id].type) for table in tables.values())
        self._indexes: dict[_IndexKind, _Index] = {}  # the latest

    def _ids_of(self, file: Location, table: pa.Table) -> pa.Array:
        column = column_of(table, self._own_id)
        with column_errors(file):
            require_whole(column, self._own_id)
        return canonical(column)

    def _joined_labels(self, name: str) -> pa.ChunkedArray:
        columns = [column_of(table, name) for table in self._tables.values()]
        types = {column.type for column in columns}
        if len(types) > 1 and not any(map(pa.types.is_nested, types)):
            columns = [as_text(column) for column in columns]
        try:
            tables = [pa.table({name: column}) for column in columns]
            return pa.concat_tables(tables, promote_options="permissive")[name]
        except pa.ArrowException as error:
            raise DataError(f"The files of {self.file} differ in the type of {name}: {error}", "Use one.") from error

    @property
    def digest(self) -> str:
        of_files = [checksum(to_parquet(table.combine_chunks())) for table in self._tables.values()]
        return checksum("".join(of_files).encode())

    @property
    def is_dated(self) -> bool:
        return self._spec.columns.date in self._first_table.column_names

    def digest_on(self, days: Sequence[str]) -> str:
        """Of the labels as of those days, or of all if they have no dates. It may change between Polars releases."""
        return digest([self._sums_by_day.get(day) for day in days] if self.is_dated else self._sums_by_day)

    @cached_property
    def _sums_by_day(self) -> dict[str, int]:
        with column_errors(self.file):
            days = self._days.cast(pa.string()) if self.is_dated else pa.repeat("", len(self._ids))
        hashes = pl.DataFrame(self._labels.append_column("_id", self._ids)).hash_rows() // 2**30  # room for the sum
        return dict(pl.DataFrame({"day": days, "hash": hashes}).group_by("day").sum().iter_rows())

    def match(self, rows: pa.Table) -> tuple[pa.Table, Array]:
        """The rows that have an entry here, with its labels, and which rows those are."""
        spec = self._spec
        if self._row_id not in rows.column_names:
            raise DataError(
                f"{self.file} labels rows by {self._row_id}, which the data does not have.",
                "If each file is a whole video, give --window." if self._row_id == spec.columns.group else "",
            )
        if spec.columns.date in rows.column_names and not self.is_dated:
            raise DataError(
                f"The data has {spec.columns.date}, but {self.file} does not.",
                f"A label belongs to one date: add that column, or name it with --column {spec.columns.date}=NAME.",
            )
        lookup = self._lookup(rows)
        found = pc.index_in(lookup.keys, lookup.index.keys).fill_null(-1).to_numpy()
        matched = found >= 0
        with column_errors(self.file):
            self._require_whole_ids(lookup.ids.filter(~matched), lookup.ids)
            if self._listed:
                _require_one_spelling(lookup.index.keys, lookup.keys)
        own_labels = [name for name in rows.column_names if name in (*spec.columns.labels, *self._label_names)]
        labelled = rows.drop_columns(own_labels).filter(matched)
        labels = lookup.index.labels.take(found[matched])
        for name in labels.column_names:
            labelled = labelled.append_column(name, labels[name])
        return labelled, matched

    def has_entry(self, rows: pa.Table) -> Array:
        """For rejected rows, whose keys may be unsound."""
        if self._row_id not in rows.column_names:
            return np.zeros(len(rows), bool)
        lookup = self._lookup(rows)
        return np.asarray(pc.is_in(lookup.keys, lookup.index.keys))

    def example_keys(self, rows: pa.Table) -> str:
        lookup = self._lookup(rows[:1], on_any_day=True)
        return f"Its keys look like '{lookup.index.keys[0]}', and the data's {self._row_id} like '{lookup.keys[0]}'."

    @property
    def _first_table(self) -> pa.Table:
        return next(iter(self._tables.values()))

    def _lookup(self, rows: pa.Table, on_any_day: bool = False) -> _Lookup:
        """Against numbers, leading zeros don't count."""
        column = column_of(rows, self._row_id)
        ids = canonical(column)
        days = days_of(self._spec, rows) if self.is_dated else None
        wanted_days = None if days is None or on_any_day else frozenset(days.unique().drop_null().to_pylist())
        kind = _IndexKind(is_dated=days is not None, against_numbers=is_number(column.type), days=wanted_days)
        with column_errors(self.file):
            if kind not in self._indexes:
                self._indexes = {kind: self._index(kind)}
            unpadded = unpadded_if_different(ids) if self._has_numbers else None
            if unpadded is not None:
                if pc.count_distinct(unpadded) != pc.count_distinct(ids):
                    raise ColumnError("its ids are numbers, and the data's differ in leading zeros; save them as text")
                ids = unpadded
        return _Lookup(self._indexes[kind], ids, dated(ids, days))

    def _require_whole_ids(self, unmatched: pa.Array, every: pa.Array) -> None:
        """A spreadsheet drops leading zeros, and zeroes the digits after the fifteenth."""
        if not len(unmatched):
            return
        unpadded = unpadded_if_different(unmatched)
        if unpadded is not None:
            would_match = pc.and_(pc.not_equal(unpadded, unmatched), pc.is_in(unpadded, self._ids))
            is_another_row = pc.is_in(unpadded, every)
            is_cut = pc.and_not(would_match, is_another_row)
            if is_cut.true_count:
                padded = unmatched.filter(is_cut)[0]
                cut = unpadded.filter(is_cut)[0]
                raise ColumnError(f"it has the id {cut} and the data {padded}; save ids as text, with leading zeros")
        long_ids = _longer_than_a_spreadsheets(self._ids)
        if len(long_ids) and _are_zeroed(long_ids) and not _are_zeroed(_longer_than_a_spreadsheets(unmatched)):
            raise ColumnError(f"the id {long_ids[0]} has lost its last digits in a spreadsheet; save ids as text")

    def _index(self, kind: _IndexKind) -> _Index:
        ids, every_label, days = self._ids, self._labels, self._days if kind.is_dated else None
        if days is not None and kind.days is not None:
            wanted = pc.is_in(days, pa.array(kind.days, days.type))
            ids, every_label, days = ids.filter(wanted), every_label.filter(wanted), days.filter(wanted)
        if kind.against_numbers:
            if unclear := ids.filter(pc.match_substring_regex(ids, THOUSANDS)):
                raise ColumnError(f"the id {unclear[0]} may have a thousands separator; save ids as plain digits")
            ids = pc.replace_substring_regex(ids, r"^\+?0*(\d+?)(?:[.,]0*)?$", r"\1")
        keys = dated(ids, days)
        encoded = keys.dictionary_encode()
        codes = encoded.indices.to_numpy()
        _, entries = np.unique(codes, return_index=True)
        first_with_key = entries[codes]
        repeats = np.flatnonzero(first_with_key != np.arange(len(codes)))
        listed = [field.name for field in every_label.schema if field.name in self._listed and not is_list(field.type)]
        single = every_label.drop_columns(listed)
        first_labels = single.take(first_with_key[repeats]).to_pylist()
        repeated_labels = single.take(repeats).to_pylist()
        for row, first, again in zip(repeats, first_labels, repeated_labels, strict=False):
            if any(_comparable(first[name]) != _comparable(again[name]) for name in first):
                raise ColumnError(f"{keys[row]} has conflicting labels, {first} and {again}; keep one")
        labels = every_label.take(entries)
        for name in listed if len(repeats) else ():
            by_key = column_of(every_label, name).take(codes.argsort(kind="stable"))
            lists = pa.LargeListArray.from_arrays(edges_of(np.bincount(codes)), by_key)
            shared = pa.DictionaryArray.from_arrays(np.arange(len(lists)), lists)  # or each window would get a copy
            labels = labels.set_column(labels.column_names.index(name), name, shared)
        return _Index(encoded.dictionary, labels)

    @cached_property
    def _days(self) -> pa.Array:
        name = self._spec.columns.date or ""
        columns = [column_of(table, name) for table in self._tables.values()]
        if len({column.type for column in columns}) == 1:  # so that one file's dates may settle another's spelling
            columns = [pa.concat_arrays(columns)]
        days = pa.concat_arrays([dates.sure_days(column, name, self._zone) for column in columns])
        if days.null_count:
            row = pc.index(days.is_null(), True).as_py()
            spelling = pa.concat_arrays(list(map(as_text, columns)))[row].as_py()
            if spelling:
                raise ColumnError(f"{name} has {spelling!r}, which is not a date; write it as YYYY-MM-DD")
            raise ColumnError(f"{self._ids[row]} has no {name}")
        return days


def labels_so_far(file: Location, spec: HeadSpec, options: ReadOptions) -> LabelTable | None:
    """None until the first have come."""
    with suppress(NoLabels):
        return LabelTable(file, spec, options)
    return None


def _require_one_spelling(in_labels: pa.Array, in_rows: pa.Array) -> None:
    """An event under a mistyped id would be lost, while the video's other events made it look labelled."""

    def folded(ids: pa.Array) -> pa.Array:
        return pc.utf8_trim(pc.utf8_lower(pc.utf8_normalize(ids, "NFKC")), " .,;:")

    is_in_rows = pc.is_in(in_labels, in_rows.unique())
    found, others = in_labels.filter(is_in_rows), in_labels.filter(pc.invert(is_in_rows))
    twins = pc.index_in(folded(others), folded(found))
    if twins.null_count < len(twins):
        stray, video = others.filter(twins.is_valid())[0], found[twins.drop_null()[0].as_py()]
        raise ColumnError(f"it has rows for both {video} and {stray}, but the data has only {video}; use one spelling")


def _longer_than_a_spreadsheets(ids: pa.Array) -> pa.Array:
    return ids.filter(pc.and_(pc.greater(pc.binary_length(ids), SPREADSHEET_DIGITS), pc.ascii_is_decimal(ids)))


def _are_zeroed(long_ids: pa.Array) -> bool:
    return not pc.match_substring_regex(long_ids, rf"^\d{{{SPREADSHEET_DIGITS},}}[1-9]").true_count


def _comparable(label: object) -> object:
    try:
        return repr(float(str(label)))
    except ValueError:
        return str(label).casefold()
