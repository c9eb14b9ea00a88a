"""Times to an accident, danger by frame and hazards, as the danger head's targets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from heads.danger.events import DIGITS, EVENT_END, EVENT_TIME, Timing, shared_values
from heads.danger.inputs import clip_lengths, last_times, valid_flags
from heads.danger.loss import NO_HAZARD, danger_targets
from heads.danger.settings import VALID, DangerOptions
from heads.rows import Array, Arrays, ColumnError, Problems
from heads.rows.labels import class_indexes
from heads.rows.ragged import any_by_row, by_row, starts_of
from heads.rows.sequences import column_of, is_list, is_missing, list_lengths, per_frame
from heads.rows.targets import Targets
from heads.spec import Labels
from heads.spec.labels import JoinColumns

VIDEO_DANGER = "video_danger"
MOST_BY_CHANCE = 0.999
FAR_SECONDS = 60


def is_dangerous(targets: Targets) -> Array:
    dangerous: Array = targets["clip_danger"] >= 0.5
    return dangerous


class DangerLabels(Labels):
    options: DangerOptions

    def targets(self, table: pa.Table, problems: Problems) -> Targets:
        lengths, valid = clip_lengths(table), valid_flags(table)
        timing = _timing(table, lengths, valid, problems)
        tta, labelled = timing.tta.astype(np.float32), timing.labelled
        target = danger_targets(torch.from_numpy(tta), self.options.alert_lead).numpy()
        of_the_peak, of_a_video = np.zeros(len(table), bool), np.zeros(len(table), bool)
        for name in ("danger", VIDEO_DANGER):
            if name not in table.column_names:
                continue
            is_by_frame = name == "danger" and is_list(column_of(table, name).type)
            if is_by_frame:
                given, present = per_frame(table, name, lengths, problems)
            else:
                numbers, present = _per_clip(table, name)
                given = np.repeat(numbers, lengths)
            used, labelled = present & ~labelled, labelled | present
            frames = np.repeat(used, lengths)
            outside = frames & valid & ~((given >= 0) & (given <= 1))
            problems.add(any_by_row(outside, lengths), f"{name} is not within [0, 1]")
            target[frames] = given[frames]
            of_the_peak[used], of_a_video[used] = not is_by_frame, name == VIDEO_DANGER
        target = np.where(valid, target, 0)
        clips = _in_time(table, timing, by_row(np.minimum, np.where(valid, tta, np.inf), lengths, np.inf)) | {
            "clip_danger": by_row(np.maximum, target, lengths, 0),
            "hazard": self._hazards(table, timing, problems),
            "of_the_peak": of_the_peak,
            "of_a_video": of_a_video,
            "dangerous_by_chance": np.zeros(len(table), np.float32),
        }
        return Targets(clips, labelled, {VALID: valid, "danger": target}, lengths)

    def _hazards(self, table: pa.Table, timing: Timing, problems: Problems) -> Array:
        if not self.options.n_hazards or "hazard" not in table.column_names:
            return np.full(len(table), NO_HAZARD)
        columns, list_of = shared_values(table, ["hazard"])
        column = columns["hazard"]
        if (event := timing.nearest) and is_list(column.type):
            sizes = list_lengths(column)
            counts, firsts = sizes[list_of], starts_of(sizes)[list_of]
            is_uneven = (counts != event.of_how_many) & (counts > 0) & (event.of_how_many > 0)
            problems.add(is_uneven, "hazard needs one entry an event")
            entries = pa.array(firsts + event.position, mask=event.position >= counts)
            table = pa.table({"hazard": column.flatten().take(entries)})
        return class_indexes(table, "hazard", [str(kind) for kind in range(self.options.n_hazards)], problems)

    def completed(self, targets: Targets) -> Targets:
        if not len(targets):
            return targets
        away = targets["to_event"][np.isfinite(targets["event"])]
        if len(away) and (away > FAR_SECONDS).all():
            raise ColumnError(f"every {EVENT_TIME} is over a minute after its video's last clip; give seconds")
        # The chance that a calm clip is part of a dangerous video is about the share of such clips.
        share = min(MOST_BY_CHANCE, float((targets["clip_danger"] * targets["of_a_video"]).mean()))
        by_chance = (share * targets["of_a_video"]).astype(np.float32)
        return replace(targets, arrays=targets.arrays | {"dangerous_by_chance": by_chance})

    def is_of_a_group(self, targets: Targets) -> Array:
        return targets["of_a_video"]

    def positions(self, targets: Targets) -> Array | None:
        is_known = np.isfinite(targets["time"]) & ~targets["of_a_video"]
        return targets["time"] if is_known.all() else None

    def class_names(self) -> Sequence[str]:
        return ("calm", "dangerous")

    def class_of(self, targets: Targets) -> Array:
        return is_dangerous(targets).astype(np.int64)

    def present(self, table: pa.Table) -> Array:
        if _null_is_no_event(table) or EVENT_TIME in table.column_names:
            return np.ones(len(table), bool)
        return super().present(table)

    def join_columns(self, labels: pa.Table) -> JoinColumns:
        """A table without clip ids has a row for each event, or for each video."""
        names = labels.column_names
        video = next((name for name in ("video_id", "id") if name in names), None)
        has_one_number = VIDEO_DANGER in names or ("danger" in names and not is_list(labels["danger"].type))
        is_by_clip = self.columns.id in names
        if is_by_clip and video and self.options.window:  # one column may serve as both, for videos too
            is_by_clip = labels[self.columns.id] != labels[video]
        if is_by_clip or not video or not (EVENT_TIME in names or has_one_number):
            return super().join_columns(labels)
        renamed = {} if VIDEO_DANGER in names else {"danger": VIDEO_DANGER}
        listed = (EVENT_TIME, EVENT_END, "hazard") if EVENT_TIME in names else ()
        return JoinColumns(in_labels=video, in_rows="video_id", renamed=renamed, listed=listed)

    def review(self, train: Targets, val: Targets) -> list[str]:
        calm = int((~is_dangerous(val)).sum())
        for rate in (self.options.alert_false_alarms, self.options.observe_false_alarms):
            if rate and calm * rate < 1:
                raise ColumnError(f"{calm} calm validation clips are too few to fit a false-alarm rate of {rate}")
        if (train["of_a_video"] & is_dangerous(train)).all():
            raise ColumnError("every video is labelled dangerous as a whole, which does not say where; add calm ones")
        warnings = super().review(train, val)
        if self.options.n_hazards and (train["hazard"] == NO_HAZARD).all():
            warnings.append("no training row has a hazard label")
        return warnings


def _timing(table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> Timing:
    if "tta" in table.column_names:
        tta, present = per_frame(table, "tta", lengths, problems)
        return Timing.from_tta(tta, present | _null_is_no_event(table))
    if EVENT_TIME in table.column_names:
        timing = Timing.from_events(table, lengths, valid, problems)
        if not timing.nearest or VIDEO_DANGER not in table.column_names:
            return timing
        video_danger, _ = _per_clip(table, VIDEO_DANGER)
        is_dangerous_somewhere = video_danger >= 0.5
        return replace(timing, labelled=(timing.nearest.of_how_many > 0) | ~is_dangerous_somewhere)
    return Timing.from_tta(np.full(len(valid), np.inf), np.zeros(len(table), bool))


def _null_is_no_event(table: pa.Table) -> bool:
    """Unless the file has a second place where the label could be."""
    return "tta" in table.column_names and not {"danger", VIDEO_DANGER} & set(table.column_names)


def _per_clip(table: pa.Table, name: str) -> tuple[Array, Array]:
    """A column of one number a clip as floats, NaN where absent, and which clips have one."""
    column = column_of(table, name)
    present = ~is_missing(column)
    try:
        numbers = column.filter(present).cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise ColumnError(f"{name} must hold numbers from 0 to 1. {error}") from error
    values = np.full(len(table), np.nan)
    values[present] = numbers
    return values, present


def _in_time(table: pa.Table, timing: Timing, soonest: Array) -> Arrays:
    """In seconds from each clip's last frame: infinite with no event, NaN without such a label."""
    times, last_tta = last_times(table), np.where(timing.labelled, soonest, np.nan)
    starts = timing.nearest.start if timing.nearest else None
    return {
        "time": times,
        "last_tta": last_tta,
        "to_event": last_tta if starts is None else (starts - times).round(DIGITS),  # the nearest start
        "event": np.full(len(table), np.inf) if starts is None else starts,  # that start, if it is known
        "since_event": timing.since_end,
    }
