"""`import`: sources into a cache. The whole import becomes visible at once, or none of it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heads.rows import Array
from heads.specs import HeadSpec
from pipelines.adapters.pool import run_tasks
from pipelines.base.config import Workers
from pipelines.base.errors import UsageError
from pipelines.base.storage import DAY, Location, age, in_threads
from pipelines.data.cache import RECORDS, Cache, Record
from pipelines.data.cache_appender import layout_of
from pipelines.data.cache_file import CacheFile
from pipelines.data.discovery import Data, discover
from pipelines.data.part import Part, digest_of, pack
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader, fit_to_data
from pipelines.data.rejects import join_rejects, settle_rejects
from pipelines.data.repeats import count_repeats, quick_hashes
from pipelines.stages.session import Session
from pipelines.workers.importer import Importer

TASKS_WANTED = 256
TASK_BYTES = (64 << 20, 2 << 30)


@dataclass(frozen=True)
class Converted:
    record: Record
    rejected: pa.Table

    @property
    def rows(self) -> int:
        return sum(file["rows"] for file in self.record.files.values())


def plan_import(
    spec: HeadSpec, sources: Sequence[Location], cache: Cache, options: ReadOptions, dtype: torch.dtype | None
) -> tuple[Data, Importer, list[Part]]:
    """The sources, their importer, and the parts that the cache doesn't have yet. Writes nothing."""
    (cache.root / RECORDS).require_writable()
    data = discover(sources, besides=cache.root)
    if data.layouts:
        raise UsageError(f"{next(iter(data.layouts))} is a cache already.", "Every command reads it as it is.")
    held, live = cache.layout(), cache.intact_sources()
    unchanged = Importer(cache, Reader(spec, options, dtype=dtype), options.backbone).fingerprint
    new = [part for part in data.parts if live.get(str(part.file), {}).get("fingerprint") != unchanged(part)]
    spec, _ = fit_to_data(spec, replace(data, parts=new, layouts={cache.root: held} if held else {}), options)
    cache.require(layout_of(spec, options.backbone))
    return data, Importer(cache, Reader(spec, options, dtype=dtype), options.backbone), new


def import_sources(
    session: Session,
    spec: HeadSpec,
    sources: Sequence[Location],
    to: Location,
    options: ReadOptions,
    dtype: torch.dtype | None = None,
    workers: Workers | None = None,
) -> dict[str, Any]:
    session.require_lasting(to, "cache")
    cache = Cache(to)
    data, importer, new = plan_import(spec, sources, cache, options, dtype)
    converted = convert(session, importer, new, f"Importing into {to.name}", workers)
    rows_in = converted.rows + len(converted.rejected)
    rejected = session.workspace.rejected(digest_of(new))
    if new:
        settle_rejects(converted.rejected, rows_in, options.max_rejects, rejected, data)
        record = cache.superseding(converted.record, partial(_is_gone, new[0].file))
        cache.commit(layout_of(importer.reader.spec, importer.backbone), record)
    imported = len({part.file for part in new})
    return {
        "cache": str(to),
        "sources_imported": imported,
        "sources_unchanged": len({part.file for part in data.parts}) - imported,
        "rows_in": rows_in,
        "rows_imported": converted.rows,
        "rows_repeated": _count_repeats(spec, cache, converted.record),
        "rows_rejected": len(converted.rejected),
        "rejected": str(rejected) if rows_in else None,
    }


def _is_gone(neighbour: Location, source: str) -> bool:
    """Known only for a file on the same filesystem as `neighbour`. A CacheWriter's source is no file at all."""
    prefix = f"{neighbour.scheme}://" if neighbour.scheme else "/"
    return source.startswith(prefix) and not neighbour.at(Location.of(source).path).exists()


def _count_repeats(spec: HeadSpec, cache: Cache, record: Record) -> int:
    """Among the rows of this import; `inspect` counts them across the whole cache."""

    def hashes(name: str) -> Array:
        with CacheFile(cache.root / name) as file:
            return quick_hashes(file.columns(None, spec.key_columns(file.small_columns)))

    return count_repeats(np.concatenate([np.empty(0, np.uint64), *in_threads(hashes, record.files)]))


def convert(
    session: Session, importer: Importer, parts: list[Part], title: str, workers: Workers | None = None
) -> Converted:
    """Write `parts` as cache files, except those that an interrupted import has already written."""
    cache = importer.cache
    cache.claim()
    least, most = TASK_BYTES
    tasks = pack(parts, min(most, max(least, sum(part.cost for part in parts) // TASKS_WANTED)))
    receipts, present, now = cache.pending.files(), cache.root.files(), time.time()

    def is_done(task: list[Part]) -> bool:
        # An old receipt is not trusted: garbage collection may be about to take its files.
        receipt = receipts.get(importer.receipt_file(task).name)
        return bool(
            receipt and age(receipt, now) < DAY and importer.receipt(task).record.files.keys() <= present.keys()
        )

    todo = [task for task in tasks if not is_done(task)]
    run_tasks(session.cluster, importer, todo, title, writes_to=cache.root, workers=workers)
    done = list(in_threads(importer.receipt, tasks))
    rejected = join_rejects(importer.reader.spec, (receipt.rejected for receipt in done if receipt.rejected))
    return Converted(Record.joined(receipt.record for receipt in done), rejected)
