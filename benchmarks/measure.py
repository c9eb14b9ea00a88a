"""Time a whole process, and watch the memory of all that it starts."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

LIMIT_SECONDS = 240


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float  # private memory, summed over the processes: no page cache and no object store


def measure(command: Sequence[object], env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
        while not _ends_within(process, 0.25):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, family)))
            if time.perf_counter() - started > LIMIT_SECONDS:
                process.kill()
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} exited with {process.returncode}:\n{log.read()[-3000:]}")
    return Measured(seconds, peak / 2**30)


def _ends_within(process: psutil.Popen, seconds: float) -> bool:
    with suppress(psutil.TimeoutExpired):
        process.wait(seconds)
        return True
    return False
