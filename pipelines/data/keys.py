"""Rows' identities as text and as stable hashes: for joins, splits, and what a model has seen."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from heads.rows import Array
from heads.sequences import column_of
from heads.specs import HeadSpec
from heads.specs.base import is_missing
from pipelines.data.dates import as_dates

TRAIN, VAL, TEST = range(3)
# Prefixes that keep the kinds of hash apart; seeds would not, on short ids. Stored models depend on them.
_ROW, _ANY_DATE, _GROUP, _SPLIT = b"row:", b"any date:", b"group:", b"split:"


def as_text(column: pa.Array) -> pa.Array:
    """17850, 17850.0 and "17850" are one id; "017850" is another."""
    if pa.types.is_floating(column.type) and pc.all(pc.equal(column, pc.floor(column))).as_py():
        column = column.cast(pa.int64(), safe=False)
    if pa.types.is_binary(column.type) or pa.types.is_fixed_size_binary(column.type):
        return pa.array([None if raw is None else raw.hex() for raw in column.to_pylist()], pa.large_string())
    return column.cast(pa.large_string())


def key_text(table: pa.Table, id_column: str, date_column: str | None) -> pa.Array:
    ids = as_text(column_of(table, id_column))
    if date_column not in table.column_names:
        return ids
    dates = as_dates(column_of(table, date_column or ""), date_column or "").cast(ids.type)
    return pc.binary_join_element_wise(ids, dates, pa.scalar(" as of ", ids.type))


def _group_text(spec: HeadSpec, table: pa.Table) -> pa.Array:
    """Each row's group, or its id where it has none."""
    ids = as_text(column_of(table, spec.id_column))
    if spec.group_column not in table.column_names:
        return ids
    groups = column_of(table, spec.group_column or "")
    return pc.if_else(is_missing(groups), ids, as_text(groups))


def _hashes(text: pa.Array, kind: bytes) -> Array:
    raw = text.fill_null("").cast(pa.large_binary())
    values = pc.binary_replace_slice(raw, 0, 0, kind).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64, len(values))


def group_hashes(spec: HeadSpec, table: pa.Table) -> Array:
    return _hashes(_group_text(spec, table), _SPLIT)


def identities(spec: HeadSpec, table: pa.Table) -> dict[str, Array]:
    """For each row, `group`: the hash of its video or customer; and `marks` [N, 2], `probes` [N, 3].

    A model stores the marks of the rows that it saw. A row is seen if any of its probes is among them.
    """
    ids = as_text(column_of(table, spec.id_column))
    row = _hashes(ids, _ROW)
    if spec.date_column in table.column_names:
        dated = _hashes(key_text(table, spec.id_column, spec.date_column), _ROW)
        # A customer at another date is a new row, unless one side has no dates to tell them apart.
        marks, probes = (dated, _hashes(ids, _ANY_DATE)), (dated, row, row)
    else:
        marks, probes = (row, row), (row, _hashes(ids, _ANY_DATE) if spec.date_column else row, row)
    if spec.group_column in table.column_names:
        videos = _hashes(_group_text(spec, table), _GROUP)
        marks, probes = (marks[0], videos), (*probes[:2], videos)
    return {"group": group_hashes(spec, table), "marks": np.stack(marks, 1), "probes": np.stack(probes, 1)}


def is_seen(probes: Array, marks: Array) -> Array:
    found = pc.is_in(pa.array(probes.ravel()), pa.array(marks.ravel()))
    seen: Array = found.to_numpy(zero_copy_only=False).reshape(probes.shape).any(1)
    return seen


def sides(groups: Array, val_share: float, test_share: float) -> Array:
    """TRAIN, VAL or TEST from a group's hash alone, so that no seed and no other row can move it."""
    position = groups / 2.0**64
    side: Array = np.select([position < test_share, position >= 1 - val_share], [TEST, VAL], TRAIN)
    return side
