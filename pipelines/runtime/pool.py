"""Run a worker over tasks: on Ray, or right here when starting Ray would take longer than the work."""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from queue import Empty, Queue
from threading import Thread
from typing import Any, TypeVar

import torch

from pipelines.base.errors import RiskheadsError, UsageError
from pipelines.base.progress import progress
from pipelines.runtime.cluster import Capacity, Cluster, Watchdog
from pipelines.runtime.device import claim_device
from pipelines.runtime.task import Worker, run_task
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard

R = TypeVar("R")
IN_PROCESS_BYTES = 8 << 30
CORES = torch.get_num_threads()
MAX_THREAD_WORKERS = 8  # more would queue for the interpreter
# The head waits for data on a GPU, so several readers share one.
MAX_WORKERS_PER_GPU = 4


def run_tasks(
    cluster: Cluster,
    worker: Worker[R],
    tasks: Sequence[list[Shard]],
    title: str,
    *,
    writes_to: Location | None = None,
    wants_gpu: bool = False,
    workers: Workers | None = None,
) -> list[R]:
    """The results, in no particular order."""
    if not tasks:
        return []
    costs = [sum(shard.cost for shard in task) for task in tasks]
    total = sum(costs)
    outcomes: Generator[tuple[int, Any], None, None]
    if cluster.is_private and workers is None and total <= IN_PROCESS_BYTES:
        outcomes = _map_on_threads(worker, tasks, wants_gpu)
    else:
        shared = [*filter(None, [writes_to]), tasks[0][0].file, tasks[-1][-1].file]
        cluster.require_shared(shared)
        size, threads, gpu_share = pool_layout(cluster.capacity(wants_gpu), len(tasks), wants_gpu, workers)
        from pipelines.runtime.ray_pool import map_on_pool

        paths = [location.path for location in shared if location.is_local]
        outcomes = _watched(map_on_pool(worker, tasks, size, threads, gpu_share, paths))
    results, done = [], 0
    with progress(title) as update, closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, RiskheadsError):
                raise outcome
            results.append(outcome)
            done += costs[index]
            update(done / total, "")
    return results


def _map_on_threads(
    worker: Worker[R], tasks: Sequence[list[Shard]], wants_gpu: bool
) -> Generator[tuple[int, R], None, None]:
    size = min(CORES, len(tasks), MAX_THREAD_WORKERS)
    device, pool = claim_device(CORES // size, wants_gpu), ThreadPoolExecutor(size)
    try:
        indexes = {pool.submit(run_task, worker, task, device): index for index, task in enumerate(tasks)}
        yield from ((indexes[future], future.result()) for future in as_completed(indexes))
    finally:
        pool.shutdown(cancel_futures=True)
        claim_device(CORES, gpu=False)


def pool_layout(capacity: Capacity, tasks: int, wants_gpu: bool, workers: Workers | None) -> tuple[int, int, float]:
    """Workers, threads for each, and each one's share of a GPU. One-thread workers are the fastest on CPUs."""
    per_gpu = min(MAX_WORKERS_PER_GPU, max(1, capacity.cpus_per_gpu))
    on_gpu = wants_gpu and capacity.gpus > 0
    room = capacity.gpus * per_gpu if on_gpu else capacity.cpus
    if workers and workers.least > room and not capacity.may_grow:
        raise UsageError(f"{workers.least} workers don't fit: Ray has room for {room}.", "Ask for fewer --workers.")
    if capacity.may_grow and not on_gpu:
        room = max(room, workers.most if workers else MAX_WORKERS_PER_GPU * max(1, capacity.gpus))
    size = min(room, tasks, workers.most if workers else room)
    if on_gpu:
        return size, 1, math.floor(100 / per_gpu) / 100
    threads = 1 if len(capacity.cpus_by_node) != 1 or capacity.may_grow else room // size
    return size, threads, 0


def _watched(outcomes: Iterator[tuple[int, Any]]) -> Generator[tuple[int, Any], None, None]:
    """Ray Data waits on a thread, leaving this one free for Ctrl-C and for the watchdog."""
    arrived: Queue[tuple[int, Any] | BaseException | None] = Queue()
    abandoned = False

    def drain() -> None:
        try:
            for outcome in outcomes:
                arrived.put(outcome)
                if abandoned or isinstance(outcome[1], RiskheadsError):
                    break
            arrived.put(None)
        except BaseException as error:
            arrived.put(error)
        finally:
            getattr(outcomes, "close", lambda: None)()  # frees the actors for the night's next model

    Thread(target=drain, daemon=True).start()
    watchdog = Watchdog("workers")
    try:
        while True:
            try:
                item = arrived.get(timeout=1)
            except Empty:
                watchdog.check()
                continue
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            watchdog.feed()
            yield item
    finally:
        abandoned = True
