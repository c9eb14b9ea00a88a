"""On a GPU, launching a step's kernels takes longer than running them. A CUDA graph launches them all at once."""

import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from pipelines.training.feed import MicroBatch

Step = Callable[[list[MicroBatch], Tensor], Tensor]
# The first steps also create the optimiser's state and the libraries' handles, which must not be recorded.
PLAIN_STEPS = 2
MOST_SHAPES = 4
_GRAPHS: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


class _Recording:
    """Graphs run one at a time and keep nothing between runs, so all share their working memory."""

    def __init__(self, step: Step, batch: MicroBatch, counts: Tensor) -> None:
        targets = {name: values.clone() for name, values in batch.targets.items()}
        self._batch = MicroBatch(batch.rows, batch.features.clone(), targets, batch.weights.clone())
        self._counts = counts.clone()
        self._graph, another = torch.cuda.CUDAGraph(), next(iter(_GRAPHS), None)
        with torch.cuda.graph(self._graph, another.pool() if another else None, capture_error_mode="thread_local"):
            self._sums = step([self._batch], self._counts)
        _GRAPHS.add(self._graph)

    def replay(self, batch: MicroBatch, counts: Tensor) -> Tensor:
        self._batch.features.copy_(batch.features)
        self._batch.weights.copy_(batch.weights)
        for name, values in batch.targets.items():
            self._batch.targets[name].copy_(values)
        self._counts.copy_(counts)
        self._graph.replay()
        return self._sums.clone()


class Replays:
    """Takes steps, from a recording once a shape of batch has come a few times."""

    def __init__(self) -> None:
        self._seen: Counter[torch.Size] = Counter()
        self._recordings: dict[torch.Size, _Recording] = {}

    def take(self, step: Step, batch: list[MicroBatch], counts: Tensor) -> Tensor:
        """`step` must be the same each time, and never wait for the GPU."""
        if len(batch) > 1:
            return step(batch, counts)
        [rows], shape = batch, batch[0].features.shape
        self._seen[shape] += 1
        if shape not in self._recordings:
            if self._seen[shape] <= PLAIN_STEPS or len(self._recordings) == MOST_SHAPES:
                return step(batch, counts)
            self._recordings[shape] = _Recording(step, rows, counts)
        return self._recordings[shape].replay(rows, counts)
