"""What an import does to the rows that a cache already has.

A file that still exists has exactly its own rows. The rows of a file that is gone stay, each until a later import
brings its key again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import polars as pl

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.features.cache.appender import CacheAppender
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.record import Record, Source
from pipelines.features.cache.rewriting import copy_rows
from pipelines.features.read_options import ReadOptions
from pipelines.importing.cache_keys import KEY, CacheKeys

OnOverwrite = Literal["add", "replace"]


@dataclass(frozen=True)
class Changes:
    imported: int = 0
    replaced: int = 0  # left the cache, and a row with the same key is there
    removed: int = 0  # left the cache, and none is
    repeated: int = 0


class CacheUpdate:
    """Starts from the cache's sources with the arriving ones in place, and edits that step by step."""

    def __init__(
        self, cache: Cache, spec: HeadSpec, options: ReadOptions, arriving: Record, file_is_gone: Callable[[str], bool]
    ) -> None:
        """`arriving` has the files that were read again, and those that a table has dropped, without rows."""
        self._cache = cache
        self._spec = spec
        self._options = options
        self._file_is_gone = lru_cache(maxsize=None)(file_is_gone)
        self._before = cache.intact()
        self._arrived = list(arriving.sources)
        self._after = Record(self._before.files | arriving.files, self._before.sources | self._recognised(arriving))
        self._keys = CacheKeys(cache, self._after, spec, options.timezone)

    def _recognised(self, arriving: Record) -> dict[str, Source]:
        """Rows that were only touched, moved or copied are no newer than they were, nor less forgotten."""
        known = {one.content: one for one in self._before.sources.values() if one.spans or one.status == "forgotten"}
        sources = dict(arriving.sources)
        for name, source in arriving.sources.items():
            earlier = known.get(source.content)
            if earlier is None:
                continue
            if earlier.status == "forgotten":
                sources[name] = source.forgotten()
            else:
                sources[name] = replace(source, arrival=earlier.arrival, day=earlier.day)
        return sources

    def work_out(self, on_overwrite: OnOverwrite | None) -> tuple[Record, Changes]:
        """The record to commit. Writes data files, if only some rows of a file that is gone remain."""
        self._retire_gone_copies()
        if on_overwrite == "add":
            self._keep_overwritten_rows()
        elif on_overwrite is None:
            self._refuse_unrelated_overwrites()
        self._trim_gone_sources()
        edits = {name: one for name, one in self._after.sources.items() if one != self._before.sources.get(name)}
        return Record.replayed([Record(self._after.files, edits)]), self._changes()

    def _is_gone(self, name: str) -> bool:
        source = self._after.sources[name]
        return source.status == "detached" or (source.is_file and self._file_is_gone(name))

    def _overwritten(self) -> dict[str, Source]:
        """The earlier selves of the files that now hold something else."""
        overwritten = {}
        for name in self._arrived:
            earlier = self._before.sources.get(name)
            if earlier and earlier.spans and earlier.content != self._after.sources[name].content:
                overwritten[name] = earlier
        return overwritten

    def _retire_gone_copies(self) -> None:
        """A file that was moved, or copied and then deleted, lives on as the other one, corrections and all."""
        holders: dict[str, dict[str, None]] = defaultdict(dict)  # by content, an ordered set of names
        for name, source in (*self._before.sources.items(), *self._after.sources.items()):
            if source.spans:
                holders[source.content][name] = None
        arrived = set(self._arrived)
        for names in holders.values():
            if len(names) == 1:
                continue
            gone = [name for name in names if name not in arrived and self._is_gone(name)]
            if len(gone) == len(names):
                gone = gone[1:]  # one keeps the rows
            for name in gone:
                self._after.sources[name] = Source()

    def _keep_overwritten_rows(self) -> None:
        held = {source.content for source in self._after.sources.values() if source.spans}
        for name, earlier in self._overwritten().items():
            if earlier.content not in held:
                self._after.sources[f"{name} (overwritten, {earlier.content[:12]})"] = earlier.detached()

    def _refuse_unrelated_overwrites(self) -> None:
        overwritten = self._overwritten()
        if not overwritten:
            return
        earlier = self._keys_of(overwritten.values())
        comes_again = _among(earlier, self._keys_of(self._after.sources[name] for name in self._arrived))
        stays = _among(earlier, self._keys_of(self._after.sources.values()))
        start = 0
        for name, source in overwritten.items():
            size = source.rows
            rows = slice(start, start + size)
            start = rows.stop
            if not comes_again[rows].any() and not stays[rows].all():
                raise DataError(
                    f"{name} has changed, and shares no key with the {size:,} rows that it had in {self._cache.root}.",
                    "Say what that means: --on-overwrite add keeps the earlier rows too, and --on-overwrite replace "
                    "retires them. In a nightly file the key is on_overwrite.",
                )

    def _trim_gone_sources(self) -> None:
        sources = {name: source for name, source in self._after.sources.items() if source.spans}
        superseded = {name: rows for name, rows in self._keys.superseded(sources).items() if self._is_gone(name)}
        with CacheAppender(self._cache, self._spec, self._options.backbone, Barred()) as appender:
            for name, flags in superseded.items():
                appender.begin(name, "")
                if not flags.all():
                    self._copy_rows(appender, name, sources[name], ~flags)
        self._after.files |= appender.record.files
        self._keys.add(appender.record)
        for name, rest in appender.record.sources.items():
            self._after.sources[name] = replace(sources[name].detached(), spans=rest.spans)

    def _copy_rows(self, appender: CacheAppender, name: str, source: Source, wanted: Array) -> None:
        done = 0
        for span in source.spans:
            of_span = wanted[done : done + span.stop - span.start]
            done += len(of_span)
            copy_rows(appender, name, self._spec, self._cache.shard(self._after, span), of_span)

    def _changes(self) -> Changes:
        before = _by_content(self._before)
        after = _by_content(self._after)
        growth = {content: one.rows - before.get(content, Source()).rows for content, one in after.items()}
        imported = sum(rows for rows in growth.values() if rows > 0)
        retired = self._before.rows + imported - self._after.rows
        if not (imported or retired):
            return Changes()
        added = self._keys_of(after[content] for content, rows in growth.items() if rows > 0)
        others = self._keys_of(after[content] for content, rows in growth.items() if rows <= 0)
        left = self._keys_of(source for content, source in before.items() if content not in after)
        removed = 0
        if len(left):
            is_still_there = _among(left, pl.concat([added, others]))
            removed = int((~is_still_there).sum())
        new_keys = added.filter(~_among(added, others)).n_unique()
        return Changes(imported, replaced=retired - removed, removed=removed, repeated=len(added) - new_keys)

    def _keys_of(self, sources: Iterable[Source]) -> pl.Series:
        return self._keys.of(sources)[KEY]


def _among(keys: pl.Series, others: pl.Series) -> Array:
    return keys.is_in(others.implode()).to_numpy()


def _by_content(record: Record) -> dict[str, Source]:
    return {source.content: source for source in record.distinct_sources().values()}
