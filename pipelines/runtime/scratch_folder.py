"""The folder of a child process. Its supervisor holds a lock in it, which the kernel frees however that ends."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

PARENT, PREFIX = Path("/tmp"), "rh"  # short: the folder holds Unix sockets
LOCK = "riskheads.lock"


class ScratchFolder:
    """A new one, in use for as long as any process has `lock` open."""

    def __init__(self, parent: Path = PARENT) -> None:
        _clear_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        unnamed = self.path / f"{LOCK}.new"  # under its own name, it must never be seen unlocked
        self.lock = unnamed.open("w")
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        unnamed.rename(self.path / LOCK)


def _clear_abandoned(parent: Path) -> None:
    """Delete the folders of this user's supervisors that were killed."""
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # it has no lock and so isn't ours, or the lock is held
            if folder.lstat().st_uid == os.getuid():
                with (folder / LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
