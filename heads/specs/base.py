"""What the pipelines need to know about a head. An instance holds the head's options."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from heads.rows import Array, Arrays, ColumnError, Problems, Rows, reject
from heads.sequences import Sequences, column_of, finite_vectors

if TYPE_CHECKING:
    from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples

Tensors = Mapping[str, Tensor]
BAND = "band"


@dataclass(frozen=True)
class Targets:
    """`arrays` have one entry a row; those of rows that are not `labelled` mean nothing."""

    arrays: Arrays
    labelled: Array


class HeadSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    kind: ClassVar[str]
    id_column: ClassVar[str]
    date_column: ClassVar[str | None] = None  # completes the key, where the data has it
    group_column: ClassVar[str | None] = None  # rows that share it are near-copies of each other
    feature_columns: ClassVar[Mapping[str, int]]  # name to axes in one row; the cache uses the last name
    input_columns: ClassVar[tuple[str, ...]] = ()
    import_columns: ClassVar[tuple[str, ...]] = ()  # the inputs that `prepare` applies to the features
    label_columns: ClassVar[tuple[str, ...]]
    score_column: ClassVar[str]
    summary_output: ClassVar[str | None] = None  # a bulky entry of `logits`, published on request
    width_option: ClassVar[str]
    cache_options: ClassVar[tuple[str, ...]] = ()  # options that change what the cache holds
    shape_options: ClassVar[tuple[str, ...]] = ()  # options that a challenger must share with the champion
    inherited_options: ClassVar[tuple[str, ...]] = ()
    loss_weights: ClassVar[tuple[float, ...]] = (1.0,)
    gate_metric: ClassVar[str]
    learning_rate: ClassVar[float] = 1e-3
    allows_bf16: ClassVar[bool] = False

    @property
    def width(self) -> int | None:
        width: int | None = getattr(self, self.width_option)
        return width

    def updated(self, **options: Any) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | options)

    def with_width(self, width: int) -> Self:
        return self.updated(**{self.width_option: width})

    def inherited(self) -> dict[str, Any]:
        """The options that a retrained model takes from this one."""
        return {name: getattr(self, name) for name in self.inherited_options if getattr(self, name) is not None}

    def key_columns(self, present: Sequence[str]) -> list[str]:
        return [self.id_column, *(name for name in present if name == self.date_column)]

    def decode(self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None = None) -> Rows:
        """Check raw rows and put them in the form that the cache stores and the head takes."""
        keys = self.key_columns(table.column_names)
        problems = Problems(len(table))
        for name in keys:
            if pa.types.is_nested(table[name].type):
                raise ColumnError(
                    f"one row has several values of {name}; if the features are flat vectors, give --shape"
                )
            problems.add(is_missing(column_of(table, name)), f"null {name}")
        problems.add(
            sequences.lengths == 0,
            f"wrong shape: {column} is empty, cut short or not {sequences.width} wide throughout",
        )
        table, features = self.prepare(table, column, sequences, dtype, problems)
        finite = finite_vectors(features).all(tuple(range(1, features.ndim - 1)))
        problems.add(~finite, f"NaN or Inf in {column}" + (f", or too large for {dtype}" if dtype else ""))
        if problems.ok.all():
            return Rows(table, features)
        return Rows(table.filter(problems.ok), features[problems.ok], reject(table, keys, problems))

    @abstractmethod
    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor]:
        """The head's own row checks and reductions. What the head ignores must come out finite."""

    def inputs(self, table: pa.Table) -> Arrays:
        """What the head needs of prepared rows besides their features."""
        return {}

    def join_labels(self, labels: pa.Table) -> tuple[str, ...] | None:
        """For a label table not keyed as the rows are: its id column, and the rows' column to match it."""
        return None

    def attach_labels(self, table: pa.Table, labels: pa.Table) -> pa.Table:
        """Replace the rows' labels by those of `labels`, which is in the same order."""
        table = table.drop_columns([name for name in self.label_columns if name in table.column_names])
        for name in self.label_columns:
            if name in labels.column_names:
                table = table.append_column(name, labels[name])
        return table

    @abstractmethod
    def targets(self, table: pa.Table, problems: Problems) -> Targets: ...

    @abstractmethod
    def class_names(self) -> Sequence[str]: ...

    @abstractmethod
    def class_of(self, targets: Arrays) -> Array:
        """Each row's index into `class_names`, for label balance and class weights."""

    def label_balance(self, table: pa.Table) -> dict[str, int]:
        """How many rows have each label. Rows without one are left out."""
        problems = Problems(len(table))
        found = self.targets(table, problems)
        classes = self.class_of(found.arrays)[found.labelled & problems.ok]
        counts = dict(
            zip(self.class_names(), np.bincount(classes, minlength=len(self.class_names())).tolist(), strict=True)
        )
        return counts | ({} if problems.ok.all() else {"(malformed)": int((~problems.ok).sum())})

    @abstractmethod
    def build(self) -> nn.Module: ...

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> dict[str, Any]:
        """The options that the shapes of a state dict settle. Raises KeyError for another head's weights."""
        return {}

    def assumptions(self) -> list[str]:
        """Options that affect scores, that weights don't reveal, and that were left at their defaults."""
        return [
            f"head.{name}={getattr(self, name)}" for name in self.cache_options if name not in self.model_fields_set
        ]

    @abstractmethod
    def logits(self, head: Any, features: Tensor, inputs: Tensors) -> dict[str, Tensor]: ...

    @abstractmethod
    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        """[B, terms]. A batch's loss is the sum over terms of weight * sum(loss_sums) / sum(loss_counts)."""

    def loss_counts(self, targets: Tensors) -> Tensor:
        return torch.ones(len(next(iter(targets.values()))), 1)

    def review(self, train: Arrays, val: Arrays) -> list[str]:
        """Before training: warnings about these targets. Raises ColumnError if they can't give a usable model."""
        present = set(np.unique(self.class_of(train)).tolist())
        return [f"no training row is {name}" for index, name in enumerate(self.class_names()) if index not in present]

    def calibrated(self, logits: Tensors, targets: Arrays) -> Self:
        """This spec with whatever it fits on validation rows."""
        return self

    @abstractmethod
    def verdicts(self, logits: Tensors) -> dict[str, pa.Array]:
        """`score_column` and `band`."""

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        return self.verdicts(logits)

    def typical_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        """One vector [B, D] to stand for each row in drift checks."""
        return features.float()

    @abstractmethod
    def assess(
        self, scores: pa.Table, targets: Arrays, resamples: "Resamples", options: "MetricOptions"
    ) -> "Assessment": ...


