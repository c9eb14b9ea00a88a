"""From raw rows to batches of checked ones, the same for every head."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import torch
from torch import Tensor

from heads.rows import LABELLED, REASON, ColumnError, Problems, Rows
from heads.rows.ragged import any_by_row
from heads.rows.sequences import Sequences, column_of, finite_vectors, is_missing
from heads.spec import HeadSpec


def decode(
    spec: HeadSpec,
    table: pa.Table,
    column: str,
    sequences: Sequences,
    dtype: torch.dtype | None = None,
    problems: Problems | None = None,
) -> Iterator[Rows]:
    """Check raw rows, whose features `column` are `sequences`, and put them in the form that the head takes."""
    problems = problems or Problems(len(table))
    check_keys(spec, table, problems)
    empty = f"wrong shape: {column} is empty, cut short or not {sequences.width} wide throughout"
    problems.add(sequences.lengths == 0, empty)
    given = spec.inputs.given(column, table)
    table, features = spec.inputs.prepare(table, column, sequences, dtype, problems)
    if isinstance(features, Tensor):
        features = Sequences.from_tensor(features)
    non_finite = any_by_row(~finite_vectors(features.values), features.lengths)
    problems.add(non_finite, f"NaN or Inf in {column}" + (f", or too large for {dtype}" if dtype else ""))
    return prepared_batches(spec, table, features, given, problems)


def prepared_batches(
    spec: HeadSpec, table: pa.Table, features: Sequences, inputs_given: Mapping[str, bool], problems: Problems
) -> Iterator[Rows]:
    """Prepared rows, in order, as batches for this model. There is one, unless lengths differ widely."""
    _require_masks(spec, inputs_given)
    spec.inputs.check(table, inputs_given, problems)
    rejected = rejected_rows(spec, table, problems)
    if rejected is not None:
        table, features = table.filter(problems.ok), features.filter(problems.ok)
    if not spec.columns.rows_have_frames:
        yield Rows(table, features.values, rejected, None, inputs_given)
        return
    for rows, run in features.runs():
        yield Rows(table[rows], run.padded(), rejected, run.lengths, inputs_given)
        rejected = None  # they go with the first batch alone


def check_keys(spec: HeadSpec, table: pa.Table, problems: Problems) -> None:
    for name in spec.columns.key(table.column_names):
        if pa.types.is_nested(table[name].type):
            raise ColumnError(f"one row has several values of {name}; if the features are flat vectors, give --shape")
        problems.add(is_missing(column_of(table, name)), f"null {name}")


def rejected_rows(spec: HeadSpec, table: pa.Table, problems: Problems) -> pa.Table | None:
    """The rows that have a problem, if any do: key, group, whether they had a label, and the reason."""
    if problems.ok.all():
        return None
    bad = table.filter(~problems.ok)
    named = bad.select(spec.columns.key_and_group(bad.column_names))
    return named.append_column(LABELLED, [spec.labels.present(bad)]).append_column(REASON, problems.reasons())


def _require_masks(spec: HeadSpec, inputs_given: Mapping[str, bool]) -> None:
    for name in spec.fitted.trained_with:
        if inputs_given.get(name) is False:
            raise ColumnError(
                f"the rows came without {name}, which this model was trained with, so padding would be scored; "
                f"add it, or name yours with --column {name}=NAME (for a cache, when you import)"
            )
