"""Taking turns, where the storage allows it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from filelock import FileLock, Timeout

from pipelines.storage.location import Location


def exclusive(lock: Location) -> AbstractContextManager[Any]:
    """Waits for whoever holds it. It ends with its process, however that ends. Object stores have no lock."""
    lock.parent.make_folder()
    return FileLock(lock.path) if lock.is_local else nullcontext()


def is_held(lock: Location) -> bool:
    if not lock.is_local:
        return False
    try:
        with FileLock(lock.path, blocking=False):
            return False
    except Timeout:
        return True
