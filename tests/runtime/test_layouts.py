import pytest

from pipelines.base.errors import UsageError
from pipelines.runtime.capacity import Capacity
from pipelines.runtime.pool_layout import pool_layout
from pipelines.runtime.workers import Workers
from pipelines.training.layout import TrainLayout

LAPTOP = Capacity([2], gpus=0, cpus_per_gpu=4, may_grow=False)
CPU_NODES = Capacity([8, 8, 4], gpus=0, cpus_per_gpu=4, may_grow=False)
NO_GPU_YET = Capacity([], gpus=4, cpus_per_gpu=4, may_grow=True)
HEAVY, LIGHT, GIB = 3e11, 1e8, 2**30


@pytest.mark.parametrize(
    ("capacity", "asked", "work", "size", "expected"),
    [
        (LAPTOP, None, HEAVY, GIB, "1 x 2 CPU"),
        (LAPTOP, "2", LIGHT, GIB, "2 x 1 CPU"),
        (LAPTOP, "1:4", LIGHT, GIB, "1 to 4 x 1 CPU"),
        (CPU_NODES, None, LIGHT, GIB, "1 x 8 CPU"),
        (CPU_NODES, None, HEAVY, GIB, "3 x 4 CPU"),
        (NO_GPU_YET, None, HEAVY, GIB, "1 x 1 GPU"),
        (NO_GPU_YET, None, HEAVY, 100 * GIB, "4 x 1 GPU"),
    ],
)
def test_training(capacity, asked, work, size, expected):
    assert str(TrainLayout.plan(capacity, Workers.parse(asked), work, size)) == expected


def test_scoring():
    assert pool_layout(LAPTOP, 50, True, None) == (2, 1, 0)
    assert pool_layout(LAPTOP, 1, True, None) == (1, 2, 0)
    assert pool_layout(CPU_NODES, 50, True, None) == (20, 1, 0)
    assert pool_layout(NO_GPU_YET, 50, True, None) == (16, 1, 0.25)


def test_what_cannot_be_scheduled_is_refused():
    with pytest.raises(UsageError, match="Ray has 4 GPUs"):
        TrainLayout.plan(NO_GPU_YET, Workers(5, 5), HEAVY, GIB)
    with pytest.raises(UsageError, match="room for 2"):
        pool_layout(LAPTOP, 50, True, Workers(3, 3))
