"""The file for what one call's libraries and child processes print, and for tracebacks."""

import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from pipelines.base.errors import UsageError
from pipelines.base.process_state import safe_traceback
from pipelines.base.redaction import redact_file
from pipelines.storage.location import Location


class Log:
    """It exists only once something has opened it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.path = Path(folder.path, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex}.log")

    def open(self) -> TextIO:
        self.folder.require_writable("That is in the workspace: choose another with --workspace.")
        self.folder.make_folder()
        return self.path.open("a", errors="backslashreplace")

    def add_traceback(self, error: BaseException) -> str:
        """Returns where to find it, as a remedy."""
        with suppress(OSError, UsageError), self.open() as file:
            print(safe_traceback(error), file=file)
        return f"The traceback is in {self.path}."

    def close(self) -> None:
        with suppress(OSError):
            if self.path.stat().st_size:
                redact_file(self.path)  # native code and child processes write there without `logging`
            else:
                self.path.unlink()
