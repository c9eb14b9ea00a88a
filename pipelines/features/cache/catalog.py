"""A cache: immutable data files, and commit records that say which of their rows are live.

Each record is numbered after the last one that its writer could see, and for every source the latest record wins.
So writers need no lock and no clock, and a record, written last, both adds rows and retires those they replace.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import date
from itertools import groupby

from heads.checksums import VERSION, DamagedError, UnknownFormatError, decode_record, encode_record
from pipelines.base.errors import DataError, RiskheadsError, UsageError
from pipelines.features.cache.data_file import FORMAT_VERSION
from pipelines.features.cache.erased import PENDING, RECORDS, require_not_erased
from pipelines.features.cache.record import Layout, Record, Source, Span, merged, spans_of
from pipelines.storage.location import DAY, STAGED_NAME, Location, age, modified_at
from pipelines.storage.locks import exclusive
from pipelines.storage.records import RecordFolder
from pipelines.storage.shard import RowRange, Shard
from pipelines.storage.threads import in_threads

DATA_FILE = re.compile(r"rows-[0-9a-f]{32}\.parquet")
COMMIT_NAME = re.compile(r"(\d{20})-\w+\.json")
# Retired and uncommitted files stay this long, for the readers and writers that are still at work.
GRACE_SECONDS = 3 * DAY


@dataclass(frozen=True)
class _Commit:
    layout: Layout
    record: Record


class Cache:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.pending = root / RECORDS / PENDING
        self._commits = RecordFolder(root / RECORDS / "commits", FORMAT_VERSION)
        self.deliveries = root / RECORDS / "deliveries"
        self.retirements = RecordFolder(root / RECORDS / "retired", FORMAT_VERSION)  # one for each `forget`
        self._header = root / RECORDS / "layout.json"
        self._read_so_far: dict[str, _Commit] = {}  # records never change

    def __reduce__(self) -> tuple[type["Cache"], tuple[Location]]:
        return Cache, (self.root,)  # a worker needs none of the records

    def new_file(self) -> Location:
        return self.root / f"rows-{uuid.uuid4().hex}.parquet"

    def claim(self) -> None:
        """Mark the folder as a cache before any data file lands, so that none is read uncommitted."""
        marker = self.root / RECORDS / "README"
        if marker.exists():
            return
        held = [self.root.name] if self.root.info().is_file else [entry.base_name for entry in self.root.entries()]
        strays = [name for name in held if name[0] not in "._" and not DATA_FILE.fullmatch(name)]
        if strays:
            raise UsageError(f"{self.root} is not a cache, and holds {strays[0]}.", "Use a new or empty folder.")
        marker.write(b"riskheads keeps the records of this cache here. Without them it has no rows.\n")

    @contextmanager
    def editing(self) -> Iterator[None]:
        """For a commit that is worked out from the rows that are there."""
        with exclusive(self.root / RECORDS / "lock"):
            yield

    def layout(self) -> Layout | None:
        """None until the first commit."""
        return self._layout_in_header() or self._layout_of(self._names())

    def _layout_of(self, names: list[str]) -> Layout | None:
        for name in names:
            if commit := self._read(name):
                return commit.layout
        return None

    def require(self, layout: Layout) -> None:
        self._require_same(self.layout(), layout)

    def _require_same(self, held: Layout | None, layout: Layout) -> None:
        if held not in (None, layout):
            raise DataError(
                f"The cache {self.root} holds {held}; these are {layout}.",
                "Features that differ don't mix: check --backbone and the source, or use another cache.",
            )

    def commit(self, layout: Layout, record: Record) -> None:
        names = self._names()
        in_header = self._layout_in_header()
        self._require_same(self._layout_of(names), layout)
        data_files = [self.root / name for name in record.files]
        if not all(in_threads(Location.exists, data_files)):
            require_not_erased(data_files)
            raise RiskheadsError(f"Files written to {self.root} were deleted before the commit.", "Write them again.")
        number = int(names[-1].partition("-")[0]) + 1 if names else 1
        name = f"{number:020d}-{uuid.uuid4().hex[:8]}.json"
        self._commits.write(name, {"layout": asdict(layout), "day": str(date.today()), **record.to_json()})
        if not names:
            self._withdraw_if_rivalled(name, layout)
        if in_header != layout:
            self._header.write(encode_record({"layout": asdict(layout)}, FORMAT_VERSION))
        committed_at = modified_at((self._commits.folder / name).info())
        self._sweep_if_due(committed_at)

    def _withdraw_if_rivalled(self, name: str, layout: Layout) -> None:
        """Two different jobs may begin one cache at once."""
        for other in self._names():
            rival = self._read(other)
            if rival and rival.layout != layout:
                self._commits.delete(name)
                self._require_same(rival.layout, layout)

    def _layout_in_header(self) -> Layout | None:
        """It only saves listing the records, so one that is damaged, or has no checksum, is ignored."""
        try:
            with suppress(FileNotFoundError, DamagedError):
                stored = decode_record(self._header.read(), FORMAT_VERSION)
                return Layout(**stored["layout"]) if stored[VERSION] > 1 else None
        except UnknownFormatError as error:
            raise DataError(
                f"Can't open the cache {self.root}: {error}.",
                f"Upgrade riskheads. If no later release has written to it, delete {self._header}, which is damaged.",
            ) from error
        return None

    def _names(self) -> list[str]:
        return [name for name in self._commits.modified() if COMMIT_NAME.fullmatch(name)]

    def _read(self, name: str) -> _Commit | None:
        """None if it has just been collected."""
        if name in self._read_so_far:
            return self._read_so_far[name]
        try:
            stored = self._commits.read(name)
            if not stored:
                return None
            commit = _Commit(Layout(**stored["layout"]), Record.from_json(stored, name))
            if stored[VERSION] == 1:
                commit.record.require_whole_files()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            remedy = "If it is damaged, restore it from a backup, or import the sources into a new cache."
            if isinstance(error, UnknownFormatError):
                remedy = f"Upgrade riskheads, if a later release wrote it. {remedy}"
            raise DataError(f"Can't read the commit record {self._commits.folder / name}: {error}.", remedy) from error
        self._read_so_far[name] = commit
        return commit

    def _records(self) -> dict[str, Record]:
        """Oldest first."""
        names = self._names()
        records = {}
        first_layout = None
        for name, commit in zip(names, in_threads(self._read, names), strict=True):
            if not commit:
                continue
            first_layout = first_layout or commit.layout
            if commit.layout != first_layout:
                raise DataError(
                    f"{self._commits.folder / name} adds {commit.layout} to a cache of {first_layout}.",
                    "Import the sources into a new cache, with one backbone and one set of options.",
                )
            records[name] = commit.record
        return records

    def live(self) -> Record:
        return Record.replayed(self._records().values())

    def intact(self) -> Record:
        """A source that has lost a data file counts as never imported, so that importing it repairs the cache."""
        live = self.live()
        lost = live.files.keys() - self.root.files().keys()
        whole = {}
        for name, source in live.sources.items():
            if not any(span.file in lost for span in source.spans):
                whole[name] = source
        return Record.replayed([Record(live.files, whole)])

    def shards(self) -> list[Shard]:
        """The live rows, in an order that doesn't depend on when they were added."""
        live = self.live()
        shards = []
        for arrival, sources in groupby(live.distinct_sources().values(), lambda source: source.arrival):
            for span in merged(spans_of(sources)):
                shards.append(self.shard(live, span, arrival))
        return shards

    def shard(self, record: Record, span: Span, arrival: str = "") -> Shard:
        file = record.files[span.file]
        size = file.bytes * (span.stop - span.start) // file.rows
        rows = RowRange(span.start, span.stop)
        return Shard(
            self.root / span.file, file.digest, size, rows, cached=True, checksum=file.checksum, arrival=arrival
        )

    def day_by_storage(self, source: Source) -> date:
        """For one that has no `day`: that of its first commit, or of its first file."""
        for file in (self._commits.folder / source.arrival, self.root / source.spans[0].file):
            if (info := file.info()).is_file:
                return date.fromtimestamp(modified_at(info))
        return date.today()

    def now(self) -> float:
        """By the storage's clock, which dates its files. This machine's may be days off."""
        clock = self.root / RECORDS / "clock"
        clock.write(b"\n")
        return modified_at(clock.info())

    def _sweep_if_due(self, now: float) -> None:
        swept = self.root / RECORDS / "swept"
        info = swept.info()
        if not info.is_file or age(info, now) > DAY:  # it reads every record, so once a day
            swept.write(b"\n")
            with suppress(DataError):  # the commit is made, and readers will report a damaged record
                self.collect_garbage(now)

    def collect_garbage(self, now: float) -> None:
        """Delete our own files that have been of no use for GRACE_SECONDS. `now` is by the storage's clock."""
        written = self._commits.modified()
        records = self._records()
        old = {name: record for name, record in records.items() if written.get(name, now) < now - GRACE_SECONDS}
        needed = set(Record.replayed(old.values()).files)
        latest_for_source: dict[str, str] = {}
        for name, record in records.items():
            if name in old:
                latest_for_source |= dict.fromkeys(record.sources, name)
            else:
                needed.update(record.files)
        for name in old.keys() - set(latest_for_source.values()):
            self._commits.delete(name)
        ours = [
            info
            for info in self.root.entries()
            if DATA_FILE.fullmatch(info.base_name) or STAGED_NAME.fullmatch(info.base_name)
        ]
        for info in ours + self.pending.entries():
            if info.base_name not in needed and age(info, now) > GRACE_SECONDS:
                self.root.at(info.path).delete()
