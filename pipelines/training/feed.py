"""One rank's side of a split: its features on the device, chunk by chunk, and its batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.compute.precision import Compute
from heads.rows import Array
from heads.rows.ragged import is_uniform, runs_of_like_length
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from pipelines.features.reader import as_vectors
from pipelines.quality.scaling import Scaling
from pipelines.training.epoch_plan import EMPTY, Batches
from pipelines.training.feature_reads import RowGroup, RowGroupRead, contents
from pipelines.training.ranks import Ranks

# Does `feature_reads.fetch`, in order: through Ray Data in a job, directly in a test.
Stream = Callable[[Sequence[RowGroupRead]], Iterator[pa.Table]]


@dataclass(frozen=True)
class Split:
    """Rows in storage order: where each one's features are, and everything else about it."""

    row_groups: list[RowGroup]
    row_group_of: Array
    row_in_group: Array
    lengths: Array  # how many vectors each row has
    window_ends: Array  # where a window stops among the frames of its row group; 0 for any other row
    targets: Targets
    classes: Array
    counts: Array  # [N, terms]: what each row adds to the loss's denominators
    groups: Array  # hashes of their videos or customers

    def __len__(self) -> int:
        return len(self.row_group_of)

    def new_vectors(self, rows: Array | slice = slice(None)) -> Array:
        """How many to load for each of some ascending rows. A window finds the rest with the one before."""
        ends, lengths = self.window_ends[rows], self.lengths[rows]
        gaps = np.diff(ends, prepend=0)
        follows = (np.diff(self.row_group_of[rows], prepend=-1) == 0) & (gaps > 0)
        return np.where(ends > 0, np.minimum(lengths, np.where(follows, gaps, ends)), lengths)


@dataclass(frozen=True)
class MicroBatch:
    """Rows of one step that are padded together. An EMPTY one has no weight."""

    rows: Array
    features: Tensor
    targets: dict[str, Tensor]
    weights: Tensor


@dataclass(frozen=True)
class Loaded:
    """The features of some rows, end to end."""

    rows: Array  # sorted
    starts: Array  # a window at the start of its video begins among other frames, which its mask hides
    vectors: Tensor


@dataclass(frozen=True)
class _Destination:
    """Some rows of one row group, and where their vectors go."""

    positions: Array
    lengths: Array
    vectors: Tensor


Destinations = dict[RowGroup, list[_Destination]]


