"""The one form of an id, whichever type or spelling a file gives it.

17850, 17850.0 and "17850" are one id, and "017850" is another. A UUID is one id as bytes and as text, in either
letter case, with dashes or without.
"""

import re
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array, ColumnError
from heads.rows.sequences import column_of, is_text

TEXT = pa.large_string()
EXACT_BELOW = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
# A whole number as pandas, R and spreadsheets print a float. Not 12.000, which may be twelve thousand.
PRINTED_FLOAT = r"^-?(?:(?:0|[1-9]\d*)\.(?:0{1,2}|0{4,})|[1-9](?:[.,]\d+)?[eE]\+\d{1,3})$"
# From this many digits, a spreadsheet saves a number rounded to what its cell shows.
SPREADSHEET_ROUNDS_FROM = 12
UUID_PARTS = [f"[0-9a-f]{{{digits}}}" for digits in (8, 4, 4, 4, 12)]
UUID = r"(?i)^(?:urn:uuid:|\{)?" + "-?".join(UUID_PARTS) + r"\}?$"
USUAL_UUID = "^" + "-".join(UUID_PARTS) + "$"
UUID_DIGITS = 32


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def as_text(column: pa.Array) -> pa.Array:
    """As a person would write each value. Text stays as it is."""
    kind = column.type
    if pa.types.is_floating(kind):
        numbers = column.cast(pa.float64())
        is_whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**63))
        digits = pc.if_else(is_whole, numbers, None).cast(pa.int64(), safe=False).cast(TEXT)
        return pc.if_else(pc.is_nan(numbers), None, pc.coalesce(digits, column.cast(TEXT)))
    if is_bytes(kind):
        return pa.array([None if raw is None else _bytes_as_text(raw) for raw in column.to_pylist()], TEXT)
    if pa.types.is_decimal(kind) and kind.scale:
        printed = [None if number is None else f"{number:f}" for number in column.to_pylist()]
        return _without_trailing_zeros(pa.array(printed, TEXT))
    if pa.types.is_timestamp(kind):
        return _without_trailing_zeros(column.cast(TEXT))
    return column.cast(TEXT)


def concat_unlike(tables: Sequence[pa.Table]) -> pa.Table:
    """A column whose type differs between them becomes text."""
    kinds = {(field.name, field.type) for table in tables for field in table.schema if field.type != pa.null()}
    names = [name for name, _ in kinds]

    def alike(table: pa.Table, name: str) -> pa.ChunkedArray:
        return as_text(column_of(table, name)) if names.count(name) > 1 else table[name]

    joinable = (pa.table({name: alike(table, name) for name in table.column_names}) for table in tables)
    return pa.concat_tables(joinable, promote_options="default")


def _without_trailing_zeros(text: pa.Array) -> pa.Array:
    """Of the fraction of a number, or of a time, which a zone may follow."""
    return pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*?[1-9])0+)(Z|[+-]\d+)?$", r"\1\2")


def _bytes_as_text(raw: bytes) -> str:
    """Impala and Hive store text without marking it so."""
    text = raw.decode(errors="surrogateescape")
    if text.isprintable():
        return text
    return str(uuid.UUID(bytes=raw)) if len(raw) == 16 else raw.hex()


def canonical(column: pa.Array) -> pa.Array:
    """Equal for two values just when they are the same id. Null where there is none."""
    text = as_text(column)
    if pa.types.is_integer(column.type):
        return text
    text = pc.utf8_trim_whitespace(text)
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFC")
    text = _respelt(text, pc.match_substring_regex(text, PRINTED_FLOAT), _digits)
    longest = pc.max(pc.binary_length(text)).as_py() or 0
    if longest >= UUID_DIGITS:
        unusual = pc.and_not(pc.match_substring_regex(text, UUID), pc.match_substring_regex(text, USUAL_UUID))
        text = _respelt(text, unusual, lambda spelling: str(uuid.UUID(spelling.lower())))
    return pc.if_else(pc.equal(text, ""), None, text)


def _respelt(text: pa.Array, where: pa.Array, respell: Callable[[str], str]) -> pa.Array:
    if not where.true_count:
        return text
    spellings = pa.array(map(respell, text.filter(where).to_pylist()), TEXT)
    return pc.replace_with_mask(text, where.fill_null(False), spellings)


def _digits(printed: str) -> str:
    number = Decimal(printed.replace(",", "."))
    return str(int(number)) if number == int(number) else printed


def has_lost_digits(column: pa.Array) -> Array:
    """Which values passed through a float too short to hold them, and may now be another's id."""
    lost = np.zeros(len(column), bool)
    if pa.types.is_floating(column.type):
        lost = np.abs(column.cast(pa.float64()).to_numpy(zero_copy_only=False)) >= EXACT_BELOW[column.type]
    elif is_text(column.type):
        text = pc.utf8_trim_whitespace(column)
        printed = pc.match_substring_regex(text, PRINTED_FLOAT).fill_null(False)
        lost[printed.to_numpy(zero_copy_only=False)] = list(map(_is_rounded, text.filter(printed).to_pylist()))
    return lost


def require_whole(ids: pa.Array, name: str) -> None:
    if pa.types.is_nested(ids.type):
        raise ColumnError(f"{name} holds {ids.type}; expected one id a row")
    if lost := ids.filter(has_lost_digits(ids)):
        raise ColumnError(f"the id {lost[0]} has lost digits as a float; save ids as text or plain digits")


def _is_rounded(printed: str) -> bool:
    whole = abs(int(Decimal(printed.replace(",", "."))))
    if whole >= EXACT_BELOW[pa.float64()]:
        return True
    mantissa = printed.lower().partition("e")[0]
    digits_shown = len(re.sub(r"\D", "", mantissa))
    digits = len(str(whole))
    return digits >= SPREADSHEET_ROUNDS_FROM and digits > digits_shown


def without_padding(ids: pa.Array) -> pa.Array:
    """Canonical ids as they would be in a column of numbers, which keeps no leading zeros."""
    if not pc.any(pc.starts_with(ids, "0")).as_py():
        return ids
    return pc.replace_substring_regex(ids, r"^0+(\d+)$", r"\1")


def unpadded_if_different(ids: pa.Array) -> pa.Array | None:
    """`without_padding`, or None if no id has leading zeros.

    "007" is not "7", but either may be the number 7. So ids are compared in this form against a column of numbers.
    """
    unpadded = without_padding(ids)
    return None if unpadded.equals(ids) else unpadded
