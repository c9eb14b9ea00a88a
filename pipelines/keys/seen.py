"""The rows that a model was trained or validated on, known again in whatever file and type they turn up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array
from heads.rows.sequences import column_of
from heads.spec import HeadSpec
from pipelines.keys.ids import TEXT, USUAL_UUID, canonical, is_bytes, is_number, unpadded_if_different, without_padding
from pipelines.keys.row_keys import dated, days_of, stable_hashes

# The kinds of hash.
_ROW = b"row:"
_ANY_DATE = b"any date:"
_GROUP = b"group:"
_TRAIT = b"trait:"
# "007" is not "7", but either may be the number 7. So the hashes also say whether a column had either kind of id.
NUMBERS = "numbers in {}"
PADDED = "leading zeros in {}"
WIDTH_SAMPLE = 2000
LONGEST_NUMBER = 20


class _Spelling(NamedTuple):
    """One way to write some rows' ids, and one to write their groups."""

    ids: pa.Array
    groups: pa.Array | None


@dataclass(frozen=True)
class SeenRows:
    """Hashes of keys. Format version 1 hashed ids as they were spelt, and later ones hash the canonical form."""

    hashes: Array  # sorted
    as_spelt: bool = False
    is_partial: bool = False  # the model started from one whose rows are not known

    @classmethod
    def of(cls, spec: HeadSpec, tables: list[pa.Table]) -> Self:
        hashes = []
        for table in tables:
            if len(table):
                hashes += _hashes_to_keep(spec, table)
        return cls.joined(hashes)

    @classmethod
    def joined(cls, hashes: list[Array]) -> Self:
        ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))  # several times as fast as np.unique
        is_first = np.ones(len(ordered), bool)
        is_first[1:] = ordered[1:] != ordered[:-1]
        return cls(ordered[is_first])

    def __bool__(self) -> bool:
        """Whether there is a record at all."""
        return bool(len(self.hashes))

    @property
    def is_known(self) -> bool:
        return bool(self) and not self.is_partial

    def after(self, earlier: "SeenRows") -> Self:
        """For a model that starts from the weights of one which had seen the `earlier` rows."""
        joined = self.joined([self.hashes, earlier.hashes])
        return replace(joined, as_spelt=earlier.as_spelt and bool(earlier), is_partial=not earlier.is_known)

    def contains(self, spec: HeadSpec, table: pa.Table, zone_stated: bool = False) -> Array:
        """A customer at another date is a new row, unless one side has no dates to tell them apart."""
        found = np.zeros(len(table), bool)
        if not self or not len(table):
            return found
        days = days_of(spec, table)
        calendars = [days]
        if days is not None and self.as_spelt and zone_stated:  # version 1 took an eastern midnight for the day before
            day_numbers = days.cast(pa.int32())
            calendars.append(pc.subtract(day_numbers, pa.scalar(1, pa.int32())).cast(pa.date32()))

        spellings = [list(self._spellings(column_of(table, name), name)) for name in _id_columns(spec, table)]
        for ids, groups in _side_by_side(*spellings):
            found |= self._has(ids, _ROW)
            if days is not None:
                for calendar in calendars:
                    found |= self._has(dated(ids, calendar), _ROW)
            elif spec.columns.date:
                found |= self._has(ids, _ANY_DATE)
            if groups is not None:
                found |= self._has(groups, _GROUP)
        return found

    def _spellings(self, column: pa.Array, name: str) -> Iterator[pa.Array]:
        ids = canonical(column)
        yield ids
        if is_number(column.type) and self._has_trait(PADDED.format(name)):
            yield _as_once_padded(ids)
        if not is_number(column.type) and (self.as_spelt or self._has_trait(NUMBERS.format(name))):
            yield without_padding(ids)
        if self.as_spelt:
            yield self._in_hex(column, ids)
            yield from _spellings_of_version_1(column, ids)
            if is_number(column.type):
                yield from self._with_leading_zeros(ids)

    def _with_leading_zeros(self, numbers: pa.Array) -> Iterator[pa.Array]:
        """Version 1 didn't note that ids had them, so each width is tried on a sample."""
        sample = numbers.take(np.linspace(0, len(numbers) - 1, min(len(numbers), WIDTH_SAMPLE), dtype=np.int64))
        for width in range(2, LONGEST_NUMBER + 1):
            shorter = sample.filter(pc.less(pc.binary_length(sample), width))
            if self._count_known(pc.ascii_lpad(shorter, width, "0")):
                yield pc.ascii_lpad(numbers, width, "0")

    def _in_hex(self, column: pa.Array, ids: pa.Array) -> pa.Array:
        """Version 1 spelt all bytes in hex. That of the text "1" is "31", which may well be another row's id."""
        raw = column if is_bytes(column.type) else ids.cast(pa.large_binary())
        spelt = pa.array([None if value is None else value.hex() for value in raw.to_pylist()], TEXT)
        if is_bytes(column.type) and self._count_known(spelt) > self._count_known(ids):
            return spelt
        return pc.if_else(pc.match_substring_regex(spelt, r"^\d{1,11}$"), ids, spelt)

    def _count_known(self, ids: pa.Array) -> int:
        return sum(int(self._has(ids, kind).sum()) for kind in (_ROW, _ANY_DATE, _GROUP))

    def _has_trait(self, trait: str) -> bool:
        return bool(self._has(pa.array([trait], TEXT), _TRAIT)[0])

    def _has(self, text: pa.Array, kind: bytes) -> Array:
        wanted = stable_hashes(text, kind)
        nearest = self.hashes.searchsorted(wanted).clip(max=len(self.hashes) - 1)
        found: Array = self.hashes[nearest] == wanted
        return found