class Chunk:
    """The steps that this rank takes, for one trial, on the rows that it has in memory."""

    def __init__(self, feed: "Feed", batches: Batches, loaded: Loaded, class_weights: Array) -> None:
        self._feed, self._vectors, self._class_weights = feed, loaded.vectors, class_weights
        split = feed.split
        self._share = batches.share(feed.rank, feed.ranks)
        own = batches.rows_to_load(feed.rank, feed.ranks)
        shortest = own[split.lengths[own].argmin()]
        self._rows = np.where(self._share == EMPTY, shortest, self._share)
        self._starts = loaded.starts[loaded.rows.searchsorted(self._rows)]
        weights = class_weights[split.classes[batches.rows]] * (batches.rows != EMPTY)
        # [steps, terms], over all ranks
        self.global_counts = self._upload((split.counts[batches.rows] * weights[..., None]).sum(1))
        self.steps = len(self._share)

    def batch(self, step: int) -> list[MicroBatch]:
        """One micro-batch, unless lengths differ so much that padding would be most of it."""
        lengths = self._feed.split.lengths[self._rows[step]]
        if is_uniform(lengths):
            return [self._micro_batch(step, slice(None))]
        by_length = lengths.argsort(kind="stable")
        return [self._micro_batch(step, by_length[run]) for run in runs_of_like_length(lengths[by_length])]

    def micro_batches(self) -> Iterator[MicroBatch]:
        for step in range(self.steps):
            yield from self.batch(step)

    def _micro_batch(self, step: int, lanes: Array | slice) -> MicroBatch:
        split, rows, share = self._feed.split, self._rows[step, lanes], self._share[step, lanes]
        lengths = split.lengths[rows]
        # A short row is padded with its last vector, which the head ignores as it does any padding.
        places = self._starts[step, lanes][:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        features = self._vectors.index_select(0, self._upload(places.ravel().clip(min=0)))
        if self._feed.rows_are_sequences:
            features = features.view(*places.shape, -1)
        targets = {name: self._upload(values) for name, values in split.targets.take(rows).as_batch().items()}
        weights = self._class_weights[split.classes[rows]] * (share != EMPTY)
        return MicroBatch(share, features, targets, self._upload(weights))

    def _upload(self, values: Array) -> Tensor:
        return self._feed.compute.upload(torch.from_numpy(np.ascontiguousarray(values)))


class Feed:
    """Features are standardised as they are loaded: once for all trials, and before any rounding to bf16."""

    def __init__(
        self, split: Split, spec: HeadSpec, scaling: Scaling | None, compute: Compute, stream: Stream, ranks: Ranks
    ) -> None:
        self.split, self.compute, self.rank, self.ranks = split, compute, ranks.rank, ranks.count
        self.rows_are_sequences = spec.columns.rows_have_frames
        self._width, self._stream = spec.width or 0, stream
        self._scaling = scaling.to(compute.device) if scaling else None
        self._held: Loaded | None = None

    def rows_needed(self, plans: Iterable[Batches]) -> Array:
        """By this rank, for any of several ways to batch the same rows."""
        is_needed = np.zeros(len(self.split), bool)
        for batches in plans:
            is_needed[batches.rows_to_load(self.rank, self.ranks)] = True
        return np.flatnonzero(is_needed)

    @staticmethod
    def hold(rows_by_feed: Mapping["Feed", Array]) -> None:
        """Load those rows for good. In one pass, since splits of one cache share its row groups."""
        destinations: Destinations = {}
        for feed, rows in rows_by_feed.items():
            feed._held = feed._laid_out(rows, feed._allocate([rows]))
            feed._add_destinations(destinations, feed._held)
        any_feed = next(iter(rows_by_feed))
        for _ in any_feed._fill([destinations]):
            pass

    def load(self, chunks: Sequence[Sequence[Batches]]) -> Iterator[Loaded]:
        """Each chunk is given as the ways that it will be batched. Unless they are held, each overwrites the last."""
        if self._held:
            yield from itertools.repeat(self._held, len(chunks))
            return
        needs = [self.rows_needed(plans) for plans in chunks]
        vectors = self._allocate(needs)
        layouts = [self._laid_out(rows, vectors) for rows in needs]
        for index in self._fill([self._add_destinations({}, loaded) for loaded in layouts]):
            yield layouts[index]

    def _allocate(self, needs: list[Array]) -> Tensor:
        """Room for the largest of these sets of rows."""
        count = max((int(self.split.new_vectors(rows).sum()) for rows in needs), default=0)
        dtype = self.compute.dtype
        if self.compute.device.type != "cpu" or not count:
            return torch.empty((count, self._width), dtype=dtype, device=self.compute.device)
        # NumPy asks for huge pages, which fill several times as fast.
        return torch.from_numpy(np.empty((count, self._width * dtype.itemsize), np.uint8)).view(dtype)

    def _laid_out(self, rows: Array, vectors: Tensor) -> Loaded:
        return Loaded(rows, self.split.new_vectors(rows).cumsum() - self.split.lengths[rows], vectors)

    def _add_destinations(self, destinations: Destinations, loaded: Loaded) -> Destinations:
        split = self.split
        groups, firsts = np.unique(split.row_group_of[loaded.rows], return_index=True)
        rows_by_group, start = np.split(loaded.rows, firsts[1:]), 0
        for group, rows in zip(groups, rows_by_group, strict=True):
            lengths = split.new_vectors(rows)
            destination = _Destination(split.row_in_group[rows], lengths, loaded.vectors[start : start + lengths.sum()])
            destinations.setdefault(split.row_groups[group], []).append(destination)
            start += lengths.sum()
        return destinations

    def _fill(self, loads: list[Destinations]) -> Iterator[int]:
        """Yields the index of each load once it is in place. One stream serves them all, and reads ahead."""
        reads = [_read_for(group, some) for destinations in loads for group, some in destinations.items()]
        arriving = contents(self._stream(reads))
        for index, destinations in enumerate(loads):
            for group, some in destinations.items():
                vectors = self.compute.upload(as_vectors(next(arriving), group.encoding))
                if self._scaling:
                    vectors = self._scaling.apply(vectors)
                pieces = vectors.split([len(destination.vectors) for destination in some])
                for destination, piece in zip(some, pieces, strict=True):
                    destination.vectors.copy_(piece)
            yield index
        next(arriving, None)  # lets the stream finish


def _read_for(group: RowGroup, destinations: list[_Destination]) -> RowGroupRead:
    rows = np.concatenate([destination.positions for destination in destinations])
    lengths = np.concatenate([destination.lengths for destination in destinations])
    return RowGroupRead(group, rows, lengths)
