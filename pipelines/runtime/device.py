"""Setting up the process that a worker runs in."""

import ctypes
import platform
import socket
import warnings

import pyarrow as pa
import torch

from pipelines.base.errors import RiskheadsError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
GPU_REMEDY = "Install a build of torch that suits the NVIDIA driver there, or update the driver."


def claim_device(threads: int, gpu: bool) -> torch.device:
    """Keep to the cores that Ray gave this worker, and return the device to compute on."""
    torch.set_num_threads(threads)
    pa.set_cpu_count(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor is mapped afresh and faulted in, page by page, on every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own arena ignores those settings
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
        cause = str(error).strip().partition("\n")[0].rstrip(".")
    return f"torch {torch.__version__} can't use the GPU of {socket.gethostname()}: {cause}."


def unusable_gpu(problem: str) -> RiskheadsError:
    return RiskheadsError(
        f"Ray gave a worker a GPU, but {problem}", f"{GPU_REMEDY} To work on CPUs instead, unset RISKHEADS_MAX_GPUS."
    )
