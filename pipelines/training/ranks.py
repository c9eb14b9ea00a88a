"""The other ranks of a training run, if there are any."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from pipelines.base.errors import explain

T = TypeVar("T")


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
