"""The ids, days and sources that a cache has been told to forget. No later write brings them back."""

import base64
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.checksums import DamagedError, UnknownFormatError, checksum
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.features.cache.data_file import FORMAT_VERSION
from pipelines.features.cache.erased import RECORDS
from pipelines.keys.row_keys import days_of
from pipelines.keys.seen import SeenRows
from pipelines.storage.location import Location
from pipelines.storage.records import RecordFolder
from pipelines.storage.threads import in_threads

# Ids to stand beside a video's name, where there is no clip: when looking one up, and when barring one.
ANY_ROW, NO_ROW = "\0any", "\0none"


def as_json(hashed: SeenRows) -> str:
    return base64.b64encode(hashed.hashes.astype("<u8").tobytes()).decode()


def from_json(stored: str) -> SeenRows:
    return SeenRows(np.frombuffer(base64.b64decode(stored), "<u8"))


def with_an_id(spec: HeadSpec, table: pa.Table) -> pa.Table:
    """For a table of videos."""
    name = spec.columns.id
    return table if name in table.column_names else table.append_column(name, pa.repeat(ANY_ROW, len(table)))


def undated(spec: HeadSpec, table: pa.Table) -> pa.Table:
    return table.select([name for name in (spec.columns.id, spec.columns.group) if name in table.column_names])


@dataclass(frozen=True)
class Barred:
    ids: SeenRows = field(default_factory=lambda: SeenRows.joined([]))  # as hashes
    before: date | None = None
    contents: frozenset[str] = frozenset()  # of whole sources

    @classmethod
    def of(cls, cache: Location) -> Self:
        folder = _records(cache)
        try:
            stored: list[dict[str, Any]] = list(filter(None, in_threads(folder.read, folder.modified())))
        except (DamagedError, UnknownFormatError) as error:
            raise DataError(
                f"Can't read a record in {folder.folder}: {error}.",
                "Restore it from a backup. Or delete it, and repeat the `forget` that made it.",
            ) from error
        days = [date.fromisoformat(one["before"]) for one in stored if one["before"]]
        ids = SeenRows.joined([from_json(one["ids"]).hashes for one in stored])
        return cls(ids, max(days, default=None), frozenset(content for one in stored for content in one["contents"]))

    def add_to(self, cache: Location) -> None:
        before = self.before and self.before.isoformat()
        record = {"ids": as_json(self.ids), "before": before, "contents": sorted(self.contents)}
        _records(cache).write(f"{digest(record)}.json", record)

    def __bool__(self) -> bool:
        return bool(self.ids or self.before or self.contents)

    @property
    def digest(self) -> str:
        """Of what `matches`."""
        return digest(checksum(self.ids.hashes.data), self.before)

    def matches(self, spec: HeadSpec, table: pa.Table) -> Array:
        found = np.zeros(len(table), bool)
        if self.ids:
            found |= self.ids.contains(spec, with_an_id(spec, undated(spec, table)))
        if self.before and (days := days_of(spec, table)):
            found |= pc.less(days, self.before).fill_null(False).to_numpy(zero_copy_only=False)
        return found


def _records(cache: Location) -> RecordFolder:
    return RecordFolder(cache / RECORDS / "barred", FORMAT_VERSION)
