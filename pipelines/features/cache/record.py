"""What a commit record says: sources, and the spans of data files that hold each one's rows."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from heads.checksums import DamagedError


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


class Span(NamedTuple):
    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class DataFile:
    digest: str  # of its rows
    rows: int
    bytes: int
    checksum: str | None = None  # of all but its features, which have their own; version 1 has none


@dataclass(frozen=True)
class Source:
    fingerprint: str = ""  # of the file that was imported; a CacheWriter's source has none
    content: str = ""  # equal for sources that came with the very same rows
    spans: tuple[Span, ...] = ()
    arrival: str = ""  # the name of the commit that first brought these rows; empty in that commit itself
    status: Literal["live", "detached", "forgotten"] = "live"  # a detached one's file no longer has these rows
    day: str = ""  # of the arrival. Before format version 4, none was recorded

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def is_file(self) -> bool:
        return bool(self.fingerprint)

    def detached(self) -> Self:
        """With no fingerprint, a file that comes back is read again."""
        return replace(self, fingerprint="", status="detached")

    def forgotten(self) -> Self:
        return replace(self, spans=(), status="forgotten")

    def extended(self, content: str, spans: Iterable[Span]) -> Self:
        """The content is a sum, so that it doesn't matter how a source's batches were shared among tasks."""
        total = (int(self.content or "0", 16) + int(content or "0", 16)) % 2**128
        return replace(self, content=f"{total:032x}", spans=tuple(merged([*self.spans, *spans])))


def spans_of(sources: Iterable[Source]) -> list[Span]:
    return [span for source in sources for span in source.spans]


def merged(spans: Iterable[Span]) -> list[Span]:
    runs: list[Span] = []
    for span in spans:
        if runs and runs[-1].file == span.file and runs[-1].stop == span.start:
            runs[-1] = runs[-1]._replace(stop=span.stop)
        else:
            runs.append(span)
    return runs


@dataclass
class Record:
    files: dict[str, DataFile] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)

    @classmethod
    def joined(cls, pieces: Iterable[Self]) -> Self:
        """The work of several tasks, which may share a source."""
        whole = cls()
        for piece in pieces:
            whole.files |= piece.files
            for name, source in piece.sources.items():
                so_far = whole.sources.get(name, Source(source.fingerprint))
                whole.sources[name] = so_far.extended(source.content, source.spans)
        return whole

    @classmethod
    def replayed(cls, records: Iterable[Self]) -> Self:
        """For each source, the last of the `records` wins."""
        files: dict[str, DataFile] = {}
        sources: dict[str, Source] = {}
        for record in records:
            files |= record.files
            sources |= record.sources
        files_in_use = {span.file: files[span.file] for span in spans_of(sources.values())}
        return cls(files_in_use, sources)

    def distinct_sources(self) -> dict[str, Source]:
        """Those with rows, by name. Of sources with the very same rows, the first counts."""
        first: dict[str, str] = {}
        for name, source in self.sources.items():
            if source.spans:
                first.setdefault(source.content, name)
        return {name: self.sources[name] for name in sorted(first.values())}

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.distinct_sources().values())

    def to_json(self) -> dict[str, Any]:
        return {
            "files": {name: asdict(file) for name, file in self.files.items()},
            "sources": {name: vars(source) for name, source in self.sources.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], commit: str = "") -> Self:
        sources = {}
        for name, entry in stored["sources"].items():
            spans = tuple(Span(*span) for span in entry["spans"])
            arriving = {} if entry.get("arrival") else {"arrival": commit, "day": stored.get("day", "")}
            sources[name] = Source(**entry | {"spans": spans} | arriving)
        files = {name: DataFile(**entry) for name, entry in stored["files"].items()}
        return cls(files, sources)

    def require_whole_files(self) -> None:
        """A record of version 1 has no checksum, but its spans cover each of its files exactly."""
        spans = merged(sorted(spans_of(self.sources.values())))
        if spans != sorted(Span(name, 0, file.rows) for name, file in self.files.items()):
            raise DamagedError("its spans don't cover its files")
