"""Setting up the process that a worker runs in."""

import ctypes
import platform

import pyarrow as pa
import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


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
