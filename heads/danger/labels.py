"""Times to an accident, danger by frame and hazards, as the danger head's targets."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from heads.danger.inputs import VALID, clip_lengths, valid_flags
from heads.danger.loss import NO_HAZARD, danger_targets
from heads.danger.settings import DangerOptions
from heads.rows import Array, ColumnError, Problems
from heads.rows.labels import class_indexes
from heads.rows.ragged import any_by_row, by_row
from heads.rows.sequences import column_of, per_frame
from heads.rows.targets import Targets
from heads.spec import Labels
from heads.spec.labels import JoinColumns

EVENT_TIME = "time_of_event"


def is_dangerous(targets: Targets) -> Array:
    dangerous: Array = targets["clip_danger"] >= 0.5
    return dangerous


class DangerLabels(Labels):
    options: DangerOptions

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        lengths, valid = clip_lengths(table), valid_flags(table)
        tta, labelled = _times_to_accident(table, lengths, valid, problems)
        # Seconds from a clip's last frame to the event: infinite with no event, NaN without such a label.
        soonest = by_row(np.minimum, np.where(valid, tta, np.inf), lengths, np.inf)
        last_tta = np.where(labelled, soonest, np.nan)
        target = danger_targets(torch.from_numpy(tta), self.options.alert_lead).numpy()
        if "danger" in table.column_names:
            given, present = per_frame(table, "danger", lengths, problems)
            used = np.repeat(present & ~labelled, lengths)
            outside = used & valid & ~((given >= 0) & (given <= 1))
            problems.add(any_by_row(outside, lengths), "danger is not within [0, 1]")
            target[used] = given[used]
            labelled = labelled | present
        target = np.where(valid, target, 0)
        clips = {
            "clip_danger": by_row(np.maximum, target, lengths, 0),
            "last_tta": last_tta,
            "hazard": self._hazards(table, problems),
        }
        return Targets(clips, labelled, {VALID: valid, "danger": target}, lengths)

    def _hazards(self, table: pa.Table, problems: Problems) -> Array:
        if not self.options.n_hazards or "hazard" not in table.column_names:
            return np.full(len(table), NO_HAZARD)
        return class_indexes(table, "hazard", [str(kind) for kind in range(self.options.n_hazards)], problems)

    def class_names(self) -> Sequence[str]:
        return ("calm", "dangerous")

    def class_of(self, targets: Targets) -> Array:
        return is_dangerous(targets).astype(np.int64)

    def present(self, table: pa.Table) -> Array:
        if _null_is_no_event(table) or EVENT_TIME in table.column_names:
            return np.ones(len(table), bool)
        return super().present(table)

    def join_columns(self, labels: pa.Table) -> JoinColumns:
        """A table of events has a row for each video."""
        names = labels.column_names
        if EVENT_TIME in names and self.columns.id not in names:
            return JoinColumns(in_labels="video_id" if "video_id" in names else "id", in_rows="video_id")
        return super().join_columns(labels)

    def review(self, train: Targets, val: Targets) -> list[str]:
        calm = int((~is_dangerous(val)).sum())
        for rate in (self.options.alert_false_alarms, self.options.observe_false_alarms):
            if rate and calm * rate < 1:
                raise ColumnError(f"{calm} calm validation clips are too few to fit a false-alarm rate of {rate}")
        warnings = super().review(train, val)
        if self.options.n_hazards and (train["hazard"] == NO_HAZARD).all():
            warnings.append("no training row has a hazard label")
        return warnings


def _times_to_accident(table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> tuple[Array, Array]:
    """Seconds for each frame, infinite with no event; and which clips have such a label."""
    if "tta" in table.column_names:
        tta, present = per_frame(table, "tta", lengths, problems)
        labelled = present | _null_is_no_event(table)
    elif EVENT_TIME in table.column_names:
        tta, labelled = _time_to_event(table, lengths, valid, problems), np.ones(len(table), bool)
    else:
        tta, labelled = np.full(len(valid), np.inf), np.zeros(len(table), bool)
    return np.where(np.isfinite(tta), tta, np.inf).astype(np.float32), labelled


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
