"""`forget` deletes data files at once. It marks each first, so that a reader can tell that from damage."""

from collections.abc import Callable, Collection
from typing import TypeVar

from pipelines.base.errors import RiskheadsError
from pipelines.base.progress import note
from pipelines.storage.location import Location

T = TypeVar("T")
RECORDS, PENDING = "_riskheads", "pending"
ATTEMPTS = 3


class RowsForgotten(RiskheadsError):
    """The cache that was being read has changed."""


def _marker(file: Location) -> Location:
    return file.parent / RECORDS / PENDING / f"{file.name}.erased"


def erase(file: Location) -> None:
    _marker(file).write(b"\n")
    file.delete()


def require_not_erased(files: Collection[Location]) -> None:
    for folder in {_marker(file).parent for file in files}:
        markers = folder.files()
        if erased := [file for file in files if _marker(file).name in markers and _marker(file).parent == folder]:
            raise RowsForgotten(f"Rows of {erased[0].parent} were forgotten meanwhile.", "Run the command again.")


def again_if_forgotten(work: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS - 1):
        try:
            return work()
        except RowsForgotten as change:
            note(f"{change.problem} Starting again without them")
    return work()
