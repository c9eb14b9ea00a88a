"""A task: some shards for a worker to run on. Every task is safe to repeat."""

import pickle
import socket
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import cloudpickle
import torch

from pipelines.base.errors import RiskheadsError, explain
from pipelines.runtime.cluster import missing_paths, not_shared
from pipelines.runtime.device import claim_device, gpu_problem, unusable_gpu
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


@dataclass(frozen=True)
class Outcome:
    cost: int  # of the task
    result: Any = None
    error: RiskheadsError | None = None  # as a value, since Ray would retry an exception and bury it in its own


def cost_of(task: list[Shard]) -> int:
    return sum(shard.cost for shard in task)


@dataclass(frozen=True)
class RemoteWorker:
    """A worker in one of Ray's actors."""

    worker: Worker[Any]
    threads: int
    on_gpu: bool
    shared_paths: list[str]

    @cached_property
    def _device(self) -> torch.device:
        if self.on_gpu and (problem := gpu_problem()):
            raise unusable_gpu(problem)
        if missing := missing_paths(self.shared_paths):
            raise not_shared(missing[0], socket.gethostname())
        return claim_device(self.threads, self.on_gpu)

    def run(self, task: bytes) -> bytes:
        """From a pickled list of shards to a pickled Outcome."""
        shards = pickle.loads(task)
        try:
            outcome = Outcome(cost_of(shards), run_task(self.worker, shards, self._device))
        except Exception as error:
            if not (expected := explain(error)):
                raise
            outcome = Outcome(cost_of(shards), error=expected)
        return bytes(cloudpickle.dumps(outcome))
