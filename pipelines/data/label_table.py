"""Labels that arrive apart from the features, in Parquet or in an analyst's CSV."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import xxhash

from heads.rows import Array, ColumnError
from heads.sequences import column_of, is_list
from heads.specs import HeadSpec
from heads.specs.base import is_missing
from pipelines.base.errors import DataError, UsageError
from pipelines.base.storage import Location
from pipelines.data.discovery import PARQUET_SUFFIXES, discover
from pipelines.data.keys import as_text, key_text
from pipelines.data.part import partitions, reading
from pipelines.data.read_options import ReadOptions, known_columns
from pipelines.data.rejects import to_parquet
from pipelines.data.specs import blaming

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
MAX_CSV_BYTES = 2 << 30
# How programs write an empty cell. Not "#N/A" or "n/a": as an event time, unknown would pass for "no event".
NOTHING = ["", "NA", "NaN", "nan", "NULL", "null"]


class LabelTable:
    def __init__(self, file: Location, spec: HeadSpec, options: ReadOptions) -> None:
        self.file, self._spec, self._options = file, spec, options
        self._known = [*known_columns(spec), "id"]
        if (info := file.info()).is_file and not file.name.lower().endswith(PARQUET_SUFFIXES):
            if info.size > MAX_CSV_BYTES:
                raise UsageError(f"{file} is over 2 GiB, the limit for CSV labels.", "Save it as Parquet.")
            table = self._read_csv()
        else:
            table = self._read_parquet()
        self._own_id, self._row_id = spec.join_labels(table) or (spec.id_column, spec.id_column)
        self._labels = [name for name in spec.label_columns if name in table.column_names]
        if self._own_id not in table.column_names or not self._labels:
            raise self._no_header(table.column_names)
        self._table = table.filter(~is_missing(column_of(table, self._own_id)))
        if not len(self._table):
            raise DataError(f"{file} has no row with a {self._own_id}.", "Check the export.")
        self._indexes: dict[tuple[bool, bool], tuple[pa.Array, Array]] = {}

    @property
    def digest(self) -> str:
        """Of the content, so that saving the same labels again starts no new training."""
        return xxhash.xxh3_128_hexdigest(to_parquet(self._table.combine_chunks()))

    def _no_header(self, found: Sequence[str]) -> DataError:
        return DataError(
            f"{self.file} needs the columns {self._spec.id_column} and {' or '.join(self._spec.label_columns)}; "
            f"it has {', '.join(found[:20])[:300] or 'none'}.",
            "Rename them, or give their names with --column ours=theirs.",
        )

    def _ours(self, names: Sequence[str]) -> list[str]:
        return self._options.our_names([name.strip() for name in names], self._known, self.file)

    def _read_parquet(self) -> pa.Table:
        tables = {}
        for file in dict.fromkeys(part.file for part in discover([self.file]).parts):
            with reading(file), file.open() as content:
                parquet = pq.ParquetFile(content, page_checksum_verification=True)
                names = dict(zip(parquet.schema_arrow.names, self._ours(parquet.schema_arrow.names), strict=True))
                wanted = {theirs: ours for theirs, ours in names.items() if ours not in self._spec.feature_columns}
                table = parquet.read(list(wanted)).rename_columns(list(wanted.values()))
            for name, value in zip(self._ours(list(partitions(file))), partitions(file).values(), strict=True):
                if name in self._known and name not in table.column_names:
                    table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
            tables[file] = table
        for name in self._spec.label_columns:  # a null filled in for a missing column could pass for "no event"
            if 0 < len(lacking := [file for file in tables if name not in tables[file].column_names]) < len(tables):
                raise DataError(f"{lacking[0]} has no {name}, unlike other files there.", "Give all the same labels.")
        with reading(self.file):
            return pa.concat_tables(tables.values(), promote_options="permissive")

    def _read_csv(self) -> pa.Table:
        try:
            text = self.file.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise DataError(f"{self.file} is not UTF-8 text or Parquet.", "Save it as 'CSV UTF-8'.") from error
        lines = list(islice(io.StringIO(text, newline=None), HEADER_WITHIN_LINES))
        for skipped, line in enumerate(lines):
            for separator in SEPARATORS:
                names = self._ours(next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []))
                if len(set(names) & set(self._known)) > 1 and set(names) & set(self._spec.label_columns):
                    return self._parse(text, skipped + 1, separator, names)
        raise self._no_header([line.strip() for line in lines[:1]])

    def _parse(self, text: str, skip: int, separator: str, names: list[str]) -> pa.Table:
        def skip_unless_data(row: pyarrow.csv.InvalidRow) -> str:
            return "skip" if not row.text.strip(f' "{separator}') or row.text.startswith("#") else "error"

        used = [name for name in names if name in self._known]
        with reading(self.file, remedy="Give every row as many cells as the header."):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(f"{text}\n".encode()),
                pyarrow.csv.ReadOptions(
                    skip_rows=skip, column_names=[n if n in used else f"_{i}" for i, n in enumerate(names)]
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_unless_data
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(used, pa.string()), include_columns=used),
            )
        columns = {name: pc.utf8_trim(column_of(table, name), ' \t\xa0"') for name in used}
        with blaming(self.file):
            for name in set(used) & set(self._spec.label_columns):
                columns[name] = _typed(name, columns[name], self._spec.class_names(), separator)
        return pa.table(columns)

    def match(self, rows: pa.Table) -> tuple[pa.Table, Array]:
        """The rows that have an entry here, with its labels, and which rows those are."""
        spec = self._spec
        if self._row_id not in rows.column_names:
            raise DataError(f"{self.file} labels rows by {self._row_id}, which the data does not have.")
        dated = spec.date_column in rows.column_names
        if dated and spec.date_column not in self._table.column_names:
            raise DataError(
                f"The data has {spec.date_column}, but {self.file} does not.",
                f"A label belongs to one date: add that column, or name it with --column {spec.date_column}=NAME.",
            )
        kind = column_of(rows, self._row_id).type
        variant = (dated, pa.types.is_integer(kind) or pa.types.is_floating(kind))
        if variant not in self._indexes:
            with blaming(self.file):
                self._indexes[variant] = self._index(*variant)
        keys, entries = self._indexes[variant]
        found = pc.index_in(key_text(rows, self._row_id, spec.date_column), keys).fill_null(-1).to_numpy()
        matched = found >= 0
        return spec.attach_labels(rows.filter(matched), self._table.take(entries[found[matched]])), matched

    def _index(self, dated: bool, numeric_ids: bool) -> tuple[pa.Array, Array]:
        """The distinct keys, and the entry for each."""
        table, ids = self._table, as_text(column_of(self._table, self._own_id))
        if numeric_ids:
            if unclear := ids.filter(pc.match_substring_regex(ids, r"^\d{1,3}([.,]\d{3})+$")):
                raise ColumnError(f"the id {unclear[0]} may have a thousands separator; save ids as plain digits")
            ids = pc.replace_substring_regex(ids, r"^0*(\d+?)(?:[.,]0*)?$", r"\1")
        table = table.set_column(table.column_names.index(self._own_id), self._own_id, ids)
        keys = key_text(table, self._own_id, self._spec.date_column if dated else None)
        if keys.null_count:
            raise ColumnError(f"{ids.filter(keys.is_null())[0]} has no {self._spec.date_column}")
        encoded = keys.dictionary_encode()
        codes = encoded.indices.to_numpy()
        entries = np.unique(codes, return_index=True)[1]
        repeats = np.flatnonzero(entries[codes] != np.arange(len(codes)))
        labels = table.select(self._labels)
        pairs = zip(
            repeats, labels.take(entries[codes[repeats]]).to_pylist(), labels.take(repeats).to_pylist(), strict=True
        )
        for row, first, again in pairs:
            if list(map(_comparable, first.values())) != list(map(_comparable, again.values())):
                raise ColumnError(f"{keys[row]} has conflicting labels, {first} and {again}; keep one")
        return encoded.dictionary, entries

    def example_key(self) -> str:
        return str(next(iter(self._indexes.values()))[0][0])


def _comparable(label: object) -> object:
    try:
        return repr(float(str(label)))
    except ValueError:
        return str(label).casefold()


def _typed(name: str, text: pa.Array, classes: Sequence[str], separator: str) -> pa.Array:
    """CSV text as lists where it is in brackets, as numbers where it has a decimal comma, else as it is."""
    folded = {label.casefold() for label in classes}
    text = pc.if_else(pc.is_in(text, pa.array([word for word in NOTHING if word.casefold() not in folded])), None, text)
    if pc.any(pc.starts_with(text, "[")).as_py():
        try:
            lists = pa.array(
                [cell and json.loads(re.sub(r"(?i)\binf\b|\bnan\b|None", "null", cell)) for cell in text.to_pylist()]
            )
        except (ValueError, pa.ArrowException) as error:
            raise ColumnError(f"{name} must hold lists such as [2.0, 1.9]: {error}") from error
        return lists if is_list(lists.type) else text
    if separator == "," and pc.any(pc.match_substring_regex(text, r"^\d+,\d{3}$")).as_py():
        raise ColumnError(f"{name} has a comma that could be decimal or mark thousands; use a decimal point")
    return pc.replace_substring_regex(text, r"^(-?\d+),(\d+)$", r"\1.\2")
