"""From raw rows to batches of checked ones, the same for every head."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.rows import LABELLED, REASON, Array, ColumnError, Problems, Rows
from heads.rows.ragged import any_by_row
from heads.rows.sequences import Sequences, column_of, finite_vectors, is_missing
from heads.rows.windows import Windows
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
    problems.add(sequences.lengths == 0, wrong_shape_reason(column, sequences.width))
    given = spec.inputs.given(column, table)
    table, features = spec.inputs.prepare(table, column, sequences, dtype, problems)
    if isinstance(features, Tensor):
        features = Sequences.from_tensor(features)
    non_finite = any_by_row(~finite_vectors(features.values), features.lengths)
    problems.add(non_finite, non_finite_reason(column, dtype))
    return prepared_batches(spec, table, features, given, problems)


def wrong_shape_reason(column: str, width: int) -> str:
    return f"wrong shape: {column} is empty, cut short or not {width} wide throughout"


def non_finite_reason(column: str, dtype: torch.dtype | None) -> str:
    return f"NaN or Inf in {column}" + (f", or too large for {dtype}" if dtype else "")


def prepared_batches(
    spec: HeadSpec, table: pa.Table, features: Sequences, inputs_given: Mapping[str, bool], problems: Problems
) -> Iterator[Rows]:
    """Prepared rows, in order, as batches for this model. There is one, unless lengths differ widely."""
    rejected = _rejected_by_the_model(spec, table, inputs_given, problems)
    if rejected is not None:
        table, features = table.filter(problems.ok), features.filter(problems.ok)
    if not spec.columns.rows_have_frames:
        yield Rows(table, features.values, rejected, None, inputs_given)
        return
    for rows, run in features.runs():
        yield Rows(table[rows], run.padded(), rejected, run.lengths, inputs_given)
        rejected = None  # they go with the first batch alone


def window_rows(
    spec: HeadSpec,
    table: pa.Table,
    frames: Tensor,
    windows: Windows,
    inputs_given: Mapping[str, bool],
    problems: Problems,
) -> Rows:
    """`prepared_batches` for packed windows."""
    rejected = _rejected_by_the_model(spec, table, inputs_given, problems)
    rows = Rows(table, frames, rejected, np.full(len(table), windows.length), inputs_given, windows)
    return rows if rejected is None else filtered(rows, problems.ok)


def as_taken_by(spec: HeadSpec, rows: Rows) -> Rows:
    """Rows that were read for any model of their kind, less those that this one refuses."""
    problems = Problems(len(rows.table))
    refused = _rejected_by_the_model(spec, rows.table, rows.inputs_given, problems)
    if refused is None:
        return rows
    rejected = pa.concat_tables([rows.rejected, refused], promote_options="permissive") if rows.rejected else refused
    return replace(filtered(rows, problems.ok), rejected=rejected)


def filtered(rows: Rows, keep: Array) -> Rows:
    table, lengths = rows.table.filter(keep), None if rows.lengths is None else rows.lengths[keep]
    if rows.windows:
        kept = rows.windows.take(keep)
        features = kept.own_frames(rows.features)
        return replace(rows, table=table, features=features, lengths=lengths, windows=kept.packed())
    features = rows.features[keep] if lengths is None else rows.features[keep, : lengths.max(initial=1)]
    return replace(rows, table=table, features=features, lengths=lengths)


def _rejected_by_the_model(
    spec: HeadSpec, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems
) -> pa.Table | None:
    """With those that had `problems` already."""
    _require_masks(spec, inputs_given)
    spec.inputs.check(table, inputs_given, problems)
    return rejected_rows(spec, table, problems)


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