def is_missing(column: pa.Array) -> Array:
    """Null, NaN or blank text."""
    missing = pc.is_null(column, nan_is_null=True)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        missing = pc.or_kleene(missing, pc.equal(pc.utf8_trim_whitespace(column), ""))
    result: Array = missing.to_numpy(zero_copy_only=False)
    return result


def class_indexes(table: pa.Table, name: str, classes: Sequence[str], problems: Problems) -> Array:
    """Labels, given by name in any letter case or by index, as indexes: -1 where there is none."""
    try:
        labels = column_of(table, name)
        encoded = pc.if_else(is_missing(labels), None, labels.cast(pa.string())).dictionary_encode()
    except pa.ArrowException as error:
        raise ColumnError(f"{name} holds {table[name].type}; expected a class name or index") from error
    known = {spelling: index for index in range(len(classes)) for spelling in (f"{index}", f"{index}.0")}
    if len(classes) == 2:
        known |= {"false": 0, "true": 1}
    if any(label.isdigit() for label in classes):
        known = {}  # with classes named 1 and 2, the label 1 is a name and 0 is a mistake
    known |= {label.casefold(): index for index, label in enumerate(classes)}
    spellings = encoded.dictionary.to_pylist()
    codes = encoded.indices.fill_null(len(spellings)).to_numpy()
    lookup = np.array([known.get(text.strip().casefold(), -2) for text in spellings] + [-1])
    hint = f"(the classes are {', '.join(classes)})"
    for code in np.flatnonzero(lookup == -2)[:20]:
        problems.add(codes == code, f"unknown {name} {spellings[code]!r} {hint}")
    problems.add(lookup[codes] == -2, f"unknown {name} {hint}")
    indexes: Array = lookup[codes].clip(min=-1)
    return indexes
