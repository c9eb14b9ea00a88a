"""The ranks of a training run, of which this process is one."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from heads.rows import Array
from pipelines.base.errors import explain
from pipelines.training.epoch_plan import EMPTY

T = TypeVar("T")
ROW = "row"


class Ranks:
    def __init__(self) -> None:
        together = dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def total(self, values: Tensor) -> Array:
        total: Array = np.sum(self.gather(values.tolist()), axis=0)
        return total

    def together(self, action: Callable[[], T], retry_io: bool = False) -> T:
        """Run `action`. An expected error on any rank is raised on all, so that none is left waiting.

        With `retry_io`, a storage failure is left to bring this rank down, which restarts the run.
        """
        result: Any = None
        expected = None
        try:
            result = action()
        except Exception as error:
            if (retry_io and isinstance(error, OSError)) or not (expected := explain(error)):
                raise
        if failure := next(filter(None, self.gather(expected)), None):
            raise failure
        outcome: T = result
        return outcome

    def on_the_first(self, action: Callable[[], None]) -> None:
        self.together(action if self.rank == 0 else lambda: None)

    def in_step(self, loads: Iterator[T]) -> Iterator[T]:
        """Each of the `loads`, once every rank has its own."""
        while (loaded := self.together(lambda: next(loads, None), retry_io=True)) is not None:
            yield loaded

    def gather_rows(self, pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """All ranks' values in the order of their ROW, without the rows that only filled up a batch."""
        if not pieces:
            return {}
        joined = _joined(self.gather(_joined(pieces)))
        fillers = int((joined[ROW] == EMPTY).sum())
        order = joined[ROW].argsort()[fillers:]
        return {name: values[order] for name, values in joined.items()}


def _joined(pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([piece[name] for piece in pieces]).cpu() for name in pieces[0]}
