"""The model versions that have seen the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from heads.spec import HeadSpec
from pipelines.features.cache.barred import ANY_ROW
from pipelines.registry.records import Version

if TYPE_CHECKING:
    from pipelines.registry.versions import Registry


@dataclass(frozen=True)
class Witnesses:
    models: list[str] = field(default_factory=list)
    without_record: list[str] = field(default_factory=list)  # of what they saw

    def __or__(self, other: "Witnesses") -> "Witnesses":
        models, unknown = self.models + other.models, self.without_record + other.without_record
        return Witnesses(list(dict.fromkeys(models)), list(dict.fromkeys(unknown)))


def witnesses_of(registry: "Registry", spec: HeadSpec, tables: list[pa.Table]) -> Witnesses:
    found, keys = Witnesses(), [_without_groups(spec, table) for table in tables]
    for version in _versions_of(registry, spec.kind) if tables else ():
        seen = registry.seen_rows_if_any(version)
        if any(seen.contains(spec, table).any() for table in keys):
            found.models.append(str(version))
        elif not seen.is_known:
            found.without_record.append(str(version))
    return found


def _versions_of(registry: "Registry", head: str) -> Iterator[Version]:
    return (one for name in registry.names() for one in registry.versions(name) if one.summary.head == head)


def _without_groups(spec: HeadSpec, table: pa.Table) -> pa.Table:
    """A model that saw other clips of a video has not seen this one."""
    are_videos = table[spec.columns.id][0].as_py() == ANY_ROW
    return table if are_videos else table.select(spec.columns.key(table.column_names))
