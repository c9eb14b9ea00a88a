"""Run a worker over tasks: on Ray, or right here when starting Ray would take longer than the work."""

import pickle
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import TypeVar

import cloudpickle

from pipelines.base.progress import progress
from pipelines.runtime.cluster import Cluster
from pipelines.runtime.device import borrowed_cores, local_device, use_threads
from pipelines.runtime.pool_layout import pool_layout
from pipelines.runtime.task import Outcome, RemoteWorker, Worker, cost_of, run_task
from pipelines.runtime.watchdog import Watchdog
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard

R = TypeVar("R")
Outcomes = Generator[Outcome, None, None]
IN_PROCESS_BYTES = 8 << 30
MAX_THREAD_WORKERS = 8  # more would queue for the interpreter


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
    total = sum(map(cost_of, tasks))
    if cluster.is_private and workers is None and total <= IN_PROCESS_BYTES:
        outcomes = on_threads(worker, tasks, wants_gpu)
    else:
        outcomes = _on_ray(cluster, worker, tasks, writes_to, wants_gpu, workers)
    results, done = [], 0
    with progress(title) as update, closing(outcomes):
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
            results.append(outcome.result)
            done += outcome.cost
            update(done / total, "")
    return results


def on_threads(worker: Worker[R], tasks: Sequence[list[Shard]], wants_gpu: bool) -> Outcomes:
    with borrowed_cores as cores:
        size = min(cores, len(tasks), MAX_THREAD_WORKERS)
        use_threads(cores // size)
        device, pool = local_device(wants_gpu), ThreadPoolExecutor(size)
        try:
            costs = {pool.submit(run_task, worker, task, device): cost_of(task) for task in tasks}
            for future in as_completed(costs):
                yield Outcome(costs[future], future.result())
        finally:
            pool.shutdown(cancel_futures=True)


def _on_ray(
    cluster: Cluster,
    worker: Worker[R],
    tasks: Sequence[list[Shard]],
    writes_to: Location | None,
    wants_gpu: bool,
    workers: Workers | None,
) -> Outcomes:
    shared = [tasks[0][0].file, tasks[-1][-1].file]
    if writes_to:
        shared.insert(0, writes_to)
    cluster.require_shared(shared)
    layout = pool_layout(cluster.capacity(wants_gpu), len(tasks), wants_gpu, workers)
    local_paths = [location.path for location in shared if location.is_local]
    remote = cloudpickle.dumps(RemoteWorker(worker, layout.threads, layout.gpu_share > 0, local_paths))
    watchdog = Watchdog("workers")
    pickled_tasks = [pickle.dumps(task) for task in tasks]
    function = "pipelines.runtime.ray_pool:map_on_pool"
    return _unpickled(
        cluster.connected().stream(function, remote, pickled_tasks, layout, tick=watchdog.check), watchdog
    )


def _unpickled(stream: Generator[bytes, None, None], watchdog: Watchdog) -> Outcomes:
    with closing(stream):
        for outcome in stream:
            watchdog.feed()
            yield pickle.loads(outcome)
