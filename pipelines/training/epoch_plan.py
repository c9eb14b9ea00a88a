"""Which rows make each global batch, and which rank takes which. Pure arithmetic on row positions.

An epoch is a series of windows that fit in memory, each a cross-section of all the row groups. A window
is cut into as many lanes as a batch has rows, and each batch takes one row from every lane. So sorted
input gives mixed batches, the batches don't depend on the number of ranks, and a rank's lanes are one
stretch of rows that it alone reads.
"""

from dataclasses import dataclass

import numpy as np

from heads.rows import Array

EMPTY = -1


def windows(row_group_of: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Deal each run of `count` row groups at random among `count` windows. Returns row positions."""
    if count == 1:
        return [np.arange(len(row_group_of))]
    groups, group_of = np.unique(row_group_of, return_inverse=True)
    runs = np.tile(np.arange(count), (-(-len(groups) // count), 1))
    window_of = rng.permuted(runs, axis=1).ravel()[group_of]
    dealt = np.split(window_of.argsort(kind="stable"), np.bincount(window_of).cumsum()[:-1])
    return [rows for rows in dealt if len(rows)]


@dataclass(frozen=True)
class Batches:
    """`rows` [steps, lanes] holds row positions, and EMPTY where a lane has one row fewer than the others."""

    rows: Array

    @classmethod
    def of(cls, window: Array, batch_size: int, rng: np.random.Generator | None) -> "Batches":
        steps = -(-len(window) // batch_size)
        lanes = -(-len(window) // steps)  # no more than the steps need, since an empty slot is computed too
        edges = np.arange(lanes + 1) * len(window) // lanes
        slots = edges[:-1, None] + np.arange(steps)
        rows = np.where(slots < edges[1:, None], window[slots.clip(max=len(window) - 1)], EMPTY)
        return cls((rng.permuted(rows, axis=1) if rng else rows).T)

    def share(self, rank: int, ranks: int) -> Array:
        """[steps, lanes a rank]: the same shape for every rank, so that all take the same steps."""
        lanes = self.rows.shape[1]
        own = self.rows[:, lanes * rank // ranks : lanes * (rank + 1) // ranks]
        return np.pad(own, [(0, 0), (0, -(-lanes // ranks) - own.shape[1])], constant_values=EMPTY)

    def rows_to_load(self, rank: int, ranks: int) -> Array:
        """Sorted. A rank without rows borrows one to compute on, at zero weight."""
        share = self.share(rank, ranks)
        return np.sort(share[share != EMPTY]) if (share != EMPTY).any() else self.rows.max(keepdims=True)[0]
