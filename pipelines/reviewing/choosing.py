"""Which rows make the queue. A video has one place in it, which its highest clip takes."""

from dataclasses import dataclass

import numpy as np

from heads.rows import Array

MISS, FALSE_ALARM = "miss", "false alarm"


@dataclass(frozen=True)
class Candidates:
    scores: Array
    videos: Array | None

    def peaks(self, rows: Array) -> Array:
        """Highest first. Equal scores keep the order of the data."""
        highest_first: Array = rows[np.argsort(-self.scores[rows], kind="stable")]
        if self.videos is None:
            return highest_first
        _, firsts = np.unique(self.videos[highest_first], return_index=True)
        return highest_first[np.sort(firsts)]

    def highest(self, count: int) -> Array:
        return self.peaks(np.arange(len(self.scores)))[:count]

    def errors(self, count: int, positives: Array, negatives: Array, flagged: Array) -> tuple[Array, list[str]]:
        """The worst misses and then the worst false alarms: half each, unless one kind runs out."""
        peaks = self.peaks(positives)
        misses, false_alarms = peaks[~flagged[peaks]][::-1], self.peaks(negatives[flagged[negatives]])
        misses = misses[: max(count - len(false_alarms), (count + 1) // 2)]
        false_alarms = false_alarms[: count - len(misses)]
        return np.concatenate([misses, false_alarms]), [MISS] * len(misses) + [FALSE_ALARM] * len(false_alarms)
