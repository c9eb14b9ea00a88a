"""Where one entry of a nightly file puts its nights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import islice
from pathlib import Path

from pipelines.drift import recent
from pipelines.nightly.config import DATE_FIELD
from pipelines.scoring.nights import PARTITION, NightFolder, PublishedNight, as_date, published_nights
from pipelines.storage.location import Location
from pipelines.storage.workspace import Workspace


def place_on(night: date, path: str, base: Path) -> Location:
    return Location.of(path.replace(DATE_FIELD, night.isoformat()), base)


@dataclass(frozen=True)
class Output:
    path: str  # as the file has it
    base: Path

    def of(self, night: date) -> Location:
        place, partition = place_on(night, self.path, self.base), f"{PARTITION}{night}"
        return place if place.name == partition else place / partition

    @property
    def root(self) -> Location:
        """The folder that has all its nights."""
        folder, other = self.of(date.min), self.of(date.max)
        while not folder.contains(other) and folder != folder.parent:
            folder = folder.parent
        return folder

    def published(self) -> list[PublishedNight]:
        return [night for night in published_nights(self.root) if night.file.parent == self.of(night.date)]

    def folders_before(self, tonight: date, workspace: Workspace, model_name: str) -> list[NightFolder]:
        """The workspace's, of the last few nights that it published, oldest first."""
        found = self._latest_folders(workspace, model_name, lambda night: night < tonight)
        return list(islice(found, recent.NIGHTS))[::-1]

    def folders_after(self, tonight: date, workspace: Workspace, model_name: str) -> list[NightFolder]:
        return list(islice(self._latest_folders(workspace, model_name, lambda night: night > tonight), recent.NIGHTS))

    def _latest_folders(self, workspace: Workspace, name: str, wanted: Callable[[date], bool]) -> Iterator[NightFolder]:
        nights = filter(None, (as_date(info.base_name) for info in reversed(workspace.nights.entries())))
        folders = (NightFolder.of(workspace, night, name, self.of(night)) for night in nights if wanted(night))
        return (folder for folder in folders if folder.record())
