"""A cache: immutable data files, and commit records that say which of their rows are live.

A record lists sources and the row spans that each one has. For every source the latest record wins,
so writers need no lock, and a record, written last, both adds rows and retires those they replace.
"""

import re
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from pipelines.base.errors import DataError, UsageError, require_known_format
from pipelines.base.storage import DAY, STAGED_NAME, Location, age, in_threads
from pipelines.data.cache_file import FORMAT_VERSION
from pipelines.data.part import Part, reading

RECORDS = "_riskheads"
DATA_FILE = re.compile(r"rows-[0-9a-f]{32}\.parquet")
# Retired and uncommitted files stay this long, for the readers and writers that are still at work.
GRACE_SECONDS = 3 * DAY


@dataclass(frozen=True)
class Layout:
    """What all the rows of a cache have in common."""

    head: str
    width: int
    backbone: str | None
    options: dict[str, Any]

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"{self.head} features {self.width} wide, backbone {self.backbone or 'untagged'}{options}"


def joined_content(*digests: str) -> str:
    """A sum, so that it doesn't matter how a source's batches were shared among tasks."""
    return f"{sum(int(text or '0', 16) for text in digests) % 2**128:032x}"


@dataclass
class Record:
    """`files` maps a name to its digest, rows and bytes.

    `sources` maps a name to its fingerprint, the digest of its content, and its [file, start, stop] spans.
    """

    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add_source(self, name: str, fingerprint: str) -> dict[str, Any]:
        return self.sources.setdefault(name, {"fingerprint": fingerprint, "content": "", "spans": []})

    @classmethod
    def joined(cls, records: Iterable[Self]) -> Self:
        whole = cls()
        for record in records:
            whole.files |= record.files
            for name, source in record.sources.items():
                entry = whole.add_source(name, source["fingerprint"])
                entry["spans"] += source["spans"]
                entry["content"] = joined_content(entry["content"], source["content"])
        return whole


class Cache:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.pending = root / RECORDS / "pending"
        self._commits = root / RECORDS / "commits"
        self._header = root / RECORDS / "layout.json"
        self._latest = 0

    def new_file(self) -> Location:
        return self.root / f"rows-{uuid.uuid4().hex}.parquet"

    def claim(self) -> None:
        """Mark the folder as a cache before any data file lands, so that none is read uncommitted."""
        marker = self.root / RECORDS / "README"
        if marker.exists():
            return
        visible = (
            (entry.base_name for entry in self.root.entries()) if not self.root.info().is_file else [self.root.name]
        )
        if strays := [name for name in visible if name[0] not in "._" and not DATA_FILE.fullmatch(name)]:
            raise UsageError(f"{self.root} is not a cache, and holds {strays[0]}.", "Use a new or empty folder.")
        marker.write(b"riskheads keeps the records of this cache here. Without them it has no rows.\n")

    def layout(self) -> Layout | None:
        return None if (header := self._read(self._header)) is None else Layout(**header["layout"])

    def require(self, layout: Layout) -> None:
        if (held := self.layout()) not in (None, layout):
            raise DataError(
                f"The cache {self.root} holds {held}; these are {layout}.",
                "Features that differ don't mix: check --backbone and the source, or use another cache.",
            )

    def commit(self, layout: Layout, record: Record) -> None:
        stamp = {"format_version": FORMAT_VERSION, "layout": asdict(layout)}
        if self.layout() is None:
            self._header.write_json(stamp)
        self.require(layout)
        order = max(time.time_ns(), self._latest + 1)  # later than all that we read, whatever the clocks say
        (self._commits / f"{order:020d}-{uuid.uuid4().hex[:8]}.json").write_json(stamp | vars(record))
        swept = self.root / RECORDS / "swept"
        if not swept.exists() or age(swept.info(), time.time()) > DAY:  # it reads every record, so once a day
            swept.write(b"\n")
            self.collect_garbage()

    def _read(self, file: Location) -> Any:
        with reading(file, ValueError):
            content = file.read_json()
        if content:
            require_known_format(f"The cache {self.root}", content["format_version"], FORMAT_VERSION)
        return content

    def _records(self) -> dict[str, Record]:
        """Oldest first."""
        names = [name for name in self._commits.files() if re.fullmatch(r"\d{20}-\w+\.json", name)]
        layout, records = self.layout(), {}
        for name, content in zip(names, in_threads(lambda name: self._read(self._commits / name), names), strict=True):
            if content and Layout(**content["layout"]) != layout:
                raise DataError(
                    f"{self._commits / name} adds {Layout(**content['layout'])} to a cache of {layout}.",
                    "Two different jobs began this cache at once. Delete that record.",
                )
            if content:
                records[name] = Record(content["files"], content["sources"])
                self._latest = int(name[:20])
        return records

    def live(self) -> Record:
        return _live(self._records().values())

    def intact_sources(self) -> dict[str, dict[str, Any]]:
        """A source that has lost a data file counts as never imported, so that importing it repairs the cache."""
        present, sources = self.root.files(), self.live().sources
        return {name: entry for name, entry in sources.items() if all(span[0] in present for span in entry["spans"])}

    def superseding(self, record: Record, is_gone: Callable[[str], bool]) -> Record:
        """`record`, also retiring the sources that have moved: it brings their very rows, and they are gone."""
        contents = {entry["content"] for entry in record.sources.values() if entry["spans"]}
        twins = {name: entry for name, entry in self.live().sources.items() if entry["content"] in contents}
        # With no fingerprint, a source that comes back is imported again.
        retired = {name: {"fingerprint": "", "content": "", "spans": []} for name in twins if is_gone(name)}
        return Record(record.files, retired | record.sources)

    def parts(self) -> list[Part]:
        """The live rows, in an order that doesn't depend on when they were added."""
        live = self.live()
        runs: list[list[Any]] = []
        # Sources with the very same rows count once.
        originals = {source["content"]: name for name, source in reversed(live.sources.items())}
        for source in map(live.sources.__getitem__, sorted(originals.values())):
            for name, start, stop in source["spans"]:
                if runs and runs[-1][0] == name and runs[-1][2] == start:
                    runs[-1][2] = stop
                else:
                    runs.append([name, start, stop])
        parts = []
        for name, start, stop in runs:
            file = live.files[name]
            size = file["bytes"] * (stop - start) // file["rows"]
            parts.append(Part(self.root / name, file["digest"], size, (start, stop), cached=True))
        return parts

    def collect_garbage(self) -> None:
        """Delete our own files, once they have been of no use for GRACE_SECONDS."""
        now, records = time.time(), self._records()
        settled = {name: record for name, record in records.items() if int(name[:20]) / 1e9 < now - GRACE_SECONDS}
        winner = {source: name for name, record in settled.items() for source in record.sources}
        needed = set(_live(settled.values()).files)
        needed.update(file for name, record in records.items() if name not in settled for file in record.files)
        for name in settled.keys() - set(winner.values()):
            (self._commits / name).delete()
        ours = [
            info
            for info in self.root.entries()
            if DATA_FILE.fullmatch(info.base_name) or STAGED_NAME.fullmatch(info.base_name)
        ]
        for info in ours + self.pending.entries():
            if info.base_name not in needed and age(info, now) > GRACE_SECONDS:
                self.root.at(info.path).delete()


def _live(records: Iterable[Record]) -> Record:
    every = Record()
    for record in records:
        every.files |= record.files
        every.sources |= record.sources
    used = {span[0] for source in every.sources.values() for span in source["spans"]}
    return Record({name: every.files[name] for name in used}, every.sources)
