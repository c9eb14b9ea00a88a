"""Where one entry of a nightly file puts its nights."""

from dataclasses import dataclass
from datetime import date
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
        names = [info.base_name for info in workspace.nights.entries() if info.base_name < tonight.isoformat()]
        folders: list[NightFolder] = []
        for name in reversed(names):
            if len(folders) < recent.NIGHTS and (night := as_date(name)):
                folder = NightFolder.of(workspace, night, model_name, self.of(night))
                folders += [folder] if folder.record() else []
        return folders[::-1]
