"""Rows that are windows of videos. They overlap, so each frame is held once and the rows point at their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from heads.rows import Array
from heads.rows.ragged import positions

MAX_WINDOW = 512
MOST_SLOTS = 1 << 15  # windows times their length, in one batch
FRAME = "frame"  # a column: the index in its video of a window's last frame
FRAME_INDEX = "frame_index"  # an input [N, T] of a network, whose features are then the frames [F, D]


@dataclass(frozen=True)
class Windowing:
    """Windows of `length` frames end at frames 0, `stride`, 2 x `stride`..."""

    length: int
    stride: int


@dataclass(frozen=True)
class Windows:
    """Where some windows lie among frames that are end to end."""

    length: int
    ends: Array  # ascending: the position after each one's last frame
    spans: Array  # how many frames each has: fewer than `length` at a video's start

    @classmethod
    def ending_at(cls, length: int, ends: Array, last_frames: Array) -> Self:
        return cls(length, ends, np.minimum(last_frames + 1, length))

    @classmethod
    def joined(cls, packed: Sequence[Self]) -> Self:
        """For their frames end to end."""
        ends = np.concatenate([some.new_frames() for some in packed]).cumsum()
        return cls(packed[0].length, ends, np.concatenate([some.spans for some in packed]))

    def take(self, rows: Array | slice) -> Self:
        return replace(self, ends=self.ends[rows], spans=self.spans[rows])

    def inside(self) -> Array:
        """[N, T], false before the video's start."""
        return np.arange(self.length) >= self.length - self.spans[:, None]

    def index(self) -> Array:
        """[N, T]. Before its start, a video repeats its first frame."""
        frames_to_go = np.minimum(np.arange(self.length, 0, -1), self.spans[:, None])
        index: Array = self.ends[:, None].astype(np.int64) - frames_to_go
        return index

    def new_frames(self) -> Array:
        """How many of each one's frames the one before does not hold."""
        counts: Array = np.minimum(self.spans, np.diff(self.ends, prepend=0))
        return counts

    def positions(self) -> Array:
        """Of the frames that any of them holds."""
        counts = self.new_frames()
        return positions(self.ends - counts, counts)

    def packed(self) -> Self:
        """The same windows, among their `own_frames` alone."""
        return replace(self, ends=self.new_frames().cumsum())

    def own_frames(self, frames: Tensor) -> Tensor:
        held = self.positions()
        if len(held) and held[-1] - held[0] + 1 == len(held):
            return frames[held[0] : held[-1] + 1]
        return frames[held]
