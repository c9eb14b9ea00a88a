"""What an import does to the rows that a cache already has.

A file that still exists has exactly its own rows. The rows of a file that is gone stay, each until a later import
brings its key again.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import polars as pl

from heads.rows import Array, Rows
from heads.specs import HeadSpec
from pipelines.base.errors import DataError
from pipelines.data.cache import Cache
from pipelines.data.cache_appender import CacheAppender
from pipelines.data.cache_keys import KEY, CacheKeys
from pipelines.data.cache_record import Record, Source
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader

OnOverwrite = Literal["add", "replace"]
OVERWRITTEN = " (overwritten, "  # in the name under which a file's earlier rows are kept
TRIMMED = "trimmed"  # a fingerprint that no file has, so that one which comes back is imported again


@dataclass(frozen=True)
class Changes:
    imported: int = 0
    replaced: int = 0  # left the cache, and a row with the same key is there
    removed: int = 0  # left the cache, and none is
    repeated: int = 0


class CacheUpdate:
    def __init__(
        self, cache: Cache, spec: HeadSpec, options: ReadOptions, arriving: Record, is_gone: Callable[[str], bool]
    ) -> None:
        """`arriving` has the files that were read again, and those that a table has dropped, without rows."""
        self._cache, self._spec, self._options = cache, spec, options
        self._before, self._arriving = cache.intact(), arriving
        self._is_gone = lru_cache(maxsize=None)(is_gone)
        self._files = self._before.files | arriving.files
        self._keys = CacheKeys(cache, Record(self._files), spec, options.timezone)
        self._this_commit = 1 + max((source.order for source in self._before.sources.values()), default=0)
        self._edits = {name: self._dated(name, source) for name, source in arriving.sources.items()}

    def _dated(self, name: str, source: Source) -> Source:
        """A file that was merely touched is no newer than it was."""
        earlier = self._before.sources.get(name, Source())
        return replace(source, order=earlier.order if earlier.content == source.content else self._this_commit)

    @property
    def _after(self) -> Record:
        return Record(self._files, self._before.sources | self._edits)

    def work_out(self, on_overwrite: OnOverwrite | None) -> tuple[Record, Changes]:
        """The record to commit. Writes data files, if only some rows of a file that is gone remain."""
        self._retire_gone_copies()
        if on_overwrite == "add":
            for name, earlier in self._overwritten().items():
                self._edits[f"{name}{OVERWRITTEN}{earlier.content[:12]})"] = earlier
        elif on_overwrite is None:
            self._refuse_unrelated_overwrites()
        changes = self._changes()
        trimmed = self._trim_gone_sources()
        changes = replace(changes, replaced=changes.replaced + trimmed, repeated=self._repeats())
        for name, source in self._edits.items():
            if source.order == self._this_commit:  # its number is known only once it is made
                self._edits[name] = replace(source, order=0)
        return Record.replayed([Record(self._files, self._edits)]), changes

    def _overwritten(self) -> dict[str, Source]:
        """The earlier selves of the files that now hold something else."""
        earlier = {name: self._before.sources.get(name, Source()) for name in self._arriving.sources}
        return {name: one for name, one in earlier.items() if one.spans and one.content != self._edits[name].content}

    def _retire_gone_copies(self) -> None:
        """A file that was moved, or copied and then deleted, lives on as the other one, corrections and all."""
        holders: dict[str, set[str]] = defaultdict(set)
        for sources in (self._before.sources, self._arriving.sources):
            for name, source in sources.items():
                if source.spans:
                    holders[source.content].add(name)
        for names in (names for names in holders.values() if len(names) > 1):
            gone = {name for name in names if self._is_gone_file(name)}
            if gone != names:
                self._edits |= dict.fromkeys(gone, Source())

    def _is_gone_file(self, name: str) -> bool:
        source = self._edits.get(name) or self._before.sources[name]
        return name not in self._arriving.sources and bool(source.fingerprint) and self._is_gone(name)

    def _refuse_unrelated_overwrites(self) -> None:
        if not (overwritten := self._overwritten()):
            return
        sizes = [source.rows for source in overwritten.values()]
        earlier = self._keys.of(overwritten.values())[KEY]
        comes_again = _among(earlier, self._keys.of(self._arriving.sources.values())[KEY])
        stays = _among(earlier, self._keys.of(self._after.sources.values())[KEY])
        for name, stop, size in zip(overwritten, np.cumsum(sizes), sizes, strict=True):
            if not comes_again[stop - size : stop].any() and not stays[stop - size : stop].all():
                raise DataError(
                    f"{name} has changed, and shares no key with the {size:,} rows that it had in {self._cache.root}.",
                    "Say what that means: --on-overwrite add keeps the earlier rows too, and --on-overwrite replace "
                    "retires them. In a nightly file the key is on_overwrite.",
                )

    def _trim_gone_sources(self) -> int:
        """Returns how many rows that takes out of the cache."""
        sources = {name: source for name, source in self._after.sources.items() if source.spans}
        superseded = {name: rows for name, rows in self._keys.superseded(sources).items() if self._is_gone_file(name)}
        rows_before = self._after.rows
        with CacheAppender(self._cache, self._spec, self._options.backbone) as appender:
            for name, flags in superseded.items():
                appender.begin(name, TRIMMED)
                if not flags.all():
                    self._copy_rows(appender, name, sources[name], ~flags)
        self._files |= appender.record.files
        for name, rest in appender.record.sources.items():
            self._edits[name] = replace(rest, order=sources[name].order)
        self._keys.add(appender.record)
        return rows_before - self._after.rows

    def _copy_rows(self, appender: CacheAppender, name: str, source: Source, wanted: Array) -> None:
        reader, done = Reader(self._spec, ReadOptions()), 0
        for span in source.spans:
            for rows in reader.as_stored(self._cache.part(self._after, span)):
                keep = wanted[done : (done := done + len(rows.table))]
                lengths = None if rows.lengths is None else rows.lengths[keep]
                features = rows.features[keep] if lengths is None else rows.features[keep, : lengths.max(initial=1)]
                appender.append(name, Rows(rows.table.filter(keep), features, None, lengths, rows.inputs_given))

    def _changes(self) -> Changes:
        before, after = (_by_content(record) for record in (self._before, self._after))
        left = self._keys.of(source for content, source in before.items() if content not in after)[KEY]
        replaced = int(_among(left, self._keys.of(after.values())[KEY]).sum()) if len(left) else 0
        imported = sum(source.rows for content, source in after.items() if content not in before)
        return Changes(imported, replaced, len(left) - replaced)

    def _repeats(self) -> int:
        """How many of the rows that this import adds have the key of another row of the cache."""
        known = _by_content(self._before).keys() | {""}
        new = {source.content for source in self._arriving.sources.values()} - known
        after = _by_content(self._after)
        added = self._keys.of(source for content, source in after.items() if content in new)[KEY]
        others = self._keys.of(source for content, source in after.items() if content not in new)[KEY]
        return len(added) - added.filter(~_among(added, others)).n_unique()


def _among(keys: pl.Series, others: pl.Series) -> Array:
    return keys.is_in(others.implode()).to_numpy()


def _by_content(record: Record) -> dict[str, Source]:
    return {source.content: source for source in record.distinct_sources().values()}
