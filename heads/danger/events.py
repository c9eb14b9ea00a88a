"""Events, each with a start and perhaps an end, as the clips of their video see them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from heads.danger.inputs import TIME, last_times
from heads.rows import Array, ColumnError, Problems
from heads.rows.ragged import any_by_row, padded, real_frames
from heads.rows.sequences import column_of, is_list, list_lengths, per_frame

EVENT_TIME, EVENT_END = "time_of_event", "end_of_event"
DIGITS = 4  # so that fp32 frame times put an event's own frame at zero, and not a hair before it


@dataclass(frozen=True)
class Timing:
    """In seconds, and infinite where there is no such event."""

    tta: Array  # for each frame: to the first event that has not ended
    labelled: Array  # this and the rest are for each clip, from its last valid frame
    since_end: Array  # of the latest event that is over
    nearest: Array | None = None  # the position among its video's of the event whose start is nearest
    nearest_start: Array | None = None
    counts: Array | None = None  # of its video's events

    @classmethod
    def from_tta(cls, tta: Array, labelled: Array) -> Self:
        return cls(np.where(np.isfinite(tta), tta, np.inf), labelled, np.full(len(labelled), np.inf))

    @classmethod
    def from_events(cls, table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> Self:
        if TIME not in table.column_names:
            raise ColumnError(f"{EVENT_TIME} needs a {TIME} column in the clips: each frame's time in seconds")
        times, _ = per_frame(table, TIME, lengths, problems)
        problems.add(any_by_row(valid & ~np.isfinite(times), lengths), f"{TIME} is missing for a valid frame")
        starts, ends = _starts_and_ends(table)
        before_the_video = (starts < 0).any(1) & ~any_by_row(valid & (times < 0), lengths)
        problems.add(before_the_video, f"{EVENT_TIME} is negative; leave it empty for no event")

        tta = np.full(len(times), np.inf)
        for start, end in zip(starts.T, ends.T, strict=True):
            is_over = (times - np.repeat(end, lengths)).round(DIGITS) > 0
            tta = np.fmin(tta, np.where(is_over, np.inf, (np.repeat(start, lengths) - times).round(DIGITS)))
        now = np.nan_to_num(last_times(table))[:, None]
        since_end = np.where(now > ends, now - ends, np.inf).min(1)
        nearest = np.abs(starts - now).argmin(1)
        nearest_start, counts = starts[np.arange(len(table)), nearest], np.isfinite(starts).sum(1)
        return cls(tta, np.ones(len(table), bool), since_end, nearest, nearest_start, counts)


def _starts_and_ends(table: pa.Table) -> tuple[Array, Array]:
    """[clips, most events], infinite where there is no event, or no end."""
    starts, listed = _seconds(table, EVENT_TIME)
    has_event, ends, uneven = np.isfinite(starts), np.full(starts.shape, np.inf), np.zeros(len(table), bool)
    if EVENT_END in table.column_names:
        given, listed_ends = _seconds(table, EVENT_END)
        uneven = np.isfinite(given).any(1) & (listed_ends.sum(1) != listed.sum(1))
        shared = min(given.shape[1], starts.shape[1])
        ends[:, :shared] = given[:, :shared]
    faults = {
        f"more or fewer entries in {EVENT_END} than in {EVENT_TIME}": uneven,
        f"an {EVENT_END} without a {EVENT_TIME}": (np.isfinite(ends) & ~has_event).any(1),
        "an event that ends before it starts": (ends < starts).any(1),
        f"both an event and an empty {EVENT_TIME}, which says it has none": has_event.any(1)
        & (listed & ~has_event).any(1),
    }
    for fault, rows in faults.items():
        if rows.any():
            name = "video_id" if "video_id" in table.column_names else "clip_id"
            raise ColumnError(f"{name.removesuffix('_id')} {table[name][int(rows.argmax())]} has {fault}")
    return starts, ends


def _seconds(table: pa.Table, name: str) -> tuple[Array, Array]:
    """From a number or a list for each clip: [clips, most entries], and which of those are entries."""
    column, counts = column_of(table, name), np.ones(len(table), np.int64)
    if is_list(column.type):
        column, counts = column.flatten(), list_lengths(column)
    try:
        seconds = padded(column.cast(pa.float64()).to_numpy(zero_copy_only=False), counts)
    except pa.ArrowException as error:
        raise ColumnError(f"{name} must be in seconds, or empty for none. {error}") from error
    listed = real_frames(counts, seconds.shape[1])
    return np.where(listed & np.isfinite(seconds), seconds, np.inf), listed
