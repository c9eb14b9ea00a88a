"""The rows that a model was trained or validated on, known again in whatever file and type they turn up."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array
from heads.rows.sequences import column_of
from heads.spec import HeadSpec
from pipelines.keys.ids import TEXT, USUAL_UUID, canonical, is_bytes, is_number, without_padding
from pipelines.keys.row_keys import dated, days_of, stable_hashes

_ROW, _ANY_DATE, _GROUP, _TRAIT = b"row:", b"any date:", b"group:", b"trait:"
# "007" is not "7", but either may be the number 7. So the hashes also say whether a column had either kind of id.
NUMBERS, PADDED = "numbers in {}", "leading zeros in {}"
WIDTH_SAMPLE, LONGEST_NUMBER = 2000, 20
Spellings = Callable[[pa.Array, str], Iterator[pa.Array]]  # of a column, given its name


@dataclass(frozen=True)
class SeenRows:
    """Hashes of keys. Format version 1 hashed ids as they were spelt, and later ones hash the canonical form."""

    hashes: Array  # sorted
    as_spelt: bool = False

    @classmethod
    def of(cls, spec: HeadSpec, tables: list[pa.Table]) -> Self:
        return cls.joined([some for table in tables if len(table) for some in _hashes_to_keep(spec, table)])

    @classmethod
    def joined(cls, hashes: list[Array]) -> Self:
        ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))  # several times as fast as np.unique
        return cls(np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]]))

    def __bool__(self) -> bool:
        """Whether there is a record at all."""
        return bool(len(self.hashes))

    def contains(self, spec: HeadSpec, table: pa.Table, zone_stated: bool = False) -> Array:
        """A customer at another date is a new row, unless one side has no dates to tell them apart."""
        found = np.zeros(len(table), bool)
        if not self or not len(table):
            return found
        days = days_of(spec, table)
        calendars = [days]
        if days is not None and self.as_spelt and zone_stated:  # version 1 took an eastern midnight for the day before
            calendars.append(pc.subtract(days.cast(pa.int32()), pa.scalar(1, pa.int32())).cast(pa.date32()))

        for ids, groups in _with_groups(spec, table, self._spellings):
            found |= self._has(ids, _ROW)
            if days is not None:
                found |= np.any([self._has(dated(ids, calendar), _ROW) for calendar in calendars], axis=0)
            elif spec.columns.date:
                found |= self._has(ids, _ANY_DATE)
            if groups is not None:
                found |= self._has(groups, _GROUP)
        return found

    def _spellings(self, column: pa.Array, name: str) -> Iterator[pa.Array]:
        yield (ids := canonical(column))
        if is_number(column.type) and self._has_trait(PADDED.format(name)):
            yield _as_once_padded(ids)
        if not is_number(column.type) and (self.as_spelt or self._has_trait(NUMBERS.format(name))):
            yield without_padding(ids)
        if self.as_spelt:
            yield self._in_hex(column, ids)
            yield from _spellings_of_version_1(column, ids)
            yield from self._with_leading_zeros(ids) if is_number(column.type) else ()

    def _with_leading_zeros(self, numbers: pa.Array) -> Iterator[pa.Array]:
        """Version 1 didn't note that ids had them, so each width is tried on a sample."""
        sample = numbers.take(np.linspace(0, len(numbers) - 1, min(len(numbers), WIDTH_SAMPLE), dtype=np.int64))
        for width in range(2, LONGEST_NUMBER + 1):
            if self._count_known(pc.ascii_lpad(sample.filter(pc.less(pc.binary_length(sample), width)), width, "0")):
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
        found: Array = self.hashes[self.hashes.searchsorted(wanted).clip(max=len(self.hashes) - 1)] == wanted
        return found


def _trait(text: str) -> Array:
    return stable_hashes(pa.array([text], TEXT), _TRAIT)


def _as_once_padded(ids: pa.Array) -> pa.Array:
    return pc.utf8_replace_slice(ids, 0, 0, "padded ")


def _with_groups(spec: HeadSpec, table: pa.Table, spellings: Spellings) -> Iterator[tuple[pa.Array, pa.Array | None]]:
    """Each spelling of the ids, beside one of the groups. A row without a group is its own."""
    ids = list(spellings(column_of(table, spec.columns.id), spec.columns.id))
    if not (name := spec.columns.group) or name not in table.column_names:
        yield from ((text, None) for text in ids)
        return
    for id_text, group_text in zip_longest(ids, spellings(column_of(table, name), name)):
        id_text = ids[0] if id_text is None else id_text
        yield id_text, None if group_text is None else pc.coalesce(group_text, id_text)


def _hashes_to_keep(spec: HeadSpec, table: pa.Table) -> list[Array]:
    hashes, days = [], days_of(spec, table)

    def spellings(column: pa.Array, name: str) -> Iterator[pa.Array]:
        yield (ids := canonical(column))
        if is_number(column.type):
            hashes.append(_trait(NUMBERS.format(name)))
        elif not (bare := without_padding(ids)).equals(ids):
            hashes.append(_trait(PADDED.format(name)))
            yield _as_once_padded(bare)

    for ids, groups in _with_groups(spec, table, spellings):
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
            yield from (text, pc.utf8_upper(text))
    if pc.any(pc.ascii_is_decimal(ids)).as_py():
        yield from (pc.binary_join_element_wise(ids, *pa.array([zeros, "."], TEXT)) for zeros in ("0", "00"))
