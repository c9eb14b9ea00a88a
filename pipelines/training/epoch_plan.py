"""Which rows make each global batch, and which rank takes which. Pure arithmetic on row positions.

An epoch is a series of chunks that fit in memory, each a cross-section of all the row groups. A chunk
is cut into as many lanes as a batch has rows, and each batch takes one row from every lane. So sorted
input gives mixed batches, the batches don't depend on the number of ranks, and a rank's lanes are one
stretch of rows that it alone reads.
"""

import math
from dataclasses import dataclass

import numpy as np

from heads.rows import Array

EMPTY = -1


def chunks(row_group_of: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Deal each run of `count` row groups at random among `count` chunks. Returns row positions."""
    if count == 1:
        return [np.arange(len(row_group_of))]
    groups, group_of = np.unique(row_group_of, return_inverse=True)
    runs = np.tile(np.arange(count), (math.ceil(len(groups) / count), 1))
    chunk_of_group = rng.permuted(runs, axis=1).ravel()
    chunk_of = chunk_of_group[group_of]
    chunk_ends = np.bincount(chunk_of).cumsum()
    dealt = np.split(chunk_of.argsort(kind="stable"), chunk_ends[:-1])
    return [rows for rows in dealt if len(rows)]


@dataclass(frozen=True)
class Batches:
    """`rows` [steps, lanes] holds row positions, and EMPTY where a lane has one row fewer than the others."""

    rows: Array

    @classmethod
    def of(cls, chunk: Array, batch_size: int, rng: np.random.Generator | None) -> "Batches":
        steps = math.ceil(len(chunk) / batch_size)
        lanes = math.ceil(len(chunk) / steps)  # no more than the steps need, since an empty slot is computed too
        edges = np.arange(lanes + 1) * len(chunk) // lanes
        slots = edges[:-1, None] + np.arange(steps)
        rows = np.where(slots < edges[1:, None], chunk[slots.clip(max=len(chunk) - 1)], EMPTY)
        return cls((rng.permuted(rows, axis=1) if rng else rows).T)

    def share(self, rank: int, ranks: int) -> Array:
        """[steps, lanes a rank]: the same shape for every rank, so that all take the same steps."""
        lanes = self.rows.shape[1]
        own = self.rows[:, lanes * rank // ranks : lanes * (rank + 1) // ranks]
        missing_lanes = math.ceil(lanes / ranks) - own.shape[1]
        return np.pad(own, [(0, 0), (0, missing_lanes)], constant_values=EMPTY)

    def rows_to_load(self, rank: int, ranks: int) -> Array:
        """Sorted. A rank without rows borrows one to compute on, at zero weight."""
        share = self.share(rank, ranks)
        own = share[share != EMPTY]
        return np.sort(own) if len(own) else np.array([self.rows.max()])
