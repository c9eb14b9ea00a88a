"""Whole videos, checked and cut into windows. However long a video, a batch's worth is in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heads.decoding import non_finite_reason, window_rows, wrong_shape_reason
from heads.rows import Array, ColumnError, Problems, Rows
from heads.rows.ragged import any_by_row, by_row, positions, starts_of
from heads.rows.sequences import (
    Sequences,
    column_of,
    finite_vectors,
    frame_mask,
    is_list,
    is_missing,
    list_lengths,
    masked,
    per_frame,
)
from heads.rows.windows import FRAME, MOST_SLOTS, Windowing, Windows
from heads.spec import HeadSpec
from heads.spec.columns import Timeline
from pipelines.features.files.batches import BATCH_VALUES
from pipelines.keys.ids import TEXT, canonical, has_lost_digits

FRAME_DIGITS = 5
MOST_REPEATED_BYTES = 1024  # of a value that every window of its video gets
FEW_FRAMES = 4  # a list this short may match its video's length by chance
OUTSIDE = -1  # as a position among frames: before the video's start


@dataclass(frozen=True)
class _ByFrame:
    values: Array  # end to end, and then one for OUTSIDE
    present: Array  # which videos have them


class Videos:
    """A batch of them. `table` has their other columns, under our names."""

    def __init__(self, spec: HeadSpec, table: pa.Table, column: str, features: Sequences, fps: float | None) -> None:
        if not (spec.columns.timeline and spec.columns.group and spec.windowing):
            raise ValueError("this head cuts no windows")
        self._timeline: Timeline = spec.columns.timeline
        self._windowing: Windowing = spec.windowing
        self._spec, self._table, self._column, self._features = spec, table, column, features
        self._group, self._starts = spec.columns.group, starts_of(features.lengths)
        self._problems = problems = Problems(len(table))
        self.names = self._checked_names()
        problems.add(features.lengths == 0, wrong_shape_reason(column, features.width))
        self._valid = np.append(frame_mask(table, self._timeline.mask, features.lengths, problems), False)
        self._by_frame = {self._timeline.time: self._checked_times(fps)}
        for name in self._timeline.labels:
            if name in table.column_names and is_list(column_of(table, name).type):
                values, present = per_frame(table, name, features.lengths, problems)
                self._by_frame[name] = _ByFrame(np.append(values, np.nan), present)

    def _checked_names(self) -> pa.Array:
        ids = column_of(self._table, self._group)
        if pa.types.is_nested(ids.type):
            raise ColumnError(f"one video has several values of {self._group}")
        self._problems.add(is_missing(ids), f"null {self._group}")
        self._problems.add(has_lost_digits(ids), f"{self._group} has lost digits; write it as integers or text")
        return canonical(ids).fill_null("")

    def _checked_times(self, fps: float | None) -> _ByFrame:
        name, lengths, problems = self._timeline.time, self._features.lengths, self._problems
        times, present = np.full(lengths.sum(), np.nan), np.zeros(len(lengths), bool)
        if name in self._table.column_names:
            times, present = per_frame(self._table, name, lengths, problems)
        if fps:
            times = np.where(np.repeat(present, lengths), times, _frame_numbers(lengths) / fps)
        elif (untimed := ~present & problems.ok).any():
            video = self.names[int(untimed.argmax())]
            raise ColumnError(f"video {video} has no {name}; add each frame's time in seconds, or give --fps")

        valid = self._valid[:-1]
        problems.add(any_by_row(valid & ~np.isfinite(times), lengths), f"{name} is missing for a valid frame")
        known = np.flatnonzero(valid & np.isfinite(times))
        video_of = np.repeat(np.arange(len(lengths)), lengths)[known]
        in_one_video = np.diff(video_of) == 0
        steps, video_of = np.diff(times[known])[in_one_video], video_of[1:][in_one_video]

        def videos_with(flags: Array) -> Array:
            return np.bincount(video_of[flags], minlength=len(lengths)) > 0

        problems.add(videos_with(steps < 0), f"{name} goes backwards")
        problems.add(videos_with(steps == 0) & ~videos_with(steps > 0), f"{name} never advances")
        return _ByFrame(np.append(np.where(valid, times, np.nan), np.nan), np.ones(len(lengths), bool))

    def windows(self, dtype: torch.dtype | None) -> Iterator[Rows]:
        """A faulty video has all its windows rejected, and an empty one counts as one window."""
        length, stride, lengths = self._windowing.length, self._windowing.stride, self._features.lengths
        counts = self._window_counts()
        video_of, last_frames = np.repeat(np.arange(len(lengths)), counts), _frame_numbers(counts) * stride
        frames_so_far = np.minimum(last_frames + 1, lengths[video_of])
        every = Windows.ending_at(length, self._starts[video_of] + frames_so_far, frames_so_far - 1)
        size = max(1, min(MOST_SLOTS // length, BATCH_VALUES // (min(stride, length) * self._features.width)))
        for start in range(0, len(video_of), size):
            rows = np.arange(start, min(start + size, len(video_of)))
            is_seen = self._valid[_slots(every.take(rows))].any(1)
            rows = rows[is_seen | ~self._problems.ok[video_of[rows]]]  # a gap in a video is no fault
            if len(rows):
                yield self._rows(video_of[rows], last_frames[rows], every.take(rows), dtype)

    def _window_counts(self) -> Array:
        """For each video. Padding at its end gets none."""
        length, stride, lengths = self._windowing.length, self._windowing.stride, self._features.lengths
        numbers, valid = _frame_numbers(lengths), self._valid[:-1]
        last_valid = by_row(np.maximum, numbers * valid, lengths, 0)
        to_next_end = -numbers % stride
        is_held = valid & (to_next_end < length) & (numbers + to_next_end <= np.repeat(last_valid, lengths))
        self._problems.add(~any_by_row(is_held, lengths), "no window has a valid frame")
        counts: Array = last_valid // stride + 1
        return counts

    def _rows(self, videos: Array, last_frames: Array, windows: Windows, dtype: torch.dtype | None) -> Rows:
        problems = Problems(len(videos))
        for video in np.unique(videos[~self._problems.ok[videos]]):
            problems.add(videos == video, f"video {self.names[video]}: {self._problems.reason_of(video)}")
        frames = masked(windows.own_frames(self._features.values), self._valid[windows.positions()], dtype)
        packed = windows.packed()
        is_finite = np.append(finite_vectors(frames), True)
        problems.add(~is_finite[_slots(packed)].all(1), non_finite_reason(self._column, dtype))
        table = self._window_table(videos, last_frames, windows)
        given = {self._timeline.mask: True} if self._timeline.mask in self._table.column_names else {}
        return window_rows(self._spec, table, frames, packed, given, problems)

    def _window_table(self, videos: Array, last_frames: Array, windows: Windows) -> pa.Table:
        id_column, slots = self._spec.columns.id, _slots(windows)
        numbers = pc.utf8_lpad(pa.array(last_frames).cast(TEXT), FRAME_DIGITS, "0")
        ids = pc.binary_join_element_wise(self.names.take(videos), numbers, pa.scalar("-", TEXT))
        columns = {id_column: ids.cast(pa.string()), FRAME: pa.array(last_frames)}
        labels = self._spec.columns.labels
        for name in self._table.column_names:
            if name not in (id_column, self._timeline.mask, *self._by_frame):
                ours = "input_frame" if name == FRAME else self._timeline.of_a_video.get(name, name)
                columns[ours] = self._for_windows(column_of(self._table, name), videos, windows, name in labels)
        columns[self._timeline.mask] = _as_lists(self._valid[slots], np.ones(len(videos), bool))
        for name, by_frame in self._by_frame.items():
            columns[name] = _as_lists(by_frame.values[slots], by_frame.present[videos])
        return pa.table(columns)

    def _for_windows(self, column: pa.Array, videos: Array, windows: Windows, is_label: bool = False) -> pa.Array:
        """A video's own value; of a list with an entry a frame, that of the window's last frame."""
        if pa.types.is_struct(column.type):
            fields = [self._for_windows(field, videos, windows) for field in column.flatten()]
            return pa.StructArray.from_arrays(fields, column.type.names, mask=column.is_null().take(videos))
        if is_list(column.type):
            lengths = list_lengths(column)
            fits = (lengths == self._features.lengths) & (lengths > 0)
            is_sure = (fits & (lengths > FEW_FRAMES)).any()
            if is_sure or (not is_label and fits.any() and (fits | (lengths == 0)).all()):
                entries = starts_of(lengths)[videos] + windows.ends - 1 - self._starts[videos]
                return column.flatten().take(pa.array(entries, mask=~fits[videos]))
        if is_label or pa.types.is_primitive(column.type) or pa.types.is_null(column.type):
            return column.take(videos)
        too_large = [video for video in np.unique(videos) if column.slice(video, 1).nbytes > MOST_REPEATED_BYTES]
        return column.take(pa.array(videos, mask=np.isin(videos, too_large)))


def _frame_numbers(lengths: Array) -> Array:
    return positions(np.zeros_like(lengths), lengths)


def _slots(windows: Windows) -> Array:
    return np.where(windows.inside(), windows.index(), OUTSIDE)


def _as_lists(values: Array, present: Array) -> pa.Array:
    """[N, T] as lists, with null for NaN, and for a row that is not `present`."""
    edges = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    entries = pa.array(values.ravel(), from_pandas=True)
    lists = pa.ListArray.from_arrays(edges, entries)
    return lists if present.all() else pc.if_else(present, lists, None)
