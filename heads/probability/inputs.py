"""A customer's hidden states, pooled over their transactions."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from heads.probability.network import mean_of_first
from heads.probability.settings import ProbabilityFitted, ProbabilityOptions
from heads.rows import Array, ColumnError, Problems, RowSummary
from heads.rows.ragged import is_uniform, positions, starts_of
from heads.rows.sequences import Sequences, column_of, is_missing
from heads.spec import Inputs, SettingValues

NULL_LENGTHS = "null tx_length"  # among the inputs given, where some rows were pooled without one


class ProbabilityInputs(Inputs):
    options: ProbabilityOptions
    fitted: ProbabilityFitted

    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor]:
        """Pool once. The result is fp32 whatever `dtype` asks: it is small, and the head computes in fp32."""
        if column == "pooled":
            problems.add(sequences.lengths > 1, "wrong shape: pooled must be one vector a row")
            return table, sequences.first(np.ones_like(sequences.lengths)).padded()[:, 0].float()
        return table, _pooled(sequences, self._counts(table, sequences, problems))

    def pooled_counts(self, table: pa.Table, sequences: Sequences) -> Array:
        return self._counts(table, sequences, Problems(len(table)))

    def _counts(self, table: pa.Table, sequences: Sequences, problems: Problems) -> Array:
        limit = self.options.num_tx_positions
        given = np.full(len(table), np.nan)
        if "tx_length" in table.column_names:
            try:
                given = column_of(table, "tx_length").cast(pa.float64()).to_numpy(zero_copy_only=False)
            except pa.ArrowException as error:
                raise ColumnError(f"tx_length holds {table['tx_length'].type}; expected a number") from error
        counts = np.fmin(given, limit)
        short = counts > sequences.lengths
        problems.add(short & np.isnan(given), f"fewer than {limit} positions and no tx_length")
        problems.add(short, "tx_length is more than the row's positions")
        problems.add((counts < 1) | (counts != counts.round()), "tx_length is not a whole number from 1 up")
        # A rejected row needs only a count that is safe to pool.
        return np.where(problems.ok, counts, np.minimum(sequences.lengths, 1)).astype(np.int64)

    def check(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        if (
            NULL_LENGTHS in inputs_given
            and "tx_length" in self.fitted.trained_with
            and not self.fitted.allow_null_tx_length
        ):
            problems.add(is_missing(column_of(table, "tx_length")), "null tx_length, which no training row had")

    def given(self, column: str, table: pa.Table) -> dict[str, bool]:
        """Rows that are pooled already need no tx_length."""
        if "tx_length" not in table.column_names:
            return {} if column == "pooled" else {"tx_length": False}
        given = {"tx_length": True}
        if column != "pooled" and is_missing(column_of(table, "tx_length")).any():
            given[NULL_LENGTHS] = True
        return given

    def limits(self, seen: Sequence[RowSummary]) -> SettingValues:
        return {"allow_null_tx_length": any(NULL_LENGTHS in batch.inputs_given for batch in seen)}


def _pooled(sequences: Sequences, counts: Array) -> Tensor:
    """The mean of each row's first `counts` vectors, with no padding."""
    if is_uniform(sequences.lengths):
        return mean_of_first(sequences.padded(), torch.from_numpy(counts))
    wanted = torch.from_numpy(positions(starts_of(sequences.lengths), counts))
    return F.embedding_bag(wanted, sequences.values.float(), torch.from_numpy(starts_of(counts)), mode="mean")
