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
# For each row group: some of its rows, and where their features go.
Places = dict[RowGroup, list[tuple[Array, Tensor]]]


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

    @staticmethod
    def hold(*wanted: tuple["Feed", Batches]) -> None:
        """Load each feed's lone window for good. In one pass, since splits of one cache share its row groups."""
        places: Places = {}
        for feed, batches in wanted:
            rows = batches.rows_to_load(feed._rank, feed._ranks)
            feed._held = (rows, feed._allocate(len(rows)))
            feed._add_places(places, *feed._held)
        list(wanted[0][0]._fill([places]))

    def windows(self, plan: Sequence[Batches]) -> Iterator[Window]:
        """Unless the features are held, each window overwrites those of the one before."""
        if self._held:
            yield from (self._window(batches, *self._held) for batches in plan)
            return
        needs = [batches.rows_to_load(self._rank, self._ranks) for batches in plan]
        features = self._allocate(max(map(len, needs), default=0))
        for index in self._fill([self._add_places({}, rows, features) for rows in needs]):
            yield self._window(plan[index], needs[index], features)

    def _allocate(self, rows: int) -> Tensor:
        shape, dtype = (rows, *self._row_shape), self._compute.dtype
        if self._compute.device.type != "cpu" or not rows:
            return torch.empty(shape, dtype=dtype, device=self._compute.device)
        # NumPy asks for huge pages, which fill several times as fast.
        return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)

    def _add_places(self, places: Places, rows: Array, features: Tensor) -> Places:
        split = self._split
        groups, starts = np.unique(split.row_group_of[rows], return_index=True)
        for group, start, some in zip(groups, starts, np.split(split.row_in_group[rows], starts[1:]), strict=True):
            places.setdefault(split.row_groups[group], []).append((some, features[start : start + len(some)]))
        return places

    def _fill(self, loads: list[Places]) -> Iterator[int]:
        """Yields the index of each load once it is in place. One stream serves them all, and reads ahead."""
        reads = [
            Read(group, np.concatenate([rows for rows, _ in wanted]))
            for places in loads
            for group, wanted in places.items()
        ]
        arriving = (row for table in self._stream(reads) for row in zip(*table.columns, strict=True))
        for index, places in enumerate(loads):
            for group, wanted in places.items():
                content, error = next(arriving)
                if error.is_valid:
                    raise DataError(error.as_py())
                read = self._compute.upload(as_tensor(np.frombuffer(content.as_buffer(), np.uint8), group.encoding))
                for (_, place), rows in zip(wanted, read.split([len(rows) for rows, _ in wanted]), strict=True):
                    place[:, : rows.shape[1]] = rows
                    place[:, rows.shape[1] :] = 0
            yield index
        next(arriving, None)  # lets the stream finish

    def _window(self, batches: Batches, loaded: Array, features: Tensor) -> Window:
        split, share = self._split, batches.share(self._rank, self._ranks)
        rows = np.where(share == EMPTY, loaded[0], share)
        counts = (split.counts[batches.rows] * (batches.rows != EMPTY)[..., None]).sum(1)

        def upload(values: Array) -> Tensor:
            return self._compute.upload(torch.from_numpy(np.ascontiguousarray(values)))

        targets = {name: upload(values[rows]) for name, values in split.targets.items()}
        weights = upload(split.weights[rows] * (share != EMPTY))
        return Window(share, features, upload(loaded.searchsorted(rows)), targets, weights, upload(counts))
