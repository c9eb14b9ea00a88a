"""Which rows make each slice of `--by`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array
from heads.rows.sequences import column_of
from pipelines.base.errors import UsageError
from pipelines.keys.ids import as_text, is_number

NO_VALUE = "(none)"
MAX_SLICES = 50
# Numbers are put in bins of about equal size, unless there are few of them. Whole ones may well be codes.
BINS, MOST_FRACTIONS = 5, 10
Slices = dict[str, Array]  # the positions of each one's rows


def names_in(tables: list[pa.Table], column: str) -> pa.Array:
    """Each row's value as text."""
    return pa.concat_arrays([_slice_names(table, column) for table in tables])


def slices_of(tables: list[pa.Table], column: str, rows: Array) -> Slices:
    """`rows` are counted through all the `tables`."""
    encoded = names_in(tables, column).take(rows).dictionary_encode()
    names, codes = encoded.dictionary, encoded.indices.to_numpy()
    kinds = [table[column].type for table in tables if column in table.column_names]
    if all(is_number(kind) or pa.types.is_null(kind) for kind in kinds):
        numbers = pc.if_else(pc.equal(names, NO_VALUE), None, names).cast(pa.float64()).to_numpy(zero_copy_only=False)
        are_whole = (np.nan_to_num(numbers) % 1 == 0).all()
        if len(names) > (MAX_SLICES if are_whole else MOST_FRACTIONS):
            return _binned(numbers[codes])
    if len(names) > MAX_SLICES:
        raise UsageError(
            f"{column} has {len(names):,} values; --by takes up to {MAX_SLICES}, or numbers.",
            "Slice by a coarser column.",
        )
    code_of = {name: code for code, name in enumerate(names.to_pylist())}
    return {name: np.flatnonzero(codes == code_of[name]) for name in sorted(code_of)}


def _binned(values: Array) -> Slices:
    is_known = ~np.isnan(values)
    highest = np.unique(np.quantile(values[is_known], np.linspace(0, 1, BINS + 1)[1:], method="lower"))
    bin_of = highest.searchsorted(values)
    members = [np.flatnonzero(bin_of == index) for index in range(len(highest))]
    for digits in range(4, 18):  # as few as tell the bins apart
        ends = [(_shortened(values[rows].min(), digits), _shortened(values[rows].max(), digits)) for rows in members]
        slices = {f"{least} to {most}": rows for (least, most), rows in zip(ends, members, strict=True)}
        if len(slices) == len(members):
            break
    if not is_known.all():
        slices[NO_VALUE] = np.flatnonzero(~is_known)
    return slices


def _shortened(value: float, digits: int) -> str:
    whole_digits = len(f"{abs(value):.0f}")
    return f"{value:,.{max(digits, whole_digits)}g}"


def _slice_names(table: pa.Table, column: str) -> pa.Array:
    if column not in table.column_names:
        return pa.repeat(pa.scalar(NO_VALUE, pa.large_string()), len(table))
    try:
        return as_text(column_of(table, column)).fill_null(NO_VALUE)
    except pa.ArrowException as error:
        raise UsageError(
            f"Can't slice by {column}, which holds {table[column].type}.", "Choose a column of names or numbers."
        ) from error
