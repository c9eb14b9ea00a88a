"""From checked rows to score columns. Batch jobs and the registered model both score through this."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.columns import feature_sequences, to_column
from heads.model import Model
from heads.precision import Compute, Precision
from heads.rows import REASON, Array, ColumnError, Rows
from heads.sequences import tensor_to_lists

OVERFLOW = "features too large: the score overflowed"


class Scorer:
    def __init__(
        self, model: Model, precision: Precision = "auto", device: torch.device | None = None, summary: bool = False
    ) -> None:
        self.spec = model.spec
        self.compute = Compute.choose(model.spec, precision, device)
        self._head = self.compute.freeze(model.head())
        self._summary = summary

    @torch.inference_mode()
    def start(self, rows: Rows) -> dict[str, Tensor]:
        """Compute logits. On a GPU this returns while they are still being computed."""
        upload = self.compute.upload
        inputs = {name: upload(torch.from_numpy(values)) for name, values in self.spec.inputs(rows.table).items()}
        with self.compute.autocast():
            logits = self.spec.logits(self._head, upload(rows.features).to(self.compute.dtype), inputs)
        return {name: value for name, value in logits.items() if self._summary or name != self.spec.summary_output}

    def finish(self, rows: Rows, logits: Mapping[str, Tensor]) -> tuple[pa.Table, Array]:
        """The score columns, and which rows came out finite."""
        logits = {name: value.float().cpu() for name, value in logits.items()}
        columns = self.spec.output_columns(logits, rows.table)
        if (name := self.spec.summary_output) in logits:
            columns[name] = tensor_to_lists(logits[name].numpy())
        finite = [value.reshape(len(value), -1).isfinite().all(1) for value in logits.values()]
        return pa.table(columns), torch.stack(finite).all(0).numpy()

    def score_columns(self, **columns: Any) -> pa.Table:
        """Score rows held in memory, a column to each argument. A bad row raises ColumnError."""
        spec = self.spec
        feature = next((name for name in spec.feature_columns if name in columns), None)
        if columns and feature is None:
            raise ColumnError(f"expected {' or '.join(spec.feature_columns)}; got {', '.join(columns)}")
        if feature is None or not len(columns[feature]):
            feature, axes = list(spec.feature_columns.items())[-1]
            return self.score_columns(**{feature: torch.zeros(*[1] * axes, spec.width or 0)})[:0]
        sequences = feature_sequences(feature, columns[feature], spec.feature_columns[feature])
        if sequences.width != spec.width:
            raise ColumnError(f"{feature} is {sequences.width} wide; this model takes {spec.width}")
        given = {name: to_column(name, values) for name, values in columns.items() if name not in spec.feature_columns}
        table = pa.table({spec.id_column: np.arange(len(sequences.lengths))} | given)
        rows = spec.decode(table, feature, sequences)
        if rows.rejected:
            raise ColumnError(f"row {rows.rejected[spec.id_column][0]}: {rows.rejected[REASON][0]}")
        scores, finite = self.finish(rows, self.start(rows))
        if not finite.all():
            raise ColumnError(f"row {table[spec.id_column][int(finite.argmin())]}: {OVERFLOW}")
        keys = {name: given[name] for name in spec.key_columns(list(given)) if name in given}
        return pa.table(keys | dict(zip(scores.column_names, scores.columns, strict=True)))
