"""The cores and the GPU that a worker computes on."""

import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import torch

from pipelines.base.errors import RiskheadsError, first_line
from pipelines.base.process_state import WhileInUse
from pipelines.runtime.allocator import reuse_large_blocks

GPU_REMEDY = "Install a build of torch that suits the NVIDIA driver there, or update the driver."


def claim_device(threads: int, gpu: bool) -> torch.device:
    """In a process of Ray's: keep to the cores that it gave this worker, and return the device to compute on."""
    use_threads(threads)
    reuse_large_blocks()
    return local_device(gpu)


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    pa.set_cpu_count(count)


@WhileInUse
@contextmanager
def borrowed_cores() -> Iterator[int]:
    """How many threads the caller lets torch use. Afterwards it has them again, whatever `use_threads` was told."""
    for_torch, for_arrow = torch.get_num_threads(), pa.cpu_count()
    try:
        yield for_torch
    finally:
        torch.set_num_threads(for_torch)
        pa.set_cpu_count(for_arrow)


def local_device(gpu: bool) -> torch.device:
    if gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gpu_problem() -> str | None:
    """Why torch can't use this machine's GPU, if it can't. Ray counts GPUs without asking torch."""
    with warnings.catch_warnings(action="ignore"):  # the error below says the same
        if torch.cuda.is_available():
            return None
    cause = "it finds no CUDA device"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        cause = first_line(error).rstrip(".")
    return f"torch {torch.__version__} can't use the GPU of {socket.gethostname()}: {cause}."


def unusable_gpu(problem: str) -> RiskheadsError:
    return RiskheadsError(
        f"Ray gave a worker a GPU, but {problem}", f"{GPU_REMEDY} To work on CPUs instead, unset RISKHEADS_MAX_GPUS."
    )
