"""Columns, checks, targets and outputs of the probability head."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from heads.labels import class_indexes
from heads.probability import ProbabilityHead, ProbabilityHeadConfig, mean_of_first
from heads.ragged import is_uniform, positions, starts_of
from heads.rows import Array, ColumnError, Problems, RowSummary
from heads.sequences import Sequences, column_of, is_missing, value_counts
from heads.specs.base import BAND, MAX_CLASSES, MAX_WIDTH, HeadSpec, Names, Tensors
from heads.targets import Targets

if TYPE_CHECKING:
    from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples

DEFAULTS = ProbabilityHeadConfig()
DISPUTE_CLASSES = ("unlikely", "ambiguous", "likely")
# Wide enough for any trained head, yet a separable validation set can't drive probabilities to 0 and 1.
TEMPERATURE_RANGE = (0.25, 16.0)
NULL_LENGTHS = "null tx_length"  # among the inputs given, where some rows were pooled without one


class ProbabilitySpec(HeadSpec):
    kind = "probability"
    id_column = "customer_id"
    date_column = "as_of"
    feature_columns: ClassVar[Mapping[str, int]] = {"hidden_states": 2, "pooled": 1}
    input_columns = ("tx_length",)
    import_columns = input_columns
    label_columns = ("label",)
    score_column = "score"
    width_option = "hidden_dim"
    cache_options = ("num_tx_positions",)
    shape_options = ("hidden_dim", "num_tx_positions", "class_list", "headline_class")
    inherited_options = ("name", "num_tx_positions", "mlp_hidden", "num_classes", "classes", "headline")
    gate_metric = "log_loss"
    metric_names = (
        *("auroc", "average_precision", "recall_at_5pct_fpr", "precision_at_k"),
        *("log_loss", "brier", "calibration_error", "accuracy"),
    )

    name: str = DEFAULTS.name
    hidden_dim: int | None = Field(None, gt=0, le=MAX_WIDTH)
    num_tx_positions: int = Field(DEFAULTS.num_tx_positions, gt=0, le=MAX_WIDTH)
    mlp_hidden: int = Field(DEFAULTS.mlp_hidden, gt=0, le=MAX_WIDTH)
    dropout: float = Field(DEFAULTS.dropout, ge=0, lt=1)
    num_classes: int | None = Field(None, ge=2, le=MAX_CLASSES)
    classes: Names | None = Field(None, min_length=2, max_length=MAX_CLASSES)
    headline: str | None = None
    temperature: float | None = Field(None, gt=0)
    allow_null_tx_length: bool = False

    @model_validator(mode="after")
    def _classes_agree(self) -> Self:
        classes = self.class_list
        if self.num_classes not in (None, len(classes)):
            raise ValueError(f"classes names {len(classes)} classes, but the head has {self.num_classes}")
        if len({name.casefold() for name in classes}) < len(classes):
            raise ValueError("classes must differ in more than letter case")
        if self.headline_class not in classes:
            raise ValueError(f"headline must be one of the classes: {', '.join(classes)}")
        return self

    @property
    def class_list(self) -> tuple[str, ...]:
        if self.classes is None and self.num_classes not in (None, len(DISPUTE_CLASSES)):
            return tuple(f"class_{index}" for index in range(self.num_classes or 0))
        return self.classes or DISPUTE_CLASSES

    @property
    def headline_class(self) -> str:
        return self.headline or self.class_list[-1]

    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor]:
        """Pool once. The result is fp32 whatever `dtype` asks: it is small, and the head computes in fp32."""
        if column == "pooled":
            problems.add(sequences.lengths > 1, "wrong shape: pooled must be one vector a row")
            return table, sequences.first(np.ones_like(sequences.lengths)).padded()[:, 0].float()
        limit, given = self.num_tx_positions, np.full(len(table), np.nan)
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
        return table, _pooled(sequences, np.where(problems.ok, counts, sequences.lengths > 0).astype(np.int64))

    def inputs_given(self, column: str, table: pa.Table) -> dict[str, bool]:
        """Rows that are pooled already need no tx_length."""
        if "tx_length" not in table.column_names:
            return {} if column == "pooled" else {"tx_length": False}
        has_nulls = column != "pooled" and bool(is_missing(column_of(table, "tx_length")).any())
        return {"tx_length": True} | ({NULL_LENGTHS: True} if has_nulls else {})

    def check_prepared(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        if NULL_LENGTHS in inputs_given and "tx_length" in self.trained_with and not self.allow_null_tx_length:
            problems.add(is_missing(column_of(table, "tx_length")), "null tx_length, which no training row had")

    def limits(self, seen: Sequence[RowSummary]) -> dict[str, Any]:
        return {"allow_null_tx_length": any(NULL_LENGTHS in batch.inputs_given for batch in seen)}

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        labels = np.full(len(table), -1)
        if "label" in table.column_names:
            labels = class_indexes(
                table, "label", self.class_list, problems, self.class_list.index(self.headline_class)
            )
        return Targets({"label": labels}, labels >= 0)

    def class_names(self) -> Sequence[str]:
        return self.class_list

    def class_of(self, targets: Targets) -> Array:
        return targets["label"]

    def label_balance(self, table: pa.Table) -> dict[str, int]:
        """By the labels as written, since data alone doesn't say which surface's classes it has."""
        return value_counts(column_of(table, "label")) if "label" in table.column_names else {}

    def build(self) -> ProbabilityHead:
        sizes = (self.hidden_dim or 0, self.num_tx_positions, self.mlp_hidden, len(self.class_list))
        return ProbabilityHead(ProbabilityHeadConfig(self.name, *sizes, self.dropout))

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> dict[str, Any]:
        mlp_hidden, hidden_dim = weights["mlp.0.weight"].shape
        return {"hidden_dim": hidden_dim, "mlp_hidden": mlp_hidden, "num_classes": len(weights["mlp.3.bias"])}

    def assumptions(self) -> list[str]:
        assumed = [] if self.classes else [f"head.classes=[{', '.join(self.class_list)}]"]
        assumed += [] if self.headline else [f"head.headline={self.headline_class}"]
        return assumed + super().assumptions()

    def logits(self, head: ProbabilityHead, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        return {"logits": head(features)}

    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        return F.cross_entropy(logits["logits"], targets["label"], reduction="none")[:, None]

    def review(self, train: Targets, val: Targets) -> list[str]:
        if self.class_list.index(self.headline_class) not in train["label"]:
            raise ColumnError(
                f"no training row has the headline class, {self.headline_class}; if the classes are not "
                f"{', '.join(self.class_list)}, name them with --set head.classes=..."
            )
        return super().review(train, val)

    def calibrated(self, logits: Tensors, targets: Targets) -> Self:
        """Fit the temperature that minimises log loss, unless the user set one."""
        from scipy.optimize import minimize_scalar

        if self.temperature or not len(targets["label"]):
            return self
        raw, labels = logits["logits"].double(), torch.from_numpy(targets["label"])
        best = minimize_scalar(lambda t: float(F.cross_entropy(raw / t, labels)), bounds=TEMPERATURE_RANGE)
        return self.updated(temperature=float(best.x))

    def _chances(self, logits: Tensors) -> Array:
        return (logits["logits"] / (self.temperature or 1)).softmax(-1).numpy()

    def verdicts(self, logits: Tensors) -> dict[str, pa.Array]:
        chances = self._chances(logits)
        score = chances[:, self.class_list.index(self.headline_class)]
        return {"score": pa.array(score), BAND: pa.array(self.class_list).take(chances.argmax(1))}

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        by_class = zip(self.class_list, self._chances(logits).T, strict=True)
        return self.verdicts(logits) | {f"p_{name}": pa.array(chance) for name, chance in by_class}

    def assess(
        self, scores: pa.Table, targets: Targets, resamples: "Resamples", options: "MetricOptions"
    ) -> "Assessment":
        from heads.metrics.probability import assess  # scoring must not pay for importing scikit-learn

        chances = np.stack([scores[f"p_{name}"].to_numpy() for name in self.class_list], axis=1)
        return assess(chances, targets["label"], self.class_list, self.headline_class, resamples, options)


def _pooled(sequences: Sequences, counts: Array) -> Tensor:
    """The mean of each row's first `counts` vectors, with no padding."""
    if is_uniform(sequences.lengths):
        return mean_of_first(sequences.padded(), torch.from_numpy(counts))
    wanted = torch.from_numpy(positions(starts_of(sequences.lengths), counts))
    return F.embedding_bag(wanted, sequences.values.float(), torch.from_numpy(starts_of(counts)), mode="mean")