def _trait(text: str) -> Array:
    return stable_hashes(pa.array([text], TEXT), _TRAIT)


def _as_once_padded(ids: pa.Array) -> pa.Array:
    return pc.utf8_replace_slice(ids, 0, 0, "padded ")


def _id_columns(spec: HeadSpec, table: pa.Table) -> list[str]:
    """That of the rows' own ids, then that of their groups if the table has one."""
    group = spec.columns.group
    return [spec.columns.id, group] if group and group in table.column_names else [spec.columns.id]


def _side_by_side(ids: list[pa.Array], groups: Sequence[pa.Array] = ()) -> Iterator[_Spelling]:
    """Each spelling of the ids, beside one of the groups. A row without a group is its own."""
    for id_text, group_text in zip_longest(ids, groups):
        if id_text is None:
            id_text = ids[0]
        if group_text is not None:
            group_text = pc.coalesce(group_text, id_text)
        yield _Spelling(id_text, group_text)


def _hashes_to_keep(spec: HeadSpec, table: pa.Table) -> list[Array]:
    days = days_of(spec, table)
    hashes = []
    spellings = []
    for name in _id_columns(spec, table):
        column = column_of(table, name)
        ids = canonical(column)
        of_column = [ids]
        if is_number(column.type):
            hashes.append(_trait(NUMBERS.format(name)))
        elif (unpadded := unpadded_if_different(ids)) is not None:
            hashes.append(_trait(PADDED.format(name)))
            of_column.append(_as_once_padded(unpadded))
        spellings.append(of_column)

    for ids, groups in _side_by_side(*spellings):
        hashes.append(stable_hashes(dated(ids, days), _ROW))
        if days is not None:
            hashes.append(stable_hashes(ids, _ANY_DATE))
        if groups is not None:
            hashes.append(stable_hashes(groups, _GROUP))
    return hashes


def _spellings_of_version_1(column: pa.Array, ids: pa.Array) -> Iterator[pa.Array]:
    """What else it would have hashed for this column, and for the same ids in the other usual types."""
    if not (pa.types.is_integer(column.type) or is_bytes(column.type)):
        yield column.cast(TEXT)
    if pc.any(pc.match_substring_regex(ids, USUAL_UUID)).as_py():
        for text in (pc.replace_substring(ids, "-", ""), ids):
            yield text
            yield pc.utf8_upper(text)
    if pc.any(pc.ascii_is_decimal(ids)).as_py():
        for decimals in ("0", "00"):
            yield pc.binary_join_element_wise(ids, pa.scalar(decimals, TEXT), pa.scalar(".", TEXT))
