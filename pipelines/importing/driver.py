"""`import`: sources into a cache. The whole import becomes visible at once, or none of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn
from pipelines.features.cache.appender import layout_of
from pipelines.features.cache.catalog import RECORDS, Cache
from pipelines.features.cache.record import Record, Source
from pipelines.features.compatibility import fit_to_data
from pipelines.features.deliveries import Deliveries
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.rejects import SOURCE, Subset, enforce_reject_limit, join_rejects
from pipelines.importing.cache_update import CacheUpdate, Changes, OnOverwrite
from pipelines.importing.worker import Importer
from pipelines.runtime.pool import run_tasks
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import DAY, Location, age
from pipelines.storage.shard import Shard, digest_of, pack, require_unchanged
from pipelines.storage.threads import in_threads

TASKS_WANTED = 256
TASK_BYTES = (64 << 20, 2 << 30)


@dataclass(frozen=True)
class ImportRequest:
    spec: HeadSpec
    sources: Sequence[Location]
    to: Location
    read: ReadOptions = field(default_factory=ReadOptions)
    dtype: torch.dtype | None = None
    workers: Workers | None = None
    on_overwrite: OnOverwrite | None = None
    rejects_folder: Location | None = None  # to keep the rejected rows in, for good


@dataclass(frozen=True)
class ImportPlan:
    data: Data
    importer: Importer
    new: list[Shard]  # those that the cache doesn't have yet
    held: Record  # what it had when the plan was made


@dataclass(frozen=True)
class Converted:
    record: Record
    rejected: pa.Table

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.record.files.values())


def plan_import(request: ImportRequest) -> ImportPlan:
    """Writes nothing."""
    cache, options = Cache(request.to), request.read
    (cache.root / RECORDS).require_writable()
    data = discover(request.sources, besides=cache.root)
    if data.layouts:
        raise UsageError(f"{next(iter(data.layouts))} is a cache already.", "Every command reads it as it is.")
    layout, held = cache.layout(), cache.intact()
    fingerprint = Importer(cache, Reader(request.spec, options, dtype=request.dtype), options.backbone).fingerprint
    new = [
        shard for shard in data.shards if held.sources.get(str(shard.file), Source()).fingerprint != fingerprint(shard)
    ]
    arriving = replace(data, shards=new, layouts={cache.root: layout} if layout else {})
    spec, _ = fit_to_data(request.spec, arriving, options)
    cache.require(layout_of(spec, options.backbone))
    return ImportPlan(data, Importer(cache, Reader(spec, options, dtype=request.dtype), options.backbone), new, held)


def import_sources(session: Session, request: ImportRequest) -> dict[str, Any]:
    session.require_lasting(request.to, "cache")
    plan = plan_import(request)
    converted = convert(session, plan.importer, plan.new, f"Importing into {request.to.name}", request.workers)
    rows_in = converted.rows + len(converted.rejected)
    imported = len({shard.file for shard in plan.new})
    unchanged = len({shard.file for shard in plan.data.shards}) - imported
    rejected = session.workspace.rejected(digest_of(plan.new), request.rejects_folder, "import")
    if rows_in or not unchanged:  # before the commit, after which a second run would find nothing to reject
        _enforce_reject_limit(plan, converted, request.read.max_rejects, rejected)
    changes = _commit(plan, converted.record, request)
    if changes.removed:
        warn(f"{changes.removed:,} rows have left {request.to}, as their files no longer have them")
    if changes.repeated:
        warn(f"{changes.repeated:,} rows repeat the key of another row of {request.to}; all are kept")
    return {
        "cache": str(request.to),
        "sources_imported": imported,
        "sources_unchanged": unchanged,
        "files_passed_over": plan.data.names_passed_over(),
        "rows_in": rows_in,
        "rows_imported": changes.imported,
        "rows_unchanged": converted.rows - changes.imported,
        "rows_retired": changes.replaced + changes.removed,
        "rows_replaced": changes.replaced,
        "rows_repeated": changes.repeated,
        "rows_rejected": len(converted.rejected),
        "rejected": str(rejected) if rows_in else None,
    }


def _enforce_reject_limit(plan: ImportPlan, converted: Converted, max_share: float, file: Location) -> None:
    """Files that an earlier import refused are judged alone again, or the nights since would hide their rejects."""
    rejected, subsets = converted.rejected, []
    origins = {shard: str(shard.file) for shard in plan.new}
    deliveries = Deliveries(plan.importer.cache.deliveries, origins, "import") if len(rejected) else None
    for delivery in deliveries.unsettled() if deliveries else ():
        own = rejected.filter(pc.is_in(rejected[SOURCE], pa.array(delivery.origins, pa.string())))
        accepted = sum(source.rows for name, source in converted.record.sources.items() if name in delivery.origins)
        subsets.append(Subset("rows that came together", accepted + len(own), own))
    enforce_reject_limit(rejected, converted.rows + len(rejected), max_share, file, plan.data, subsets)
    if deliveries:
        deliveries.release(deliveries.unsettled())


def _commit(plan: ImportPlan, converted: Record, request: ImportRequest) -> Changes:
    cache, spec, data = plan.importer.cache, plan.importer.reader.spec, plan.data
    listed, here = {str(shard.file) for shard in data.shards}, data.shards[0].file

    def file_of(source: str) -> Location | None:
        """Known only for a file on the filesystem that is being imported from."""
        prefix = f"{here.scheme}://" if here.scheme else ""
        return here.at(source.removeprefix(prefix)) if source.startswith(prefix or "/") else None

    def is_gone(source: str) -> bool:
        file = None if source in listed else file_of(source)
        return file is not None and (file in data.listing.links or not file.exists())

    unlisted = {name: one for name, one in plan.held.sources.items() if one.spans and name not in listed}
    files = {name: file for name, one in unlisted.items() if one.is_file and (file := file_of(name))}
    if not (plan.new or files):
        return Changes()
    dropped = [name for name, file in files.items() if data.listing.table_dropped(file)]
    arriving = Record(converted.files, converted.sources | dict.fromkeys(dropped, Source()))
    with cache.editing():
        _require_still_current(plan)
        record, changes = CacheUpdate(cache, spec, request.read, arriving, is_gone).work_out(request.on_overwrite)
        if record.sources:
            cache.commit(layout_of(spec, request.read.backbone), record)
    return changes


def _require_still_current(plan: ImportPlan) -> None:
    """An import that overlapped this one may have brought a later form of the same file."""
    now = plan.importer.cache.live().sources
    for shard in plan.new:
        if now.get(str(shard.file)) != plan.held.sources.get(str(shard.file)):
            require_unchanged(shard)


def convert(
    session: Session, importer: Importer, shards: list[Shard], title: str, workers: Workers | None = None
) -> Converted:
    """Write `shards` as cache files, except those that an interrupted import has already written."""
    cache = importer.cache
    cache.claim()
    least, most = TASK_BYTES
    tasks = pack(shards, min(most, max(least, sum(shard.cost for shard in shards) // TASKS_WANTED)))
    receipts, present = cache.pending.files(), cache.root.files()
    now = cache.now() if receipts else 0.0

    def is_done(task: list[Shard]) -> bool:
        # An old receipt is not trusted: garbage collection may be about to take its files.
        if not (info := receipts.get(importer.receipt_file(task).name)) or age(info, now) > DAY:
            return False
        receipt = importer.receipt(task)
        return receipt is not None and receipt.record.files.keys() <= present.keys()

    todo = [task for task in tasks if not is_done(task)]
    run_tasks(session.cluster, importer, todo, title, writes_to=cache.root, workers=workers)
    done = list(filter(None, in_threads(importer.receipt, tasks)))
    if len(done) < len(tasks):
        raise DataError(f"Receipts in {cache.pending} were lost or damaged just now.", "Run the command again.")
    rejected = join_rejects(importer.reader.spec, (receipt.rejected for receipt in done))
    return Converted(Record.joined(receipt.record for receipt in done), rejected)
