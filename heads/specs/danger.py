"""Columns, checks, targets and outputs of the danger head."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, model_validator
from torch import Tensor

from heads import danger
from heads.rows import Array, Arrays, ColumnError, Problems
from heads.sequences import Sequences, column_of, list_lengths, per_frame, tensor_to_lists, to_lists
from heads.specs.base import BAND, HeadSpec, Targets, Tensors, class_indexes

if TYPE_CHECKING:
    from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples

BANDS = ("silent", "observe", "alert")
VALID = "valid_frames"
EVENT_TIME = "time_of_event"
MAX_FRAMES = 4096


class DangerSpec(HeadSpec):
    kind = "danger"
    id_column = "clip_id"
    group_column = "video_id"
    feature_columns: ClassVar[Mapping[str, int]] = {"belief_content": 2}
    input_columns = (VALID, "frame_time")
    import_columns = (VALID,)
    label_columns = ("tta", "danger", "hazard", EVENT_TIME)
    score_column = "danger"
    summary_output = "perception_summary"
    width_option = "in_dim"
    shape_options = ("in_dim", "n_hazards")
    inherited_options = ("hidden", "k_queries", "n_hazards", "alert_lead", "observe_false_alarms", "alert_false_alarms")
    loss_weights = (1.0, danger.CLIP_WEIGHT, danger.HAZARD_WEIGHT)
    gate_metric = "average_precision"
    learning_rate = 3e-4
    allows_bf16 = True

    in_dim: int | None = Field(None, gt=0)
    hidden: int = Field(512, gt=0, multiple_of=danger.ATTENTION_HEADS)
    k_queries: int = Field(4, gt=0)
    dropout: float = Field(0.2, ge=0, lt=1)
    n_hazards: int = Field(0, ge=0)
    alert_lead: float = Field(2.0, gt=0, le=danger.HORIZON_SECONDS)
    observe_from: float = Field(0.1, ge=0)
    alert_from: float = Field(0.5, ge=0)
    observe_false_alarms: float | None = Field(None, gt=0, lt=1)
    alert_false_alarms: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="after")
    def _bands_are_ordered(self) -> Self:
        if self.observe_from > self.alert_from:
            raise ValueError("observe_from must not be above alert_from")
        if (self.observe_false_alarms or 1) < (self.alert_false_alarms or 0):
            raise ValueError("observe_false_alarms must not be below alert_false_alarms")
        return self

    def inherited(self) -> dict[str, Any]:
        """Fitted cut-offs are fitted again; given ones carry over."""
        usual = DangerSpec()
        observe = usual.observe_from if self.observe_false_alarms else self.observe_from
        alert = max(usual.alert_from, observe) if self.alert_false_alarms else self.alert_from
        return super().inherited() | {"observe_from": min(observe, alert), "alert_from": alert}

    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Tensor]:
        problems.add(sequences.lengths > MAX_FRAMES, f"wrong shape: more than {MAX_FRAMES} frames")
        lengths = sequences.lengths.clip(max=MAX_FRAMES)
        frames = sequences.padded(lengths)[:, :MAX_FRAMES]
        valid = np.arange(frames.shape[1]) < lengths[:, None]
        if VALID in table.column_names:
            mask, present = per_frame(table, VALID, lengths, problems)
            given = valid & present[:, None]
            problems.add((given & (mask != 0) & (mask != 1)).any(1), f"{VALID} is not all true or false")
            valid &= ~given | (mask == 1)
            table = table.drop_columns(VALID)
        problems.add(~valid.any(1), "no valid frame")
        frames = frames.to(dtype or frames.dtype)
        if not valid.all():
            frames = frames.clone()
            frames[torch.from_numpy(~valid)] = 0
        return table.append_column(VALID, to_lists(valid, lengths)), frames

    def inputs(self, table: pa.Table) -> Arrays:
        mask, _ = per_frame(table, VALID, _frame_counts(table), Problems(len(table)))
        return {VALID: mask == 1}

    def join_labels(self, labels: pa.Table) -> tuple[str, ...] | None:
        if EVENT_TIME not in labels.column_names or self.id_column in labels.column_names:
            return None
        return ("video_id" if "video_id" in labels.column_names else "id", "video_id")

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        names, lengths, valid = table.column_names, _frame_counts(table), self.inputs(table)[VALID]
        tta, labelled = np.full(valid.shape, np.nan), np.zeros(len(table), dtype=bool)
        if "tta" in names:
            tta, labelled = per_frame(table, "tta", lengths, problems)
            # A null list means no event, unless the file has a second place where the label could be.
            labelled = labelled | ("danger" not in names)
        elif EVENT_TIME in names:
            tta, labelled = _time_to_event(table, lengths, valid, problems), ~labelled
        tta = np.where(labelled[:, None], np.where(np.isfinite(tta), tta, np.inf), np.nan).astype(np.float32)
        target = danger.danger_targets(torch.from_numpy(tta), self.alert_lead).numpy()
        if "danger" in names:
            given, present = per_frame(table, "danger", lengths, problems)
            used = present & ~labelled
            problems.add(used & (valid & ~((given >= 0) & (given <= 1))).any(1), "danger is not within [0, 1]")
            target[used], labelled = given[used], labelled | used
        hazard = np.full(len(table), danger.NO_HAZARD)
        if self.n_hazards and "hazard" in names:
            hazard = class_indexes(table, "hazard", [str(kind) for kind in range(self.n_hazards)], problems)
        return Targets({VALID: valid, "danger": np.where(valid, target, 0), "tta": tta, "hazard": hazard}, labelled)

    def class_names(self) -> Sequence[str]:
        return ("calm", "dangerous")

    def class_of(self, targets: Arrays) -> Array:
        dangerous: Array = (targets["danger"].max(1) >= 0.5).astype(np.int64)
        return dangerous

    def build(self) -> danger.DangerHead:
        return danger.DangerHead(self.in_dim or 0, self.hidden, self.k_queries, self.dropout, self.n_hazards)

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> dict[str, Any]:
        hidden, in_dim = weights["pma.in_proj.weight"].shape
        hazards = len(weights.get("hazard_head.3.bias", ()))
        return {"in_dim": in_dim, "hidden": hidden, "k_queries": len(weights["pma.queries"]), "n_hazards": hazards}

    def assumptions(self) -> list[str]:
        unset = [name for name in ("alert_lead", "observe_from", "alert_from") if name not in self.model_fields_set]
        return [f"head.{name}={getattr(self, name)}" for name in unset]

    def logits(self, head: danger.DangerHead, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        return head.logits(features[:, : inputs[VALID].shape[1]], inputs[VALID])

    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        return danger.loss_sums(logits, targets["danger"], targets[VALID], targets["hazard"])

    def loss_counts(self, targets: Tensors) -> Tensor:
        return danger.loss_counts(targets[VALID], targets["hazard"])

    def review(self, train: Arrays, val: Arrays) -> list[str]:
        calm = int((self.class_of(val) == 0).sum())
        for rate in filter(None, (self.alert_false_alarms, self.observe_false_alarms)):
            if calm * rate < 1:
                raise ColumnError(f"{calm} calm validation clips are too few to fit a false-alarm rate of {rate}")
        unlabelled = self.n_hazards and (train["hazard"] == danger.NO_HAZARD).all()
        return super().review(train, val) + (["no training row has a hazard label"] if unlabelled else [])

    def calibrated(self, logits: Tensors, targets: Arrays) -> Self:
        """Put each cut-off that has a false-alarm rate just above that share of the calm clips."""
        calm = logits["clip_logit"].sigmoid().numpy()[self.class_of(targets) == 0]

        def cut_off(rate: float | None, otherwise: float) -> float:
            if rate is None:
                return otherwise
            return float(np.nextafter(np.sort(calm)[-1 - int(len(calm) * rate)], np.float32(2)))

        alert = cut_off(self.alert_false_alarms, self.alert_from)
        observe = cut_off(self.observe_false_alarms, min(self.observe_from, alert))
        return self.updated(observe_from=observe, alert_from=max(alert, observe))

    def verdicts(self, logits: Tensors) -> dict[str, pa.Array]:
        clip = logits["clip_logit"].sigmoid().numpy()
        band = np.searchsorted([self.observe_from, self.alert_from], clip, side="right")
        return {"danger": pa.array(clip), BAND: pa.array(BANDS).take(band)}

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        frames = logits["per_frame_logits"].sigmoid().numpy()
        columns = self.verdicts(logits)
        columns["frame_danger"] = to_lists(frames, _frame_counts(table), self.inputs(table)[VALID])
        if "hazard_logits" in logits:
            chances = logits["hazard_logits"].softmax(-1).numpy()
            columns |= {"hazard": pa.array(chances.argmax(1)), "hazard_probabilities": tensor_to_lists(chances)}
        return columns

    def typical_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        return features[torch.arange(len(features)), inputs[VALID].int().argmax(1)].float()

    def assess(
        self, scores: pa.Table, targets: Arrays, resamples: "Resamples", options: "MetricOptions"
    ) -> "Assessment":
        from heads.metrics.danger import assess  # scoring must not pay for importing scikit-learn

        return assess(scores, targets, self.class_of(targets) == 1, resamples, options)


def _frame_counts(table: pa.Table) -> Array:
    return list_lengths(column_of(table, VALID), VALID)


def _time_to_event(table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> Array:
    if "frame_time" not in table.column_names:
        raise ColumnError(f"{EVENT_TIME} needs a frame_time column in the clips: each frame's time in seconds")
    times, _ = per_frame(table, "frame_time", lengths, problems)
    problems.add((valid & ~np.isfinite(times)).any(1), "frame_time is missing for a valid frame")
    try:
        event = column_of(table, EVENT_TIME).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise ColumnError(f"{EVENT_TIME} must be in seconds, or empty for no event. {error}") from error
    # Rounded, so that fp32 frame times put the event's own frame at zero and not a hair before it.
    seconds: Array = (event[:, None] - times).round(4)
    return seconds
