"""A task: some shards for a worker to run on. Every task is safe to repeat."""

import time
from typing import Protocol, TypeVar

import torch

from pipelines.storage.location import is_remote_failure
from pipelines.storage.shard import Shard

R = TypeVar("R", covariant=True)
RETRY_PAUSES = (2, 20)


class Worker(Protocol[R]):
    def run(self, shards: list[Shard], device: torch.device) -> R: ...


def run_task(worker: Worker[R], shards: list[Shard], device: torch.device) -> R:
    """One bad moment of an object store must not end a night's run."""
    for pause in RETRY_PAUSES:
        try:
            return worker.run(shards, device)
        except OSError as error:
            if not is_remote_failure(error):
                raise
            time.sleep(pause)
    return worker.run(shards, device)
