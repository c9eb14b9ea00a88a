"""Columns, checks, targets and outputs of the danger head."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, model_validator
from torch import Tensor

from heads import danger
from heads.labels import class_indexes
from heads.ragged import any_by_row, by_row, count_by_row, padded, real_frames
from heads.rows import Array, Arrays, ColumnError, Problems, RowSummary
from heads.sequences import Sequences, column_of, list_lengths, per_frame, tensor_to_lists, to_lists
from heads.specs.base import BAND, MAX_CLASSES, MAX_WIDTH, HeadSpec, Tensors
from heads.targets import Targets

if TYPE_CHECKING:
    from heads.metrics.bootstrap import Assessment, MetricOptions, Resamples

BANDS = ("silent", "observe", "alert")
VALID = "valid_frames"
EVENT_TIME = "time_of_event"
MAX_FRAMES = 4096
CUT_VIDEOS = "cut a whole video into clips, and give each a clip_id"


class DangerSpec(HeadSpec):
    kind = "danger"
    id_column = "clip_id"
    group_column = "video_id"
    feature_columns: ClassVar[Mapping[str, int]] = {"belief_content": 2}
    input_columns = (VALID, "frame_time")
    import_columns = (VALID,)
    label_columns = ("tta", "danger", "hazard", EVENT_TIME)
    numbered_columns = ("hazard",)
    score_column = "danger"
    summary_output = "perception_summary"
    frame_output = "per_frame_logits"
    width_option = "in_dim"
    shape_options = ("in_dim", "n_hazards")
    inherited_options = ("hidden", "k_queries", "n_hazards", "alert_lead", "observe_false_alarms", "alert_false_alarms")
    loss_weights = (1.0, danger.CLIP_WEIGHT, danger.HAZARD_WEIGHT)
    gate_metric = "average_precision"
    metric_names = (
        *("auroc", "average_precision", "frame_auroc", "frame_average_precision", "clip_error", "frame_error"),
        *("hazard_accuracy", "average_precision_0.5s", "average_precision_1.0s", "average_precision_1.5s"),
        *("recall", "lead_time"),
    )
    learning_rate = 3e-4
    allows_bf16 = True

    in_dim: int | None = Field(None, gt=0, le=MAX_WIDTH)
    hidden: int = Field(512, gt=0, le=MAX_WIDTH, multiple_of=danger.ATTENTION_HEADS)
    k_queries: int = Field(4, gt=0, le=MAX_FRAMES)
    dropout: float = Field(0.2, ge=0, lt=1)
    n_hazards: int = Field(0, ge=0, le=MAX_CLASSES)
    max_frames: int | None = Field(None, gt=0)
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
    ) -> tuple[pa.Table, Sequences]:
        lengths = sequences.lengths
        problems.add(lengths > MAX_FRAMES, f"wrong shape: more than {MAX_FRAMES} frames; {CUT_VIDEOS}")
        valid = np.ones(lengths.sum(), bool)
        if VALID in table.column_names:
            mask, present = per_frame(table, VALID, lengths, problems)
            given = np.repeat(present, lengths)
            problems.add(any_by_row(given & (mask != 0) & (mask != 1), lengths), f"{VALID} is not all true or false")
            valid = ~given | (mask == 1)
            table = table.drop_columns(VALID)
        problems.add(~any_by_row(valid, lengths), "no valid frame")
        frames = sequences.values.to(dtype or sequences.values.dtype, copy=not valid.all())
        if not valid.all():
            frames[torch.from_numpy(~valid)] = 0
        return table.append_column(VALID, to_lists(valid, lengths)), Sequences(frames, lengths)

    def check_prepared(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        if self.max_frames:
            problems.add(
                self._valid_counts(table) > self.max_frames,
                f"too long: this model takes clips of up to {self.max_frames} frames (head.max_frames); {CUT_VIDEOS}",
            )

    def summarise(self, table: pa.Table, inputs_given: Mapping[str, bool]) -> RowSummary:
        lengths = frozenset(np.unique(self.frame_counts(table)).tolist())
        return RowSummary(inputs_given, lengths, int(self._valid_counts(table).max(initial=0)))

    def limits(self, seen: Sequence[RowSummary]) -> dict[str, Any]:
        """Where clips vary in length, tomorrow's longest may well be longer than today's."""
        lengths = {length for batch in seen for length in batch.lengths}
        longest = max((batch.most_valid_frames for batch in seen), default=0) * 3 // 2
        return {"max_frames": min(longest, *lengths) if len(lengths) == 1 else longest or None}

    def frame_counts(self, table: pa.Table) -> Array:
        return list_lengths(column_of(table, VALID), VALID)

    def _valid_counts(self, table: pa.Table) -> Array:
        return count_by_row(_valid(table), self.frame_counts(table))

    def inputs(self, table: pa.Table) -> Arrays:
        return {VALID: padded(_valid(table), self.frame_counts(table))}

    def inputs_evident(self, table: pa.Table) -> dict[str, bool]:
        return {} if _valid(table).all() else {VALID: True}

    def has_label(self, table: pa.Table) -> Array:
        return super().has_label(table) | (_null_is_no_event(table) or EVENT_TIME in table.column_names)

    def join_labels(self, labels: pa.Table) -> tuple[str, ...] | None:
        if EVENT_TIME not in labels.column_names or self.id_column in labels.column_names:
            return None
        return ("video_id" if "video_id" in labels.column_names else "id", "video_id")

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        names, lengths, valid = table.column_names, self.frame_counts(table), _valid(table)
        tta, labelled = np.full(len(valid), np.nan), np.zeros(len(table), dtype=bool)
        if "tta" in names:
            tta, labelled = per_frame(table, "tta", lengths, problems)
            labelled = labelled | _null_is_no_event(table)
        elif EVENT_TIME in names:
            tta, labelled = _time_to_event(table, lengths, valid, problems), ~labelled
        tta = np.where(np.isfinite(tta), tta, np.inf).astype(np.float32)
        # Seconds from a clip's last frame to the event: infinite with no event, NaN without such a label.
        last_tta = np.where(labelled, by_row(np.minimum, np.where(valid, tta, np.inf), lengths, np.inf), np.nan)
        target = danger.danger_targets(torch.from_numpy(tta), self.alert_lead).numpy()
        if "danger" in names:
            given, present = per_frame(table, "danger", lengths, problems)
            used = np.repeat(present & ~labelled, lengths)
            outside = used & valid & ~((given >= 0) & (given <= 1))
            problems.add(any_by_row(outside, lengths), "danger is not within [0, 1]")
            target[used], labelled = given[used], labelled | present
        target = np.where(valid, target, 0)
        hazard = np.full(len(table), danger.NO_HAZARD)
        if self.n_hazards and "hazard" in names:
            hazard = class_indexes(table, "hazard", [str(kind) for kind in range(self.n_hazards)], problems)
        clips = {"clip_danger": by_row(np.maximum, target, lengths, 0), "last_tta": last_tta, "hazard": hazard}
        return Targets(clips, labelled, {VALID: valid, "danger": target}, lengths)

    def class_names(self) -> Sequence[str]:
        return ("calm", "dangerous")

    def class_of(self, targets: Targets) -> Array:
        dangerous: Array = (targets["clip_danger"] >= 0.5).astype(np.int64)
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
        any_length = [] if self.max_frames else [f"head.max_frames={MAX_FRAMES}"]
        return [f"head.{name}={getattr(self, name)}" for name in unset] + any_length

    def logits(self, head: danger.DangerHead, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        return head.logits(features, inputs[VALID])

    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        return danger.loss_sums(logits, targets["danger"], targets[VALID], targets["hazard"])

    def loss_counts(self, targets: Targets) -> Array:
        frames = count_by_row(targets.frames[VALID], targets.lengths)
        return danger.loss_counts(torch.from_numpy(frames), torch.from_numpy(targets["hazard"])).numpy()

    def review(self, train: Targets, val: Targets) -> list[str]:
        calm = int((self.class_of(val) == 0).sum())
        for rate in filter(None, (self.alert_false_alarms, self.observe_false_alarms)):
            if calm * rate < 1:
                raise ColumnError(f"{calm} calm validation clips are too few to fit a false-alarm rate of {rate}")
        unlabelled = self.n_hazards and (train["hazard"] == danger.NO_HAZARD).all()
        return super().review(train, val) + (["no training row has a hazard label"] if unlabelled else [])

    def calibrated(self, logits: Tensors, targets: Targets) -> Self:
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
        frames, lengths = logits["per_frame_logits"].sigmoid().numpy(), self.frame_counts(table)
        inside = real_frames(lengths, frames.shape[1])
        columns = self.verdicts(logits)
        columns["frame_danger"] = to_lists(frames[inside], lengths, _valid(table))
        if "hazard_logits" in logits:
            chances = logits["hazard_logits"].softmax(-1).numpy()
            columns |= {"hazard": pa.array(chances.argmax(1)), "hazard_probabilities": tensor_to_lists(chances)}
        return columns

    def typical_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        return features[torch.arange(len(features)), inputs[VALID].int().argmax(1)].float()

    def assess(
        self, scores: pa.Table, targets: Targets, resamples: "Resamples", options: "MetricOptions"
    ) -> "Assessment":
        from heads.metrics.danger import assess  # scoring must not pay for importing scikit-learn

        return assess(scores, targets, self.class_of(targets) == 1, resamples, options)


def _valid(table: pa.Table) -> Array:
    """For every frame of prepared rows, end to end."""
    flags: Array = column_of(table, VALID).flatten().to_numpy(zero_copy_only=False)
    return flags


def _null_is_no_event(table: pa.Table) -> bool:
    """Unless the file has a second place where the label could be."""
    return "tta" in table.column_names and "danger" not in table.column_names


def _time_to_event(table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> Array:
    if "frame_time" not in table.column_names:
        raise ColumnError(f"{EVENT_TIME} needs a frame_time column in the clips: each frame's time in seconds")
    times, _ = per_frame(table, "frame_time", lengths, problems)
    problems.add(any_by_row(valid & ~np.isfinite(times), lengths), "frame_time is missing for a valid frame")
    try:
        event = column_of(table, EVENT_TIME).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise ColumnError(f"{EVENT_TIME} must be in seconds, or empty for no event. {error}") from error
    before_the_video = (event < 0) & ~any_by_row(valid & (times < 0), lengths)
    problems.add(before_the_video, f"{EVENT_TIME} is negative; leave it empty for no event")
    # Rounded, so that fp32 frame times put the event's own frame at zero and not a hair before it.
    seconds: Array = (np.repeat(event, lengths) - times).round(4)
    return seconds
