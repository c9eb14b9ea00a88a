"""Data files never change, so rows leave one by its other rows being copied to a new file."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from heads.decoding import filtered
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.features.cache.appender import CacheAppender
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.cache.erased import erase
from pipelines.features.cache.record import Record, Span, merged, spans_of
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import column_errors
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads

FILES_AT_ONCE = 4


def keys_in(spec: HeadSpec, shard: Shard) -> pa.Table:
    """The keys and groups of all the rows of its file."""
    with CacheFile(shard.file, shard) as file:
        return file.columns(None, spec.columns.key_and_group(file.small_columns))


def whole_file(cache: Cache, record: Record, name: str) -> Shard:
    return cache.shard(record, Span(name, 0, record.files[name].rows))


def copy_rows(appender: CacheAppender, source: str, spec: HeadSpec, shard: Shard, wanted: Array) -> None:
    done = 0
    for rows in Reader(spec, ReadOptions()).as_stored(shard) if wanted.any() else ():
        keep = wanted[done : done + len(rows.table)]
        done += len(keep)
        appender.append(source, filtered(rows, keep))


def without_rows(
    cache: Cache, spec: HeadSpec, backbone: str | None, record: Record, leaving: Mapping[str, Array]
) -> Record:
    """Without the files in `leaving`, which flags some rows of each. Their other live rows get new files."""
    spans_in = defaultdict(list)
    for span in dict.fromkeys(spans_of(record.sources.values())):
        spans_in[span.file].append(span)

    def rewrite(name: str) -> Record:
        with CacheAppender(cache, spec, backbone, Barred()) as appender:
            for span in spans_in[name]:
                appender.begin(str(span), "")
                copy_rows(appender, str(span), spec, cache.shard(record, span), ~leaving[name][span.start : span.stop])
        return appender.record

    copies = Record.joined(in_threads(rewrite, leaving, FILES_AT_ONCE))

    def moved(span: Span) -> tuple[Span, ...]:
        return copies.sources[str(span)].spans if span.file in leaving else (span,)

    sources = {
        name: replace(source, spans=tuple(merged(new for span in source.spans for new in moved(span))))
        for name, source in record.sources.items()
    }
    return Record.replayed([Record(record.files | copies.files, sources)])


def ready_to_commit(cache: Cache, spec: HeadSpec, backbone: str | None, written: Record, known: Barred) -> Record:
    """Without forgotten sources, and the rows that were barred after a writer began. The caller is `editing`."""
    barred, flags = Barred.of(cache.root), {name: np.zeros(file.rows, bool) for name, file in written.files.items()}
    if barred.digest != known.digest:
        with column_errors(cache.root):
            flags = {name: barred.matches(spec, keys_in(spec, whole_file(cache, written, name))) for name in flags}
    forgotten = {name: source for name, source in written.sources.items() if source.content in barred.contents}
    for span in spans_of(forgotten.values()):
        flags[span.file][span.start : span.stop] = True
    if not (leaving := {name: rows for name, rows in flags.items() if rows.any()}):
        return written
    written = Record(written.files, written.sources | {name: source.forgotten() for name, source in forgotten.items()})
    clean = without_rows(cache, spec, backbone, written, leaving)
    for name in leaving:
        erase(cache.root / name)
    return clean
