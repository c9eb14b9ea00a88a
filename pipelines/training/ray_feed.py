"""In a rank: its stream of features, through Ray Data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from pipelines.runtime.ray_pool import quiet_context
from pipelines.training.feature_reads import RowGroupRead, fetch

READS_PER_TASK = 4
STREAM_BUFFER_BYTES = 128 << 20


class _PlannedReads(ray.data.Datasource):  # type: ignore[misc]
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
    context = quiet_context(ordered=True)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=STREAM_BUFFER_BYTES
    )
    starts = range(0, len(reads), READS_PER_TASK)
    tasks: list[Callable[[], Iterable[pa.Table]]] = [
        update_wrapper(partial(fetch, reads[start : start + READS_PER_TASK]), fetch)  # Ray asks large ones their name
        for start in starts
    ]
    dataset = ray.data.read_datasource(
        _PlannedReads(tasks),
        override_num_blocks=len(tasks),
        compute=ray.data.TaskPoolStrategy(size=readers),
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
