"""Ray Data, in its two uses: a pool of workers that read for themselves, and a rank's stream of features."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

import pyarrow as pa
import ray
import ray.cloudpickle
import ray.data
from ray.data.block import BlockMetadata

from pipelines.base.errors import explain
from pipelines.runtime.cluster import not_shared
from pipelines.runtime.device import claim_device, gpu_problem, unusable_gpu
from pipelines.runtime.task import run_task
from pipelines.training.feature_reads import RowGroupRead, fetch

READS_PER_TASK = 4
STREAM_BUFFER_BYTES = 128 << 20


def _configure(ordered: bool) -> ray.data.DataContext:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = ordered
    logging.getLogger("ray.data").setLevel(logging.WARNING)
    return context


class _Pooled:
    """Lives in an actor. Expected errors travel as values: as exceptions, Ray would bury them in its own."""

    def __init__(self, shipped: list[Any], threads: int, gpu: bool, shared_paths: list[str]) -> None:
        os.environ["POLARS_MAX_THREADS"] = str(threads)  # read when Polars is imported
        self._gpu_problem = gpu_problem() if gpu else None
        self._worker, self._device = ray.get(shipped[0]), claim_device(threads, gpu)
        self._unseen = [path for path in shared_paths if not os.path.exists(path)]  # noqa: PTH110

    def __call__(self, batch: pa.Table) -> pa.Table:
        outcomes = []
        for task in batch["task"].to_pylist():
            index, shards = ray.cloudpickle.loads(task)
            try:
                if self._gpu_problem:
                    raise unusable_gpu(self._gpu_problem)
                if self._unseen:
                    raise not_shared(self._unseen[0], socket.gethostname())
                outcome = run_task(self._worker, shards, self._device)
            except Exception as error:
                if not (outcome := explain(error)):
                    raise
            outcomes.append(ray.cloudpickle.dumps((index, outcome)))
        return pa.table({"outcome": outcomes})


def map_on_pool(
    worker: Any, tasks: Sequence[Any], size: int, threads: int, gpu_share: float, shared_paths: list[str]
) -> Iterator[tuple[int, Any]]:
    """Each task's index and `worker.run(task, device)`, as they finish. Only task lists pass through Ray."""
    _configure(ordered=False)
    items = [{"task": ray.cloudpickle.dumps(task)} for task in enumerate(tasks)]
    outcomes = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
        _Pooled,
        fn_constructor_args=([ray.put(worker)], threads, gpu_share > 0, shared_paths),
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=size, initial_size=size, max_tasks_in_flight_per_actor=2
        ),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=0 if gpu_share else threads,
        num_gpus=gpu_share,
    )
    for batch in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from map(ray.cloudpickle.loads, batch["outcome"].to_pylist())


class _Planned(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, tasks: list[Callable[[], Iterable[pa.Table]]]) -> None:
        super().__init__()
        self._tasks = tasks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        return [ray.data.ReadTask(task, unknown) for task in self._tasks]


def stream_features(reads: Sequence[RowGroupRead], readers: int) -> Iterator[pa.Table]:
    """Read on this node, in order. The tasks claim no core, so training workers can't starve them."""
    context = _configure(ordered=True)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=STREAM_BUFFER_BYTES
    )
    starts = range(0, len(reads), READS_PER_TASK)
    tasks: list[Callable[[], Iterable[pa.Table]]] = [
        update_wrapper(partial(fetch, reads[start : start + READS_PER_TASK]), fetch)  # Ray asks large ones their name
        for start in starts
    ]
    dataset = ray.data.read_datasource(
        _Planned(tasks),
        override_num_blocks=len(tasks),
        compute=ray.data.TaskPoolStrategy(size=readers),
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
