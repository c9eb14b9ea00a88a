"""The nights in a nightly `to` folder, and what the workspace records of each."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import Self

from pydantic import ValidationError

from pipelines.base.digest import digest
from pipelines.base.errors import UsageError
from pipelines.base.result import ModelResult
from pipelines.drift.recent import PastNight
from pipelines.drift.results import Drift
from pipelines.scoring import output
from pipelines.scoring.output import Provenance
from pipelines.storage.location import Location
from pipelines.storage.shard import fingerprint
from pipelines.storage.threads import in_threads
from pipelines.storage.workspace import Workspace

PARTITION = "date="
SHADOW_FILE = re.compile(r"shadow-v(\d+)\.parquet")
RECORD_FILE, ORIGINS_FILE = "published.json", "origins.json"


class NightRecord(ModelResult):
    """As much of a night's ScoreResult as later commands need."""

    scores: str
    bands: dict[str, int]
    drift: Drift
    rows_new: int | None = None
    config: str | None = None  # the nightly file
    has_later_rows: bool = False  # it was scored again from an input that had grown

    @property
    def has_old_rows(self) -> bool:
        return self.has_later_rows or (self.rows_new is not None and self.rows_new < sum(self.bands.values()))


@dataclass(frozen=True)
class NightFolder:
    """Kept for good: a night's record, and its rejected rows, replaced scores and shadow scores."""

    root: Location

    @classmethod
    def of(cls, workspace: Workspace, night: date, model_name: str, out: Location) -> Self:
        """One model may publish to several places in a night."""
        return cls(workspace.night(night.isoformat()) / f"{model_name}-{digest(str(out))[:8]}")

    @classmethod
    def every(cls, workspace: Workspace) -> list[Self]:
        """Oldest first."""
        nights = [workspace.nights.at(info.path) for info in workspace.nights.entries() if as_date(info.base_name)]
        inside = [info for entries in in_threads(Location.entries, nights) for info in entries]
        return [cls(workspace.nights.at(info.path)) for info in inside if not info.is_file]

    @property
    def date(self) -> str:
        return self.root.parent.name

    def write(self, record: dict[str, object], origins: Set[str]) -> None:
        (self.root / ORIGINS_FILE).write_json(sorted(origins))
        (self.root / RECORD_FILE).write_json(record)

    def record(self) -> NightRecord | None:
        with suppress(FileNotFoundError, ValidationError):
            return NightRecord.model_validate_json((self.root / RECORD_FILE).read())
        return None

    def origins(self) -> frozenset[str]:
        """What its rows are known by."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return frozenset(json.loads((self.root / ORIGINS_FILE).read()))
        return frozenset()

    def as_past(self) -> PastNight | None:
        if not (record := self.record()):
            return None
        night, rows = date.fromisoformat(self.date), sum(record.bands.values())
        unusual = [*record.drift.drifted, "volume"] if record.has_later_rows else record.drift.drifted
        return PastNight(night, record.model, rows, record.rows_new, record.bands, unusual, self.origins())

    def shadow(self, version: int) -> Location:
        return self.root / f"shadow-v{version}.parquet"

    def shadows(self) -> list[int]:
        """The versions that scored beside the published one."""
        return sorted(int(found[1]) for found in map(SHADOW_FILE.fullmatch, self.root.files()) if found)


@dataclass(frozen=True)
class PublishedNight:
    date: date
    file: Location
    fingerprint: str
    provenance: Provenance

    def folder(self, workspace: Workspace) -> NightFolder:
        return NightFolder.of(workspace, self.date, self.provenance.model_name, self.file.parent)


def as_date(name: str) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(name)
    return None


def night_of(file: Location) -> date | None:
    """Of a published file."""
    folder = file.parent.name
    return as_date(folder.removeprefix(PARTITION)) if folder.startswith(PARTITION) else None


def published_nights(root: Location) -> list[PublishedNight]:
    """At any depth, oldest first."""
    if root.info().is_file:
        return []
    listed = {root.at(info.path): info for info in root.entries(recursive=True) if info.is_file}
    dates = {file: night for file in listed if file.name == output.SCORES.file_name and (night := night_of(file))}
    nights = [
        PublishedNight(night, file, fingerprint(file, listed[file]), provenance)
        for (file, night), provenance in zip(dates.items(), in_threads(output.published_by, dates), strict=True)
        if provenance
    ]
    return sorted(nights, key=lambda night: night.date)


def nights_of_one_output(root: Location) -> list[PublishedNight]:
    nights = published_nights(root)
    if not nights:
        raise UsageError(
            f"{root} holds no date=YYYY-MM-DD/{output.SCORES.file_name}.", "Give the `to` folder of a nightly file."
        )
    for one, following in pairwise(nights):
        if one.date == following.date:
            raise UsageError(f"{one.file} and {following.file} are of one night.", "Give one model's `to` folder.")
    return nights
