"""Rows, and their bytes, out of a cache."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heads.checksums import DamagedError
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.progress import warn
from pipelines.features.cache import rewriting
from pipelines.features.cache.barred import Barred, undated
from pipelines.features.cache.catalog import DATA_FILE, Cache
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.cache.erased import erase
from pipelines.features.cache.record import Layout, Record, Source, spans_of
from pipelines.features.specs import column_errors
from pipelines.forgetting.selection import NO_KEYS, Selection
from pipelines.keys.seen import SeenRows
from pipelines.storage.location import Location
from pipelines.storage.records import verified
from pipelines.storage.threads import in_threads


class CacheRemoval:
    """The caller is `editing` the cache. Nothing changes until `commit`."""

    def __init__(self, cache: Cache, layout: Layout, spec: HeadSpec, barred: Barred, names: Sequence[str]) -> None:
        self._cache, self._layout, self._spec, self._barred = cache, layout, spec, barred
        self._live = live = cache.live()
        self.named = sorted({source for name in names for source in _sources_named(live, name, cache.root)})
        present = sorted(live.files.keys() & cache.root.files().keys())
        read = dict(zip(present, in_threads(self._keys_of, present), strict=True))
        self._keys = {name: keys for name, keys in read.items() if keys is not None}
        contents = {live.sources[name].content for name in (*self.named, *self._imported_before())}
        # By content, since a copy would keep the rows alive.
        self._whole = {name for name, one in live.sources.items() if one.spans and one.content in contents}
        self.contents = frozenset(live.sources[name].content for name in self._whole)
        with column_errors(cache.root):
            self._leaving = {name: barred.matches(spec, keys) for name, keys in self._keys.items()}
        self._is_live = {name: np.zeros(len(keys), bool) for name, keys in self._keys.items()}
        for name, source in live.sources.items():
            for span in [span for span in source.spans if span.file in self._keys]:
                self._is_live[span.file][span.start : span.stop] = True
                self._leaving[span.file][span.start : span.stop] |= name in self._whole

    def _keys_of(self, name: str) -> pa.Table | None:
        """A source can be forgotten even though its file is damaged. An id or a day could hide there."""
        try:
            return rewriting.keys_in(self._spec, rewriting.whole_file(self._cache, self._live, name))
        except DataError:
            if self._barred:
                raise
        return None

    def _imported_before(self) -> list[str]:
        """The sources whose rows have no dates, and came before the barred day."""
        if not (before := self._barred.before):
            return []
        dated = {name for name, keys in self._keys.items() if self._spec.columns.date in keys.column_names}
        return [
            name
            for name, source in self._live.sources.items()
            if source.spans and not any(span.file in dated for span in source.spans) and self._day_of(source) < before
        ]

    def _day_of(self, source: Source) -> date:
        return date.fromisoformat(source.day) if source.day else self._cache.day_by_storage(source)

    def live_keys(self) -> list[pa.Table]:
        return self._keys_where(self._is_live)

    def leaving_keys(self) -> list[pa.Table]:
        return self._keys_where({name: rows & self._leaving[name] for name, rows in self._is_live.items()})

    def _keys_where(self, flags: dict[str, Array]) -> list[pa.Table]:
        return [self._keys[name].filter(rows) for name, rows in flags.items() if rows.any()]

    def selection(self, retired: SeenRows) -> Selection:
        spec = self._spec
        staying = self._keys_where({name: rows & ~self._leaving[name] for name, rows in self._is_live.items()})
        sharing = [keys.filter(retired.contains(spec, undated(spec, keys))) for keys in staying]
        return Selection(spec, self._barred, self.named, retired, SeenRows.of(spec, sharing))

    def commit(self, selection: Selection) -> tuple[int, int]:
        """How many sources and rows it retires."""
        live = self._live
        sources = {
            name: one.forgotten() if name in self._whole else self._dated(one) for name, one in live.sources.items()
        }
        after = Record.replayed([Record(live.files, sources)])
        readable = after.files.keys() & self._keys.keys()
        rewritten = {name: self._leaving[name] for name in sorted(readable) if self._has_bytes(name, selection)}
        after = rewriting.without_rows(self._cache, self._spec, self._layout.backbone, after, rewritten)
        edits = {name: one for name, one in after.sources.items() if one.spans != live.sources[name].spans}
        if edits:
            self._cache.commit(self._layout, Record.replayed([Record(after.files, edits)]))
        left = {span.file for span in spans_of(live.sources[name] for name in self._whole)}
        for name in left & after.files.keys():
            warn(f"{self._cache.root / name} is damaged or lost, so the forgotten rows' bytes may still be in it")
        return sum(not one.spans for one in edits.values()), live.rows - after.rows

    def _dated(self, source: Source) -> Source:
        """Its files' times are about to change."""
        return replace(source, day=self._day_of(source).isoformat()) if source.spans and not source.day else source

    def _has_bytes(self, name: str, selection: Selection) -> bool:
        """A live file may also hold rows that an import has retired."""
        return bool(self._leaving[name].any() or selection.matches(self._keys[name].filter(~self._is_live[name])).any())


def erase_leftovers(cache: Cache, selection: Selection) -> None:
    """The files that hold such rows, but no live one: just replaced, retired earlier, or never committed."""
    present, live = cache.root.files(), cache.live().files
    unused = [cache.root / name for name in present if DATA_FILE.fullmatch(name) and name not in live]
    whether_or_not_staying = replace(selection, staying=NO_KEYS)
    for file in unused:
        if holds(file, whether_or_not_staying):
            erase(file)
    for name in cache.pending.files():
        if name.endswith(".receipt") and _lists(cache.pending / name, selection):
            (cache.pending / name).delete()
    for folder in (cache.root, cache.pending):
        folder.delete_abandoned()


def holds(file: Location, selection: Selection) -> bool:
    """Whether a data file has such rows, or is damaged and may have."""
    try:
        with CacheFile(file) as content:
            names = selection.columns_among(content.small_columns)
            return selection.spec.columns.id in names and bool(selection.matches(content.columns(None, names)).any())
    except DataError:
        return True


def _lists(receipt: Location, selection: Selection) -> bool:
    """Among its rejected rows."""
    try:
        return bool(selection.matches(pq.ParquetFile(pa.py_buffer(verified(receipt.read()))).read()).any())
    except (FileNotFoundError, DamagedError):
        return True


def _sources_named(live: Record, name: str, root: Location) -> list[str]:
    """By its own name, or by that of its file or of a folder above it."""
    if name in live.sources:
        return [name]
    folder = f"{Location.of(name)}/"
    if not (found := [source for source in live.sources if f"{source}/".startswith(folder)]):
        names = [source for source, one in live.sources.items() if one.spans]
        raise UsageError(f"The cache {root} has no source {name}.", did_you_mean(name, names))
    return found
