"""Targets and keys for the labelled rows of some tables: the small data that a driver holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.decoding import rejected_rows
from heads.rows import LABELLED, REASON, Array, Problems
from heads.rows.ragged import edges_of
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.features.rejects import SOURCE, Subset, join_rejects
from pipelines.features.specs import column_errors
from pipelines.keys.row_keys import days_of, group_hashes
from pipelines.labels.label_table import LabelTable


@dataclass(frozen=True)
class Labelled:
    positions: Array  # of the labelled rows, counted through all the tables
    targets: Targets
    groups: Array  # hashes of their videos or customers
    rejected: pa.Table  # for their labels, or before they got here
    rows_in: int
    rows_unlabelled: int
    labelled_rows: Subset
    _key_tables: list[pa.Table]  # one for each set of types
    _order: Array  # of the labelled rows among those tables

    def by_key(self, function: Callable[[pa.Table], Array]) -> Array:
        """`function` of each labelled row's key and group."""
        values: Array = np.concatenate([function(table) for table in self._key_tables])[self._order]
        return values

    def column_names(self) -> list[set[str]]:
        """Those that `by_key` sees, for each kind of file that has labelled rows."""
        return [set(table.column_names) for table in self._key_tables if len(table)]

    def keys(self, rows: Array) -> list[pa.Table]:
        """The keys and groups of some of the labelled rows, in no particular order."""
        wanted = np.zeros(len(self._order), bool)
        wanted[self._order[rows]] = True
        table_ends = np.cumsum([len(table) for table in self._key_tables])
        by_table = np.split(wanted, table_ends[:-1])
        return [table.filter(some) for table, some in zip(self._key_tables, by_table, strict=True)]

    def require_some(self, spec: HeadSpec, data: object) -> None:
        if not len(self.positions):
            raise DataError(
                f"None of the {self.rows_in:,} rows of {data} has a label.",
                f"Add a column {' or '.join(spec.columns.labels[:2])}, check --column, or give a table with --labels.",
            )


def label_rows(
    spec: HeadSpec,
    tables: Sequence[tuple[str, pa.Table]],
    labels: LabelTable | None,
    unread: Sequence[pa.Table] = (),
    also: Sequence[str] = (),
    may_match_none: bool = False,
) -> Labelled:
    """`tables` pairs each table with the name of its source. `unread` has the rows that were rejected earlier.

    `by_key` `also` sees those columns, where they are.
    """
    positions = []
    targets = []
    keys = []
    mislabelled = []
    matches = 0
    sources = [source for source, _ in tables]
    contents = [table for _, table in tables]
    edges = edges_of(np.array([len(table) for table in contents], np.int64))
    row_count = int(edges[-1])
    for indexes in _by_schema(contents):
        source = sources[indexes[0]]
        table = pa.concat_tables(contents[index] for index in indexes)
        rows = np.concatenate([np.arange(edges[index], edges[index + 1]) for index in indexes])
        with column_errors(source):
            days = days_of(spec, table)  # while all the rows are there to show the order of day and month
            if days is not None:
                table = table.set_column(table.column_names.index(spec.columns.date), spec.columns.date, days)
            if labels:
                table, matched = labels.match(table)
                rows = rows[matched]
                matches += len(table)
        problems = Problems(len(table))
        with column_errors(labels.file if labels else source):
            found = spec.labels.targets(table, problems)
        usable = found.labelled & problems.ok
        if bad := rejected_rows(spec, table, problems):
            table_of_row = np.searchsorted(edges, rows[~problems.ok], "right") - 1
            origins = pa.array([sources[index] for index in table_of_row], pa.string())
            mislabelled.append(_naming_labels(bad, labels).append_column(SOURCE, origins))
        positions.append(rows[usable])
        targets.append(found.take(np.flatnonzero(usable)))
        kept = [*spec.columns.key_and_group(table.column_names), *(name for name in also if name in table.column_names)]
        keys.append(table.select(list(dict.fromkeys(kept))).filter(usable))
    if labels and row_count and not matches and not may_match_none:
        example = labels.example_keys(next(table for table in contents if len(table)))
        raise DataError(f"{labels.file} matches no row of the data.", f"{example} Check dates and leading zeros.")

    every = np.concatenate([np.empty(0, np.int64), *positions])
    order = every.argsort()
    groups = np.concatenate([np.empty(0, np.uint64), *(group_hashes(spec, table) for table in keys)])
    unread_with_label = [_with_label(rejected, labels) for rejected in unread if rejected]
    lost = join_rejects(spec, [*unread_with_label, *mislabelled])
    with column_errors(labels.file if labels else "The labels"):
        completed = spec.labels.completed(Targets.joined(targets).take(order))
    return Labelled(
        positions=every[order],
        targets=completed,
        groups=groups[order],
        rejected=join_rejects(spec, [*unread, *mislabelled]),
        rows_in=row_count + sum(map(len, unread)),
        rows_unlabelled=row_count - len(every) - sum(map(len, mislabelled)),
        labelled_rows=Subset("labelled rows", len(every) + len(lost), lost),
        _key_tables=keys,
        _order=order,
    )


def _with_label(rejected: pa.Table, labels: LabelTable | None) -> pa.Table:
    has_label = labels.has_entry(rejected) if labels else rejected[LABELLED]
    return rejected.filter(has_label)


def _by_schema(tables: Sequence[pa.Table]) -> list[list[int]]:
    """Tables are joined only when their columns are the same: a filled-in null could pass for "no event"."""
    indexes: dict[pa.Schema, list[int]] = {}
    previous = None
    members: list[int] = []
    for index, table in enumerate(tables):
        if not len(table):
            continue
        if previous is None or table.schema != previous:  # comparing is much quicker than hashing
            previous = table.schema
            members = indexes.setdefault(previous.remove_metadata(), [])
        members.append(index)
    return list(indexes.values())


def _naming_labels(rejected: pa.Table, labels: LabelTable | None) -> pa.Table:
    if not labels:
        return rejected
    reasons = pc.binary_join_element_wise(rejected[REASON], f"(labels from {labels.file})", " ")
    return rejected.set_column(rejected.column_names.index(REASON), REASON, reasons)
