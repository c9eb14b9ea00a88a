"""Events, each with a start and perhaps an end, as the clips of their video see them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from heads.danger.inputs import last_times
from heads.danger.settings import TIME
from heads.rows import Array, ColumnError, Problems
from heads.rows.ragged import any_by_row, padded, real_frames, sort_keys
from heads.rows.sequences import column_of, is_list, list_lengths, per_frame

EVENT_TIME, EVENT_END = "time_of_event", "end_of_event"
DIGITS = 4  # so that fp32 frame times put an event's own frame at zero, and not a hair before it
HAIR = 10.0**-DIGITS


@dataclass(frozen=True)
class NearestEvent:
    """For each clip, the event of its video whose start is nearest."""

    start: Array  # infinite if the video has none
    position: Array  # among the video's events
    of_how_many: Array


@dataclass(frozen=True)
class Timing:
    """In seconds, and infinite where there is no such event."""

    tta: Array  # for each frame: to the first event that has not ended
    labelled: Array  # this and the rest are for each clip, from its last valid frame
    since_end: Array  # of the latest event that is over
    nearest: NearestEvent | None = None  # `tta` labels name no events

    @classmethod
    def from_tta(cls, tta: Array, labelled: Array) -> Self:
        return cls(np.where(np.isfinite(tta), tta, np.inf), labelled, np.full(len(labelled), np.inf))

    @classmethod
    def from_events(cls, table: pa.Table, lengths: Array, valid: Array, problems: Problems) -> Self:
        if TIME not in table.column_names:
            raise ColumnError(f"{EVENT_TIME} needs a {TIME} column in the clips: each frame's time in seconds")
        times, _ = per_frame(table, TIME, lengths, problems)
        problems.add(any_by_row(valid & ~np.isfinite(times), lengths), f"{TIME} is missing for a valid frame")
        events = _Events.of(table)
        before_the_video = (events.starts.min(1) < 0)[events.list_of] & ~any_by_row(valid & (times < 0), lengths)
        problems.add(before_the_video, f"{EVENT_TIME} is negative; leave it empty for no event")

        order = events.starts.argsort(1, kind="stable")
        starts, ends = (np.take_along_axis(values, order, 1) for values in (events.starts, events.ends))
        of_clips, of_frames = events.list_of, np.repeat(events.list_of, lengths)
        times, now = np.nan_to_num(times), np.nan_to_num(last_times(table))
        not_over = _count_below(np.maximum.accumulate(ends, 1), of_frames, times - HAIR / 2)
        tta = (starts[of_frames, not_over] - times).round(DIGITS)

        ends = np.sort(ends, 1)
        over = _count_below(ends, of_clips, now)
        since_end = np.where(over > 0, now - ends[of_clips, over - 1], np.inf)
        coming = _count_below(starts, of_clips, now)
        latest = (coming - 1).clip(min=0)
        closer = np.where(now - starts[of_clips, latest] <= starts[of_clips, coming] - now, latest, coming)
        nearest = NearestEvent(starts[of_clips, closer], order[of_clips, closer], np.isfinite(starts).sum(1)[of_clips])
        return cls(tta, np.ones(len(table), bool), since_end, nearest)


def _count_below(ascending: Array, rows: Array, values: Array) -> Array:
    """For each value, how many entries of its row of a matrix are lower."""
    width = ascending.shape[1]
    entries = sort_keys(np.repeat(np.arange(len(ascending)), width), ascending.ravel())
    counts: Array = entries.searchsorted(sort_keys(rows, values)) - rows * width
    return counts


@dataclass(frozen=True)
class _Events:
    """[lists, most events + 1], infinite where there is no event, or no end. The clips of a video share a list."""

    starts: Array
    ends: Array
    list_of: Array  # for each clip

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        names = [name for name in (EVENT_TIME, EVENT_END) if name in table.column_names]
        columns, list_of = shared_values(table, names)
        starts, listed = _seconds(columns[EVENT_TIME], EVENT_TIME)
        has_event, ends, uneven = np.isfinite(starts), np.full(starts.shape, np.inf), np.zeros(len(starts), bool)
        if EVENT_END in columns:
            given, listed_ends = _seconds(columns[EVENT_END], EVENT_END)
            uneven = np.isfinite(given).any(1) & (listed_ends.sum(1) != listed.sum(1))
            shared = min(given.shape[1], starts.shape[1])
            ends[:, :shared] = given[:, :shared]
        has_empty = (listed & ~has_event).any(1)
        faults = {
            f"more or fewer entries in {EVENT_END} than in {EVENT_TIME}": uneven,
            f"an {EVENT_END} without a {EVENT_TIME}": (np.isfinite(ends) & ~has_event).any(1),
            "an event that ends before it starts": (ends < starts).any(1),
            f"both an event and an empty {EVENT_TIME}, which says it has none": has_event.any(1) & has_empty,
        }
        for fault, lists in faults.items():
            if (clips := lists[list_of]).any():
                name = "video_id" if "video_id" in table.column_names else "clip_id"
                raise ColumnError(f"{name.removesuffix('_id')} {table[name][int(clips.argmax())]} has {fault}")
        starts, ends = (np.pad(values, [(0, 0), (0, 1)], constant_values=np.inf) for values in (starts, ends))
        return cls(starts, ends, list_of)


def shared_values(table: pa.Table, names: list[str]) -> tuple[dict[str, pa.Array], Array]:
    """Columns without their repeats, where a label table gave them so; and each row's position in them."""
    columns = {name: table[name].combine_chunks() for name in names}
    if all(pa.types.is_dictionary(column.type) and is_list(column.type.value_type) for column in columns.values()):
        positions = columns[names[0]].indices.to_numpy().astype(np.int64)
        return {name: column.dictionary for name, column in columns.items()}, positions
    return {name: column_of(table, name) for name in names}, np.arange(len(table))


def _seconds(column: pa.Array, name: str) -> tuple[Array, Array]:
    """From a number or a list a row: [rows, most entries], and which of those are entries."""
    counts = np.ones(len(column), np.int64)
    if is_list(column.type):
        column, counts = column.flatten(), list_lengths(column)
    try:
        seconds = padded(column.cast(pa.float64()).to_numpy(zero_copy_only=False), counts)
    except pa.ArrowException as error:
        raise ColumnError(f"{name} must be in seconds, or empty for none. {error}") from error
    listed = real_frames(counts, seconds.shape[1])
    return np.where(listed & np.isfinite(seconds), seconds, np.inf), listed
