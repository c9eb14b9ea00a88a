"""From flagged rows to alerts: those of one video that are close in time are one."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from heads.rows import Array


@dataclass(frozen=True)
class Alerts:
    """For each alert, in order of video and time, the positions of three of its rows."""

    first: Array
    last: Array
    peak: Array

    @classmethod
    def of(cls, videos: Array, times: Array, scores: Array, cooldown: float) -> Self:
        """From the flagged rows alone, in any order. `videos` are numbered from 0."""
        order = np.lexsort((times, videos))
        gaps = np.diff(times[order], prepend=-np.inf).round(3)  # or the last bit of a float would decide
        begins = (np.diff(videos[order], prepend=-1) != 0) | (gaps >= cooldown)
        ends = np.roll(begins, -1)
        highest_first = np.lexsort((-scores[order], begins.cumsum()))
        return cls(first=order[begins], last=order[ends], peak=order[highest_first[begins]])
