"""From checked rows to score columns. Batch jobs and the registered model both score through this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.compute.guard import PrecisionGuard
from heads.compute.precision import Compute, Precision
from heads.decoding import decode
from heads.model import Model
from heads.rows import REASON, Array, ColumnError, Rows
from heads.rows.conversion import feature_sequences, names_like, to_column
from heads.rows.sequences import Sequences, tensor_to_lists
from heads.rows.windows import FRAME_INDEX

OVERFLOW = "features too large: the score overflowed"


@dataclass(frozen=True)
class Batch:
    """Checked rows, with all that the head takes on its device."""

    table: pa.Table
    features: Tensor
    inputs: dict[str, Tensor]

    def sample(self, rows: Array) -> tuple[Tensor, dict[str, Tensor]]:
        """The features and inputs of a few rows, each with frames of its own."""
        inputs = {name: values[rows] for name, values in self.inputs.items()}
        return self.features[inputs.pop(FRAME_INDEX, rows)], inputs


class _FrozenHead:
    def __init__(self, model: Model, compute: Compute) -> None:
        self.compute, self._spec, self._head = compute, model.spec, compute.freeze(model.centred_head())
        self._centre = None if model.centre is None else model.centre.to(compute.device)

    def logits(self, features: Tensor, inputs: Mapping[str, Tensor], summary: bool = False) -> dict[str, Tensor]:
        """In fp32, on the host."""
        task = self._spec.task
        if self._centre is not None:
            features = features - self._centre
        with self.compute.autocast():
            logits = task.logits(self._head, features.to(self.compute.dtype), inputs)
        return {name: value.float().cpu() for name, value in logits.items() if summary or name != task.summary_output}


class Scorer:
    """With `auto` precision it computes in bf16 only while that is seen to agree with fp32."""

    def __init__(
        self, model: Model, precision: Precision = "auto", device: torch.device | None = None, summary: bool = False
    ) -> None:
        self.spec, self._summary = model.spec, summary
        self._head = self._exact = _FrozenHead(model, Compute.choose(model.spec, precision, device))
        if precision == "auto" and self.compute.dtype != torch.float32:
            self._exact = _FrozenHead(model, Compute.choose(model.spec, "fp32", device))
        self._guard = PrecisionGuard()

    @property
    def compute(self) -> Compute:
        return self._head.compute

    def batch_of(self, rows: Rows) -> Batch:
        upload, arrays = self.compute.upload, self.spec.inputs.arrays(rows.table)
        if rows.windows:
            arrays[FRAME_INDEX] = rows.windows.index()
        inputs = {name: upload(torch.from_numpy(values)) for name, values in arrays.items()}
        return Batch(rows.table, upload(rows.features), inputs)

    def _measure_error(self, narrow: _FrozenHead, batch: Batch) -> None:
        typical = self.spec.inputs.typical_vector(batch.features, batch.inputs)
        sizes = torch.linalg.vector_norm(typical, dim=1).cpu().numpy()
        if len(picked := self._guard.rows_to_measure(sizes)):
            sample = batch.sample(picked)
            self._guard.judge(narrow.logits(*sample), self._exact.logits(*sample), sizes[picked])
        if self._guard.failed:
            self._head = self._exact

    @torch.inference_mode()
    def score(self, batch: Batch) -> tuple[pa.Table, Array]:
        """The score columns, and which rows came out finite."""
        if (head := self._head) is not self._exact:
            self._measure_error(head, batch)
        logits = self._head.logits(batch.features, batch.inputs, self._summary)
        columns = self.spec.bands.output_columns(logits, batch.table)
        if (name := self.spec.task.summary_output) in logits:
            columns[name] = tensor_to_lists(logits[name].numpy())
        finite = [value.reshape(len(value), -1).isfinite().all(1) for value in logits.values()]
        return pa.table(columns), torch.stack(finite).all(0).numpy()

    def score_columns(self, /, **theirs: Any) -> pa.Table:
        """Score rows held in memory, a column to each argument. A bad row raises ColumnError."""
        spec, columns = self.spec, self._under_our_names(theirs)
        feature = next((name for name in spec.columns.features if name in columns), None)
        if theirs and feature is None:
            raise ColumnError(f"expected {' or '.join(spec.columns.features)}; got {', '.join(theirs)}")
        if feature is None or not len(columns[feature]):
            return self.no_scores()
        sequences = feature_sequences(feature, columns[feature], spec.columns.features[feature])
        given = {name: to_column(name, values) for name, values in columns.items() if name not in spec.columns.features}
        if uneven := [name for name, values in given.items() if len(values) != len(sequences.lengths)]:
            raise ColumnError(f"{uneven[0]} has {len(given[uneven[0]])} entries for {len(sequences.lengths)} rows")
        keys = {name: given[name] for name in spec.columns.key(list(given)) if name in given}
        scores = self.score_sequences(feature, sequences, given)
        return pa.table([*keys.values(), *scores.columns], [*keys, *scores.column_names])

    def score_sequences(
        self, feature: str, sequences: Sequences, others: Mapping[str, pa.Array], first_row: int = 0
    ) -> pa.Table:
        """The score columns alone. A bad row raises ColumnError, and is named by its id, or else by its number."""
        spec = self.spec
        if sequences.width != spec.width:
            raise ColumnError(f"{feature} is {sequences.width} wide; this model takes {spec.width}")
        row_numbers = first_row + np.arange(len(sequences.lengths))
        table = pa.table({spec.columns.id: row_numbers, **others})
        return pa.concat_tables(map(self._score_or_raise, decode(spec, table, feature, sequences)))

    def _under_our_names(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        columns = {}
        for ours in self.spec.columns.for_scoring:
            found = names_like(ours, theirs)
            if len(found) > 1:
                raise ColumnError(f"both {found[0]} and {found[1]} could be {ours}; give one")
            if found:
                columns[ours] = theirs[found[0]]
        return columns

    def _score_or_raise(self, rows: Rows) -> pa.Table:
        id_column = self.spec.columns.id
        if rows.rejected:
            raise ColumnError(f"row {rows.rejected[id_column][0]}: {rows.rejected[REASON][0]}")
        scores, finite = self.score(self.batch_of(rows))
        if not finite.all():
            raise ColumnError(f"row {rows.table[id_column][int(finite.argmin())]}: {OVERFLOW}")
        return scores

    def no_scores(self) -> pa.Table:
        """The columns, found by scoring one row of zeros."""
        spec = self.spec.updated(trained_with=())
        feature = spec.columns.cached_feature
        axes = spec.columns.features[feature]
        sequences = feature_sequences(feature, torch.zeros(*[1] * axes, spec.width or 0), axes)
        [rows] = decode(spec, pa.table({spec.columns.id: [0]}), feature, sequences)
        return self._score_or_raise(rows).slice(0, 0)
