"""Reading a label table: Parquet or an analyst's CSV, in one file or in a folder of them."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heads.rows import ColumnError
from heads.rows.sequences import column_of, is_list
from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.features.arrow_types import plain_table
from pipelines.features.discovery import files_of_rows, report_passed_over
from pipelines.features.files import file_kinds
from pipelines.features.files.listing import list_files
from pipelines.features.files.parquet_source import ParquetSource
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import column_names, partition_constants, under_our_names
from pipelines.features.specs import column_errors
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard, read_errors

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
MAX_CSV_BYTES = 2 << 30
END = "#end"  # added as a last line, which an open quote would swallow with all the rows before it
CSV_NAME = re.compile(r"(?i)\.(csv|tsv)(\.(gz|bz2|zst))?$")
# How programs write an empty cell. Not "#N/A" or "n/a": as an event time, unknown would pass for "no event".
NOTHING = ["", "NA", "NaN", "nan", "NULL", "null"]


class NoLabels(DataError):
    """A table that is empty, as it may be until the first ones come."""


class LabelFiles:
    fewest_columns = 2

    def __init__(self, place: Location, spec: HeadSpec, options: ReadOptions, also: Sequence[str] = ()) -> None:
        self._place = place
        self._spec = spec
        self._options = options
        self._known = [name for name in (*spec.columns.known, "id", *also) if name not in spec.columns.features]

    def tables(self) -> dict[Location, pa.Table]:
        """Each file's columns that we know, under our names. Files without rows are left out."""
        listing = list_files([self._place])
        if listing.caches and not listing.files:
            raise DataError(f"{self._place} is a cache, whose labels need no table.", "Give it as DATA alone.")
        files, others = files_of_rows(listing, [self._place])
        parquet = [file for file in files if not file_kinds.is_tensor_file(file)]
        text = [] if parquet else [file for file in others if file == self._place or CSV_NAME.search(file.name)]
        if not (parquet or text):
            held = ", ".join(file.name for file in [*files, *others][:5]) or "nothing"
            raise (DataError if files or others else NoLabels)(
                f"{self._place} holds {held}.", "Give CSV or Parquet files."
            )
        report_passed_over(sorted({*files, *others} - {*parquet, *text}))
        tables = {file: self._read_parquet(file) for file in parquet}
        tables |= {file: self._read_csv(file) for file in text if listing.files[file].size or file == self._place}
        return {file: table for file, table in tables.items() if len(table)}

    def no_header(self, file: Location, found: Sequence[str]) -> DataError:
        return DataError(
            f"{file} needs a column of ids, such as {self._spec.columns.id}, "
            f"and one of labels ({', '.join(self._spec.columns.labels)}); "
            f"it has {', '.join(found[:20])[:300] or 'none'}.",
            "Rename them, or give their names with --column ours=theirs.",
        )

    def _ours(self, names: Sequence[str], file: Location) -> dict[str, str]:
        found = self._options.our_names(names, self._known, file, [self._spec.columns.id, self._spec.columns.group])
        return {ours: theirs for ours, theirs in found.items() if ours in self._known}

    def _is_header(self, names: dict[str, str]) -> bool:
        return len(set(names.values())) > 1 and bool(names.keys() & set(self._spec.columns.labels))

    def _read_parquet(self, file: Location) -> pa.Table:
        with column_errors(file), ParquetSource(Shard(file, "", 0)) as source:
            if source.is_empty:
                return pa.table({})
            constants = partition_constants(file, source.names)
            names = self._ours([*source.names, *constants], file)
            if not self._is_header(names):
                raise self.no_header(file, column_names(Shard(file, "", 0)))
            numbered = [names[ours] for ours in self._spec.columns.numbered if ours in names]
            wanted = [name for name in source.names if name in names.values()]
            table = source.table(wanted, numbered, self._options.timezone)
            return plain_table(pa.table(under_our_names(table, names, constants, len(table))))

    def _read_csv(self, file: Location) -> pa.Table:
        text = _read_text(file)
        lines = list(islice(io.StringIO(text, newline=None), HEADER_WITHIN_LINES))
        for skipped, line in enumerate(lines):
            for separator in SEPARATORS:
                cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
                header = [cell.strip() for cell in cells]
                constants = partition_constants(file, header)
                names = self._ours([*header, *constants], file)
                if self._is_header(names) and len(header) >= self.fewest_columns and set(names.values()) & set(header):
                    table = _parse(file, text, skipped + 1, separator, header, set(names.values()))
                    return self._typed(file, under_our_names(table, names, constants, len(table)), separator)
        raise self.no_header(file, [line.strip() for line in lines[:1]])

    def _typed(self, file: Location, columns: dict[str, pa.Array], separator: str) -> pa.Table:
        table = pa.table(columns)
        with column_errors(file):
            for name in columns.keys() & set(self._spec.columns.labels):
                columns[name] = _typed(name, column_of(table, name), self._spec.labels.class_names(), separator)
        return pa.table(columns)


