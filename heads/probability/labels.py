"""A customer's class."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from heads.probability.settings import ProbabilityOptions
from heads.rows import Array, ColumnError, Problems
from heads.rows.labels import class_indexes
from heads.rows.sequences import column_of, value_counts
from heads.rows.targets import Targets
from heads.spec import Labels


class ProbabilityLabels(Labels):
    options: ProbabilityOptions

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        labels = np.full(len(table), -1)
        if "label" in table.column_names:
            labels = class_indexes(table, "label", self.options.class_list, problems, self.options.headline_index)
        return Targets({"label": labels}, labels >= 0)

    def class_names(self) -> Sequence[str]:
        return self.options.class_list

    def positive_class(self) -> str:
        return self.options.headline_class

    def class_of(self, targets: Targets) -> Array:
        return targets["label"]

    def balance(self, table: pa.Table) -> dict[str, int]:
        """By the labels as written, since data alone doesn't say which surface's classes it has."""
        return value_counts(column_of(table, "label")) if "label" in table.column_names else {}

    def review(self, train: Targets, val: Targets) -> list[str]:
        if self.options.headline_index not in train["label"]:
            raise ColumnError(
                f"no training row has the headline class, {self.options.headline_class}; if the classes are not "
                f"{', '.join(self.options.class_list)}, name them with --set head.classes=..."
            )
        return super().review(train, val)
