"""What the pipelines need to know about a head. An instance holds the head's options."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator
from torch import Tensor, nn

from heads.labels import class_indexes
from heads.ragged import any_by_row
from heads.rows import LABELLED, REASON, Array, Arrays, ColumnError, Problems, Rows, RowSummary
from heads.sequences import Sequences, column_of, finite_vectors, is_missing
from heads.targets import Targets

__all__ = ["BAND", "MAX_CLASSES", "MAX_WIDTH", "HeadSpec", "Names", "Targets", "Tensors", "class_indexes"]

if TYPE_CHECKING:
    from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples

Tensors = Mapping[str, Tensor]
BAND = "band"
MAX_WIDTH, MAX_CLASSES = 1 << 20, 1000


def _split_commas(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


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
    numbered_columns: ClassVar[tuple[str, ...]] = ()  # labels whose classes have no names here
    score_column: ClassVar[str]
    summary_output: ClassVar[str | None] = None  # a bulky entry of `logits`, published on request
    frame_output: ClassVar[str | None] = None  # an entry of `logits` that has a value a frame
    width_option: ClassVar[str]
    cache_options: ClassVar[tuple[str, ...]] = ()  # options that change what the cache holds
    shape_options: ClassVar[tuple[str, ...]] = ()  # options that a challenger must share with the champion
    inherited_options: ClassVar[tuple[str, ...]] = ()
    loss_weights: ClassVar[tuple[float, ...]] = (1.0,)
    gate_metric: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]] = ()  # all that `assess` may give, to catch a typo before scoring
    learning_rate: ClassVar[float] = 1e-3
    allows_bf16: ClassVar[bool] = False

    trained_with: Names = ()

    @field_validator("trained_with")
    @classmethod
    def _are_optional_inputs(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not set(names) <= set(cls.import_columns):
            raise ValueError(f"it can name only {', '.join(cls.import_columns) or 'nothing'}")
        return names

    @classmethod
    def cached_feature(cls) -> tuple[str, int]:
        """The name of the features that a cache stores, and the axes of one row of them."""
        return list(cls.feature_columns.items())[-1]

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

    def naming_columns(self, present: Sequence[str]) -> list[str]:
        """The key, and the group."""
        return [*self.key_columns(present), *(name for name in present if name == self.group_column)]

    def decode(
        self,
        table: pa.Table,
        column: str,
        sequences: Sequences,
        dtype: torch.dtype | None = None,
        problems: Problems | None = None,
    ) -> Iterator[Rows]:
        """Check raw rows and put them in the form that the cache stores and the head takes."""
        problems = problems or Problems(len(table))
        self.check_keys(table, problems)
        empty = f"wrong shape: {column} is empty, cut short or not {sequences.width} wide throughout"
        problems.add(sequences.lengths == 0, empty)
        given = self.inputs_given(column, table)
        table, features = self.prepare(table, column, sequences, dtype, problems)
        if isinstance(features, Tensor):
            features = Sequences.from_tensor(features)
        non_finite = any_by_row(~finite_vectors(features.values), features.lengths)
        problems.add(non_finite, f"NaN or Inf in {column}" + (f", or too large for {dtype}" if dtype else ""))
        return self.batches(table, features, given, problems)

    def batches(
        self, table: pa.Table, features: Sequences, inputs_given: Mapping[str, bool], problems: Problems
    ) -> Iterator[Rows]:
        """Prepared rows, in order, as batches for this model. There is one, unless lengths differ widely."""
        self.require_inputs(inputs_given)
        self.check_prepared(table, inputs_given, problems)
        if (rejected := self.rejected(table, problems)) is not None:
            table, features = table.filter(problems.ok), features.filter(problems.ok)
        if self.cached_feature()[1] == 1:
            yield Rows(table, features.values, rejected, None, inputs_given)
            return
        for rows, run in features.runs():
            yield Rows(table[rows], run.padded(), None if rows.start else rejected, run.lengths, inputs_given)

    def check_keys(self, table: pa.Table, problems: Problems) -> None:
        for name in self.key_columns(table.column_names):
            if pa.types.is_nested(table[name].type):
                raise ColumnError(
                    f"one row has several values of {name}; if the features are flat vectors, give --shape"
                )
            problems.add(is_missing(column_of(table, name)), f"null {name}")

    def rejected(self, table: pa.Table, problems: Problems) -> pa.Table | None:
        """The rows that have a problem, if any do: key, group, whether they had a label, and the reason."""
        if problems.ok.all():
            return None
        bad = table.filter(~problems.ok)
        named = bad.select(self.naming_columns(bad.column_names))
        return named.append_column(LABELLED, [self.has_label(bad)]).append_column(REASON, problems.reasons())

    def has_label(self, table: pa.Table) -> Array:
        """Whether each row has one, good or bad."""
        found = np.zeros(len(table), bool)
        for name in set(self.label_columns) & set(table.column_names):
            found |= ~is_missing(column_of(table, name))
        return found

    def inputs_given(self, column: str, table: pa.Table) -> dict[str, bool]:
        """Whether raw rows have each of the optional inputs that bear on their features, `column`."""
        return {
            name: name in table.column_names and table[name].null_count < len(table) for name in self.import_columns
        }

    def inputs_evident(self, table: pa.Table) -> dict[str, bool]:
        """`inputs_given` as far as prepared rows show it, for cache files that didn't record it."""
        return {name: True for name in self.import_columns if name in table.column_names}

    def require_inputs(self, inputs_given: Mapping[str, bool]) -> None:
        for name in self.trained_with:
            if inputs_given.get(name) is False:
                raise ColumnError(
                    f"the rows came without {name}, which this model was trained with, so padding would be scored; "
                    f"add it, or name yours with --column {name}=NAME (for a cache, when you import)"
                )

    @abstractmethod
    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor | Sequences]:
        """The head's own row checks and reductions. What the head ignores must come out finite."""

    def check_prepared(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        """Checks that depend on the model, and so are made on a cache's rows too."""

    def summarise(self, table: pa.Table, inputs_given: Mapping[str, bool]) -> RowSummary:
        """Of prepared rows that a model is trained on."""
        return RowSummary(inputs_given)

    def limits(self, seen: Sequence[RowSummary]) -> dict[str, Any]:
        """The options for `check_prepared` that suit a model trained on such rows."""
        return {}

    def having_seen(self, seen: Sequence[RowSummary]) -> Self:
        """This spec, set to refuse rows that are unlike its training rows. What the user set stays."""
        stated = {(name, given) for batch in seen for name, given in batch.inputs_given.items()}
        needed = [name for name in self.import_columns if (name, True) in stated]
        if "trained_with" not in self.model_fields_set and (mixed := [n for n in needed if (n, False) in stated]):
            raise ColumnError(
                f"only some of the rows came with {mixed[0]}, so the padding of the others may count as real; "
                f"add it, or name yours with --column {mixed[0]}=NAME (for a cache, when you import)"
            )
        found = {"trained_with": needed} | self.limits(seen)
        return self.updated(**{name: value for name, value in found.items() if name not in self.model_fields_set})

    def frame_counts(self, table: pa.Table) -> Array:
        """How many vectors the features of each prepared row have."""
        return np.ones(len(table), np.int64)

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
    def class_of(self, targets: Targets) -> Array:
        """Each row's index into `class_names`, for label balance and class weights."""

    def label_balance(self, table: pa.Table) -> dict[str, int]:
        """How many rows have each label. Rows without one are left out."""
        problems = Problems(len(table))
        found = self.targets(table, problems)
        classes = self.class_of(found)[found.labelled & problems.ok]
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

    def loss_counts(self, targets: Targets) -> Array:
        return np.ones((len(targets), 1), np.float32)

    def review(self, train: Targets, val: Targets) -> list[str]:
        """Before training: warnings about these targets. Raises ColumnError if they can't give a usable model."""
        present = set(np.unique(self.class_of(train)).tolist())
        return [f"no training row is {name}" for index, name in enumerate(self.class_names()) if index not in present]

    def calibrated(self, logits: Tensors, targets: Targets) -> Self:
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
        self, scores: pa.Table, targets: Targets, resamples: "Resamples", options: "MetricOptions"
    ) -> "Assessment": ...
