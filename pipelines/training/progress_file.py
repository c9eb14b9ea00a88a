"""How the ranks tell the driver where they are: through a file, since Ray Train's own report is a barrier."""

import time
from contextlib import suppress

from heads.checksums import encode_record
from pipelines.base.result import Result
from pipelines.registry.model_history import Epoch
from pipelines.storage.location import Location
from pipelines.storage.records import read_derived
from pipelines.training.checkpoint import FORMAT_VERSION


class Progress(Result):
    done: float
    history: list[Epoch]
    time: float  # so that a long load is progress too


class ProgressFile:
    def __init__(self, file: Location) -> None:
        self._file, self._next_write = file, 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write

    def write(self, done: float, history: list[Epoch], every_seconds: float) -> None:
        progress = Progress(done=done, history=history, time=time.time())
        with suppress(OSError):  # only the display suffers; a checkpoint reports the cause
            self._file.write(encode_record(progress.to_dict(), FORMAT_VERSION))
        self._next_write = time.monotonic() + every_seconds

    def read(self) -> Progress | None:
        with suppress(OSError):
            if stored := read_derived(self._file, FORMAT_VERSION):
                return Progress.model_validate(stored)
        return None
