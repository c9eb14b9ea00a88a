"""How many workers a pool has, and with what."""

import math
from typing import NamedTuple

from pipelines.base.errors import UsageError
from pipelines.runtime.capacity import Capacity
from pipelines.runtime.workers import Workers

# The head waits for data on a GPU, so several readers share one.
MAX_WORKERS_PER_GPU = 4


class PoolLayout(NamedTuple):
    workers: int
    threads: int
    gpu_share: float


def pool_layout(capacity: Capacity, tasks: int, wants_gpu: bool, asked: Workers | None) -> PoolLayout:
    """One-thread workers are the fastest on CPUs."""
    per_gpu = min(MAX_WORKERS_PER_GPU, max(1, capacity.cpus_per_gpu))
    on_gpu = wants_gpu and capacity.gpus > 0
    room = capacity.gpus * per_gpu if on_gpu else capacity.cpus
    if asked and asked.least > room and not capacity.may_grow:
        raise UsageError(f"{asked.least} workers don't fit: Ray has room for {room}.", "Ask for fewer --workers.")
    if capacity.may_grow and not on_gpu:
        room = max(room, asked.most if asked else MAX_WORKERS_PER_GPU * max(1, capacity.gpus))
    workers = min(room, tasks, asked.most if asked else room)
    if on_gpu:
        return PoolLayout(workers, threads=1, gpu_share=math.floor(100 / per_gpu) / 100)
    is_one_machine = len(capacity.cpus_by_node) == 1 and not capacity.may_grow
    return PoolLayout(workers, threads=room // workers if is_one_machine else 1, gpu_share=0)
