"""One rank's side of a split: its features on the device, window by window, and its batches' targets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.precision import Compute
from heads.rows import Array, Arrays
from pipelines.base.errors import DataError
from pipelines.data.reader import as_tensor
from pipelines.workers.epoch_plan import EMPTY, Batches
from pipelines.workers.feature_reads import Read, RowGroup

# Does `feature_reads.fetch`, in order: through Ray Data in a job, directly in a test.
Stream = Callable[[Sequence[Read]], Iterator[pa.Table]]


@dataclass(frozen=True)
class Split:
    """Rows in storage order: where each one's features are, and everything else about it."""

    row_groups: list[RowGroup]
    row_group_of: Array
    row_in_group: Array
    targets: Arrays
    weights: Array  # by class
    counts: Array  # [N, terms]: what each row adds to the loss's denominators, weight included

    def __len__(self) -> int:
        return len(self.row_group_of)

    def reads(self, rows: Array) -> list[Read]:
        groups, starts = np.unique(self.row_group_of[rows], return_index=True)
        within = np.split(self.row_in_group[rows], starts[1:])
        return [Read(self.row_groups[group], some) for group, some in zip(groups, within, strict=True)]


@dataclass(frozen=True)
class Window:
    """Everything but `features` has the axes [steps, lanes of this rank, ...]."""

    rows: Array
    features: Tensor
    feature_rows: Tensor
    targets: dict[str, Tensor]
    weights: Tensor
    global_counts: Tensor  # [steps, terms], over all ranks

    def batch(self, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        features = self.features.index_select(0, self.feature_rows[step])
        return features, {name: values[step] for name, values in self.targets.items()}


class Feed:
    def __init__(
        self, split: Split, row_shape: tuple[int, ...], compute: Compute, stream: Stream, rank: int, ranks: int
    ) -> None:
        self._split, self._row_shape, self._compute, self._stream = split, row_shape, compute, stream
        self._rank, self._ranks = rank, ranks
        self._held: tuple[Array, Tensor] | None = None

    def windows(self, plan: Sequence[Batches]) -> Iterator[Window]:
        """Each window overwrites the features of the one before. A lone one is read once and then stays."""
        needs = [batches.rows_to_load(self._rank, self._ranks) for batches in plan]
        if len(plan) == 1 and self._held and np.array_equal(self._held[0], needs[0]):
            yield self._window(plan[0], *self._held)
            return
        self._held = None
        reads = [self._split.reads(rows) for rows in needs]
        arriving = (
            row
            for table in self._stream([read for some in reads for read in some])
            for row in zip(*table.columns, strict=True)
        )
        features = self._allocate(max(map(len, needs), default=0))
        for batches, rows, some in zip(plan, needs, reads, strict=True):
            self._fill(features, some, arriving)
            self._held = (rows, features)
            yield self._window(batches, rows, features)
        next(arriving, None)  # lets the stream finish

    def _allocate(self, rows: int) -> Tensor:
        shape, dtype = (rows, *self._row_shape), self._compute.dtype
        if self._compute.device.type != "cpu" or not rows:
            return torch.empty(shape, dtype=dtype, device=self._compute.device)
        # NumPy asks for huge pages, which fill several times as fast.
        return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)

    def _fill(self, features: Tensor, reads: list[Read], arriving: Iterator[tuple[pa.Scalar, ...]]) -> None:
        start = 0
        for read in reads:
            content, error = next(arriving)
            if error.is_valid:
                raise DataError(error.as_py())
            rows = self._compute.upload(as_tensor(np.frombuffer(content.as_buffer(), np.uint8), read.group.encoding))
            place = features[start : start + len(rows)]
            place[:, : rows.shape[1]] = rows
            place[:, rows.shape[1] :] = 0
            start += len(rows)

    def _window(self, batches: Batches, loaded: Array, features: Tensor) -> Window:
        split, share = self._split, batches.share(self._rank, self._ranks)
        rows = np.where(share == EMPTY, loaded[0], share)
        counts = (split.counts[batches.rows] * (batches.rows != EMPTY)[..., None]).sum(1)

        def upload(values: Array) -> Tensor:
            return self._compute.upload(torch.from_numpy(np.ascontiguousarray(values)))

        targets = {name: upload(values[rows]) for name, values in split.targets.items()}
        weights = upload(split.weights[rows] * (share != EMPTY))
        return Window(share, features, upload(loaded.searchsorted(rows)), targets, weights, upload(counts))
