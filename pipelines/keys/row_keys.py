"""Rows' keys, from the canonical forms of their ids and dates: checked, as text, and as stable hashes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from heads.decoding import check_keys
from heads.rows import Array, Problems
from heads.rows.sequences import column_of, is_missing
from heads.spec import HeadSpec
from pipelines.keys import dates
from pipelines.keys.ids import TEXT, canonical, has_lost_digits

_SPLIT = b"split:"


def checked_keys(
    spec: HeadSpec, table: pa.Table, zone: str | None, problems: Problems, other_dates: pa.Array | None = None
) -> pa.Table:
    """Reject the rows whose key can't be known. Returns the table with its dates settled.

    `other_dates`, from the same file, may show whether the day or the month comes first.
    """
    check_keys(spec, table, problems)
    for name in (spec.columns.id, spec.columns.group):
        if name and name in table.column_names:
            problems.add(
                has_lost_digits(column_of(table, name)),
                f"{name} passed through a float too short for it and has lost digits; write it as integers or text",
            )
    name = spec.columns.date
    if not name or name not in table.column_names:
        return table
    column = column_of(table, name)
    in_context = column if other_dates is None else pa.concat_arrays([column, other_dates.cast(column.type)])
    found = dates.sure_days(in_context, name, zone)[: len(column)]
    undated = is_missing(found) & problems.ok
    if undated.any():
        example = column[int(undated.argmax())].as_py()
        problems.add(undated, f"{name} is not a date, as in {example!r}; write it as YYYY-MM-DD")
    return table.set_column(table.column_names.index(name), name, dates.as_stored(column, found, zone))


def days_of(spec: HeadSpec, table: pa.Table, zone: str | None = None) -> pa.Array | None:
    """None for rows without dates."""
    name = spec.columns.date
    return dates.days(column_of(table, name), name, zone) if name and name in table.column_names else None


def groups_of(spec: HeadSpec, table: pa.Table) -> pa.Array | None:
    """None for rows without groups."""
    name = spec.columns.group
    return canonical(column_of(table, name)) if name and name in table.column_names else None


def dated(ids: pa.Array, days: pa.Array | None) -> pa.Array:
    if days is None:
        return ids
    return pc.binary_join_element_wise(ids, days.cast(TEXT), pa.scalar(" as of ", TEXT))


def key_text(spec: HeadSpec, table: pa.Table, zone: str | None = None) -> pa.Array:
    """An ambiguous date, which only a cache of format version 1 can have, stands as it is written."""
    ids = canonical(column_of(table, spec.columns.id))
    try:
        return dated(ids, days_of(spec, table, zone))
    except dates.AmbiguousDateError:
        return dated(ids, column_of(table, spec.columns.date or ""))


def stable_hashes(text: pa.Array, kind: bytes) -> Array:
    """The prefix `kind` keeps kinds of hash apart, as seeds would not on short ids. Stored models depend on this."""
    raw = text.fill_null("").cast(pa.large_binary())
    values = pc.binary_replace_slice(raw, 0, 0, kind).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64, len(values))


def hashes_by(column: str, spec: HeadSpec, table: pa.Table) -> Array:
    """`group_hashes`, of each row's value of `column` where it has one."""
    if column not in table.column_names:
        return group_hashes(spec, table)
    values = canonical(column_of(table, column))
    return np.where(is_missing(values), group_hashes(spec, table), stable_hashes(values, _SPLIT))


def group_hashes(spec: HeadSpec, table: pa.Table) -> Array:
    """Of each row's group, or of its id where it has none."""
    text = groups_of(spec, table)
    if text is None or text.null_count:
        ids = canonical(column_of(table, spec.columns.id))
        text = ids if text is None else pc.coalesce(text, ids)
    return stable_hashes(text, _SPLIT)
