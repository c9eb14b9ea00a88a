"""What a head learns from: label columns, as targets and as classes."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from heads.rows import Array, Problems
from heads.rows.sequences import column_of, is_missing
from heads.rows.targets import Targets
from heads.spec.part import Part


@dataclass(frozen=True)
class JoinColumns:
    """The ids on which a label table meets the rows."""

    in_labels: str
    in_rows: str
    renamed: Mapping[str, str] = field(default_factory=dict)  # labels that mean something else on this join
    listed: tuple[str, ...] = ()  # labels that an id may have several of, in as many rows; it gets them as lists


class Labels(Part):
    @abstractmethod
    def targets(self, table: pa.Table, problems: Problems) -> Targets: ...

    @abstractmethod
    def class_names(self) -> Sequence[str]: ...

    @abstractmethod
    def class_of(self, targets: Targets) -> Array:
        """Each row's index into `class_names`, for label balance and class weights."""

    def positive_class(self) -> str:
        """The one that the score is about."""
        return self.class_names()[-1]

    def is_positive(self, targets: Targets) -> Array:
        positive: Array = self.class_of(targets) == list(self.class_names()).index(self.positive_class())
        return positive

    def completed(self, targets: Targets) -> Targets:
        """Those of all the labelled rows, with whatever depends on them all."""
        return targets

    def is_of_a_group(self, targets: Targets) -> Array:
        """Which rows have a label that speaks only of the highest row of their group."""
        return np.zeros(len(targets), bool)

    def positions(self, targets: Targets) -> Array | None:
        """How far into its video each row is, if that is known."""
        return None

    def present(self, table: pa.Table) -> Array:
        """Whether each row has a label, good or bad."""
        found = np.zeros(len(table), bool)
        for name in set(self.columns.labels) & set(table.column_names):
            found |= ~is_missing(column_of(table, name))
        return found

    def join_columns(self, labels: pa.Table) -> JoinColumns:
        return JoinColumns(self.columns.id, self.columns.id)

    def balance(self, table: pa.Table) -> dict[str, int]:
        """How many rows have each label. Rows without one are left out."""
        problems, names = Problems(len(table)), self.class_names()
        targets = self.targets(table, problems)
        classes = self.class_of(targets)[targets.labelled & problems.ok]
        counts = dict(zip(names, np.bincount(classes, minlength=len(names)).tolist(), strict=True))
        if malformed := int((~problems.ok).sum()):
            counts["(malformed)"] = malformed
        return counts

    def review(self, train: Targets, val: Targets) -> list[str]:
        """Before training: warnings about these targets. Raises ColumnError if they can't give a usable model."""
        present = set(np.unique(self.class_of(train)).tolist())
        return [f"no training row is {name}" for index, name in enumerate(self.class_names()) if index not in present]
