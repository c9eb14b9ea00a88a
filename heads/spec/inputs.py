"""What a head takes: its checks of raw rows, and the form in which it wants them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.rows import Array, Arrays, ColumnError, Problems, RowSummary
from heads.rows.sequences import Sequences
from heads.spec.part import Part
from heads.spec.settings import SettingValues


class Inputs(Part):
    @abstractmethod
    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor | Sequences]:
        """Check raw rows, and reduce them to what a cache stores. What the head ignores must come out finite."""

    def check(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        """Checks of prepared rows that depend on the model, and so are made on a cache's rows too."""

    def frame_counts(self, table: pa.Table) -> Array:
        """How many vectors the features of each prepared row have."""
        return np.ones(len(table), np.int64)

    def times(self, table: pa.Table) -> Array:
        """When in its video each prepared row ends, in seconds. NaN where that is not known."""
        return np.full(len(table), np.nan)

    def arrays(self, table: pa.Table) -> Arrays:
        """What the network needs of prepared rows besides their features."""
        return {}

    def from_scores(self, scores: pa.Table) -> dict[str, pa.Array]:
        """The columns of prepared rows that labels need, as far as their published scores tell."""
        return {}

    def pooled_counts(self, table: pa.Table, sequences: Sequences) -> Array | None:
        """Where `prepare` takes the mean of each raw row's leading vectors: of how many."""
        return None

    def typical_vector(self, features: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """One vector [B, D] to stand for each row in drift checks."""
        return features.float()

    def mean_vector(self, features: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """What the linear baseline sees of each row: [B, D]."""
        return self.typical_vector(features, inputs)

    def given(self, column: str, table: pa.Table) -> dict[str, bool]:
        """Whether raw rows have each of the masks that bear on their features, `column`."""
        return {name: name in table.column_names and table[name].null_count < len(table) for name in self.columns.masks}

    def evident(self, table: pa.Table) -> dict[str, bool]:
        """`given` as far as prepared rows show it, for cache files that didn't record it."""
        return {name: True for name in self.columns.masks if name in table.column_names}

    def summarise(self, table: pa.Table, inputs_given: Mapping[str, bool]) -> RowSummary:
        """Of prepared rows that a model is trained on."""
        return RowSummary(inputs_given)

    def limits(self, seen: Sequence[RowSummary]) -> SettingValues:
        """The settings for `check` that suit a model trained on such rows."""
        return {}

    def fit(self, seen: Sequence[RowSummary]) -> SettingValues:
        """The settings with which a model refuses rows that are unlike those `seen`. What the user gave stays."""
        users, needed = self.fitted.given(), []
        for mask in self.columns.masks:
            answers = {batch.inputs_given.get(mask) for batch in seen}
            if {True, False} <= answers and "trained_with" not in users:
                raise ColumnError(
                    f"only some of the rows came with {mask}, so the padding of the others may count as real; "
                    f"add it, or name yours with --column {mask}=NAME (for a cache, when you import)"
                )
            if True in answers:
                needed.append(mask)
        found = {"trained_with": needed} | self.limits(seen)
        return {name: value for name, value in found.items() if name not in users}
