"""In the child process: a pool of Ray Data actors. Tasks and their outcomes pass through as bytes.

So this process never imports torch, and only lists of shards go through Ray: the actors read for themselves.
"""

import logging
import os
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.data

from pipelines.runtime.pool_layout import PoolLayout


def quiet_context(ordered: bool) -> ray.data.DataContext:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = ordered
    logging.getLogger("ray.data").setLevel(logging.WARNING)
    return context


class _Actor:
    def __init__(self, worker: list[Any], threads: int) -> None:
        """`worker` has the reference to a pickled `RemoteWorker`. Out of a list, Ray would fetch it too soon."""
        os.environ["POLARS_MAX_THREADS"] = str(threads)  # read when Polars is imported
        self._worker = pickle.loads(ray.get(worker[0]))

    def __call__(self, batch: pa.Table) -> pa.Table:
        return pa.table({"outcome": [self._worker.run(task) for task in batch["task"].to_pylist()]})


def map_on_pool(worker: bytes, tasks: list[bytes], layout: PoolLayout) -> Iterator[bytes]:
    """The outcomes, as they finish."""
    quiet_context(ordered=False)
    dataset = ray.data.from_items([{"task": task} for task in tasks], override_num_blocks=len(tasks))
    outcomes = dataset.map_batches(
        _Actor,
        fn_constructor_args=([ray.put(worker)], layout.threads),
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=layout.workers, initial_size=layout.workers, max_tasks_in_flight_per_actor=2
        ),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=0 if layout.gpu_share else layout.threads,
        num_gpus=layout.gpu_share,
    )
    for batch in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from batch["outcome"].to_pylist()
