"""Targets and identities for the labelled rows of some tables: the small data that a driver holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import REASON, Array, Arrays, Problems, reject
from heads.specs import HeadSpec
from pipelines.base.errors import DataError
from pipelines.data.keys import identities, key_text
from pipelines.data.label_table import LabelTable
from pipelines.data.rejects import SOURCE
from pipelines.data.specs import blaming


@dataclass(frozen=True)
class Labelled:
    positions: Array  # of the labelled rows, counted through all the tables
    targets: Arrays
    identities: Arrays
    rejected: list[pa.Table]
    rows_in: int
    rows_unlabelled: int

    def require_some(self, spec: HeadSpec, data: object) -> None:
        if not len(self.positions):
            raise DataError(
                f"None of the {self.rows_in:,} rows of {data} has a label.",
                f"Add a column {' or '.join(spec.label_columns[:2])}, or give a table with --labels.",
            )


def label_rows(spec: HeadSpec, tables: Sequence[tuple[str, pa.Table]], labels: LabelTable | None) -> Labelled:
    """`tables` pairs each table with the name of its source."""
    positions, targets, ids, rejected, rows_in, matches = [], [], [], [], 0, 0
    # Tables are joined only when their columns are the same: a filled-in null could pass for "no event".
    by_schema: dict[pa.Schema, list[int]] = {}
    for schema, run in groupby(range(len(tables)), lambda index: tables[index][1].schema.remove_metadata()):
        by_schema.setdefault(schema, []).extend(run)
    starts = np.r_[0, np.cumsum([len(table) for _, table in tables])].astype(np.int64)
    sources = pa.array([source for source, _ in tables], pa.string())
    for indexes in by_schema.values():
        table = pa.concat_tables(tables[index][1] for index in indexes)
        rows = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in indexes])
        rows_in += len(rows)
        if not len(rows):
            continue
        with blaming(tables[indexes[0]][0]):
            if labels:
                table, matched = labels.match(table)
                rows, matches = rows[matched], matches + len(table)
            problems = Problems(len(table))
            with blaming(labels.file if labels else tables[indexes[0]][0]):
                found = spec.targets(table, problems)
            usable = found.labelled & problems.ok
            ids.append(identities(spec, table.filter(usable)))
        if bad := reject(table, spec.key_columns(table.column_names), problems):
            if labels:
                reasons = pc.binary_join_element_wise(bad[REASON], f"(labels from {labels.file})", " ")
                bad = bad.set_column(bad.column_names.index(REASON), REASON, reasons)
            rejected.append(
                bad.append_column(SOURCE, sources.take(np.searchsorted(starts, rows[~problems.ok], "right") - 1))
            )
        positions.append(rows[usable])
        targets.append(take(found.arrays, usable))
    if labels and rows_in and not matches:
        first = next(table for _, table in tables if len(table))
        raise DataError(
            f"{labels.file} matches no row of the data.",
            f"Its keys look like '{labels.example_key()}', the data's like "
            f"'{key_text(first[:1], spec.id_column, spec.date_column)[0]}'. Check dates and leading zeros.",
        )
    every = np.concatenate([np.empty(0, np.int64), *positions])
    order = every.argsort()
    unlabelled = rows_in - len(every) - sum(map(len, rejected))
    return Labelled(every[order], take(join(targets), order), take(join(ids), order), rejected, rows_in, unlabelled)


def take(arrays: Arrays, rows: Array) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


def join(pieces: Sequence[Arrays]) -> Arrays:
    """Concatenate by name, padding shorter sequences with zeros."""

    def padded(name: str) -> Array:
        arrays = [piece[name] for piece in pieces]
        shape = np.max([array.shape for array in arrays], axis=0)[1:]
        return np.concatenate([np.pad(array, [(0, 0), *((0, n) for n in shape - array.shape[1:])]) for array in arrays])

    return {name: padded(name) for name in (pieces[0] if pieces else ())}
