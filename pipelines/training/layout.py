"""How many training workers, with how many cores each."""

from dataclasses import dataclass
from typing import Self

from pipelines.base.errors import UsageError
from pipelines.runtime.capacity import Capacity
from pipelines.runtime.workers import Workers

MAX_THREADS = 32
# Under this many multiply-adds in a rank's step, exchanging gradients costs more than another rank saves.
WORK_PER_CPU_RANK = 2e10
BYTES_PER_GPU_RANK = 8 << 30


@dataclass(frozen=True)
class TrainLayout:
    workers: Workers
    threads: int
    gpu: bool

    def __str__(self) -> str:
        least, most = self.workers.least, self.workers.most
        count = f"{least} to {most}" if least < most else str(most)
        return f"{count} x " + ("1 GPU" if self.gpu else f"{self.threads} CPU")

    @property
    def readers(self) -> int:
        return min(self.threads, 4)

    @classmethod
    def plan(cls, capacity: Capacity, asked: Workers | None, step_work: float, data_bytes: int) -> Self:
        """Unasked: on CPUs, a worker for each node with all its cores; on GPUs, enough to hold the data."""
        if capacity.gpus:
            count = min(capacity.gpus, 1 + data_bytes // BYTES_PER_GPU_RANK)
            workers = _within(asked or Workers(count, count), capacity.gpus, "GPUs", may_grow=False)
            return cls(workers, max(1, min(capacity.cpus_per_gpu, MAX_THREADS)), gpu=True)
        count = max(1, min(len(capacity.cpus_by_node), int(step_work // WORK_PER_CPU_RANK)))
        workers = _within(asked or Workers(count, count), capacity.cpus, "CPUs", capacity.may_grow)
        wanted = min(workers.most, capacity.cpus)
        for threads in range(MAX_THREADS, 1, -1):
            room = sum(cpus // threads for cpus in capacity.cpus_by_node)
            if room >= max(wanted, 1):
                return cls(workers, threads, gpu=False)
        return cls(workers, threads=1, gpu=False)


def _within(workers: Workers, room: int, what: str, may_grow: bool) -> Workers:
    if workers.least > room and not may_grow:
        raise UsageError(
            f"{workers.least} workers can't be scheduled: Ray has {room} {what}.", f"Use --workers {room} or fewer."
        )
    return workers
