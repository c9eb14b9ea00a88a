"""Which parts a model has not published before. In a growing cache, the older rows would hide their drift."""

from collections.abc import Iterable

from pipelines.base.storage import Location, digest
from pipelines.data.part import Part

PUBLICATIONS_KEPT = 5


class Arrivals:
    def __init__(self, saved_scores: Location, parts: Iterable[Part]) -> None:
        self._folder = saved_scores / "published"
        self._identities = {part: part.identity for part in parts}
        known = {identity for record in self._records() for identity in record.read_json() or ()}
        self.parts = {part for part, identity in self._identities.items() if identity not in known}

    def _records(self) -> list[Location]:
        """Newest first."""
        found = sorted(self._folder.files().values(), key=lambda info: -info.mtime_ns)
        return [self._folder.at(info.path) for info in found if info.base_name.startswith("parts-")]

    def mark_published(self, out: Location) -> None:
        (self._folder / f"parts-{digest(out)}.json").write_json(list(self._identities.values()))
        for record in self._records()[PUBLICATIONS_KEPT:]:
            record.delete()
