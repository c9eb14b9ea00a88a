"""Which rows train, which validate, and which are kept for testing."""

from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.keys.row_keys import days_of, hashes_by
from pipelines.labels.labelled import Labelled

TRAIN, VAL, TEST = range(3)


def sides(groups: Array, val_share: float, test_share: float) -> Array:
    """TRAIN, VAL or TEST from a group's hash alone, so that no seed and no other row can move it."""
    position = groups / 2.0**64
    side: Array = np.select([position < test_share, position >= 1 - val_share], [TEST, VAL], TRAIN)
    return side


def folds(groups: Array, count: int) -> Array:
    """Groups are dealt in the order of their hashes, so every fold gets its share of them."""
    dealt: Array = np.unique(groups, return_inverse=True)[1] % count
    return dealt


def split_hashes(spec: HeadSpec, labelled: Labelled, column: str | None) -> Array:
    """Rows with the same one stay on one side."""
    if column is None:
        return labelled.groups
    if not all(column in names for names in labelled.column_names()):
        raise UsageError(
            f"train.split_by names {column}, which is not a column of every file of the data, or of the labels.",
            "`riskheads inspect` lists the data's columns.",
        )
    try:
        return labelled.by_key(partial(hashes_by, column, spec))
    except pa.ArrowException as error:
        raise UsageError(f"Can't split by {column}: {error}", "Choose a column of names, numbers or dates.") from error


def is_from(spec: HeadSpec, labelled: Labelled, first_day: date) -> Array:
    name = spec.columns.date
    if not name or not all(name in names for names in labelled.column_names()):
        lacks = f"not every file has {name}" if name else f"the {spec.kind} head's rows have no dates"
        raise UsageError(f"train.test_from splits by date, but {lacks}.", "Use train.split_by, or give --val.")

    def of_table(table: pa.Table) -> Array:
        if not len(table):
            return np.zeros(0, bool)
        return np.asarray(pc.greater_equal(days_of(spec, table), first_day))

    return labelled.by_key(of_table)