def _read_text(file: Location) -> str:
    too_large = UsageError(f"{file} is over 2 GiB, the limit for CSV labels.", "Save it as Parquet.")
    with read_errors(file), file.filesystem.open_input_stream(file.path) as stream:  # unpacks, going by the suffix
        if file.info().size > MAX_CSV_BYTES:
            raise too_large
        content = _up_to(stream, MAX_CSV_BYTES + 1)
    if len(content) > MAX_CSV_BYTES:
        raise too_large
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not UTF-8 text or Parquet.", "Save it as 'CSV UTF-8'.") from error


def _up_to(stream: pa.NativeFile, limit: int) -> bytearray:
    content = bytearray()
    while len(content) < limit and (block := stream.read(16 << 20)):
        content += block
    return content


def _parse(file: Location, text: str, skip: int, separator: str, header: list[str], wanted: set[str]) -> pa.Table:
    ends, end = [], END + separator * len(header)  # a cell too many, so that the handler sees it

    def skip_unless_data(row: pyarrow.csv.InvalidRow) -> str:
        if row.text == end:
            ends.append(row)
        is_blank = not row.text.strip(f' "{separator}')
        return "skip" if is_blank or row.text.startswith("#") else "error"

    used = [name for name in header if name in wanted]
    names = [name if name in used else f"_{index}" for index, name in enumerate(header)]  # the others may repeat
    with read_errors(file, remedy="Give every row as many cells as the header."):
        table = pyarrow.csv.read_csv(
            pa.py_buffer(f"{text}\n{end}\n".encode()),
            pyarrow.csv.ReadOptions(skip_rows=skip, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_unless_data
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(used, pa.string()), include_columns=used),
        )
    if not ends:
        raise DataError(f"{file} has a quote that is never closed, in row {len(table):,}.", "Close or remove it.")
    return pa.table({name: pc.utf8_trim(column_of(table, name), ' \t\xa0"') for name in used})


def _typed(name: str, text: pa.Array, classes: Sequence[str], separator: str) -> pa.Array:
    """CSV text as lists where it is in brackets, as numbers where it has a decimal comma, else as it is."""
    folded = {label.casefold() for label in classes}
    empty_words = [word for word in NOTHING if word.casefold() not in folded]
    text = pc.if_else(pc.is_in(text, pa.array(empty_words)), None, text)
    if pc.any(pc.starts_with(text, "[")).as_py():
        try:
            lists = pa.array([_from_json(cell) if cell else cell for cell in text.to_pylist()])
        except (ValueError, pa.ArrowException) as error:
            raise ColumnError(f"{name} must hold lists such as [2.0, 1.9]: {error}") from error
        return lists if is_list(lists.type) else text
    if separator == "," and pc.any(pc.match_substring_regex(text, r"^\d+,\d{3}$")).as_py():
        raise ColumnError(f"{name} has a comma that could be decimal or mark thousands; use a decimal point")
    return pc.replace_substring_regex(text, r"^(-?\d+),(\d+)$", r"\1.\2")


def _from_json(cell: str) -> object:
    """Also as Python prints a list, with inf, nan or None in it."""
    return json.loads(re.sub(r"(?i)\binf\b|\bnan\b|None", "null", cell))
