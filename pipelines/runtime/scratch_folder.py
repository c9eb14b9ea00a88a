"""The folder of a private Ray. Its command holds a lock in it, which the kernel frees however the command ends."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

PARENT, PREFIX = Path("/tmp"), "rh"  # short: the folder holds Unix sockets
LOCK = "riskheads.lock"


def claim(parent: Path = PARENT) -> Path:
    """A new folder, in use until this process ends."""
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    unnamed = folder / f"{LOCK}.new"  # under its own name, it must never be seen unlocked
    fcntl.flock(os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
    unnamed.rename(folder / LOCK)
    return folder


def clear_abandoned(parent: Path = PARENT) -> None:
    """Delete the folders that this user's killed commands left."""
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # it has no lock and so isn't ours, or the lock is held
            if folder.lstat().st_uid == os.getuid():
                with (folder / LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
