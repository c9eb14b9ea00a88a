"""`import`: sources into a cache. The whole import becomes visible at once, or none of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
import torch

from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.base.progress import warn
from pipelines.features.cache.appender import layout_of
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.erased import RECORDS
from pipelines.features.cache.record import Record, Source
from pipelines.features.cache.rewriting import ready_to_commit
from pipelines.features.compatibility import fit_to_data
from pipelines.features.deliveries import Deliveries
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.rejects import SOURCE, Subset, enforce_reject_limit
from pipelines.importing.cache_update import CacheUpdate, Changes, OnOverwrite
from pipelines.importing.conversion import Converted, convert
from pipelines.importing.results import ImportResult
from pipelines.importing.worker import Importer
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard, digest_of, require_unchanged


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


def plan_import(request: ImportRequest) -> ImportPlan:
    """Writes nothing."""
    cache, options = Cache(request.to), request.read
    (cache.root / RECORDS).require_writable()
    data = discover(request.sources, besides=cache.root)
    if data.layouts:
        raise UsageError(f"{next(iter(data.layouts))} is a cache already.", "Every command reads it as it is.")
    layout, held = cache.layout(), cache.intact()
    importer = Importer(
        cache, Reader(request.spec, options, dtype=request.dtype), options.backbone, Barred.of(cache.root)
    )

    def is_held(shard: Shard) -> bool:
        source = held.sources.get(str(shard.file))
        return source is not None and source.fingerprint == importer.fingerprint(shard)

    new = [shard for shard in data.shards if not is_held(shard)]
    arriving = replace(data, shards=new, layouts={cache.root: layout} if layout else {})
    spec = request.spec
    if layout and spec.windowing and not layout.options:  # a cache of clips stays one, whatever its champion can cut
        spec = spec.updated(window=None, stride=None)
    spec, _ = fit_to_data(spec, arriving, options)
    cache.require(layout_of(spec, options.backbone))
    return ImportPlan(data, replace(importer, reader=replace(importer.reader, spec=spec)), new, held)


def import_sources(session: Session, request: ImportRequest) -> ImportResult:
    session.require_lasting(request.to, "cache")
    plan = plan_import(request)
    converted = convert(session, plan.importer, plan.new, f"Importing into {request.to.name}", request.workers)
    rows_in = converted.rows_in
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
    return ImportResult(
        cache=str(request.to),
        sources_imported=imported,
        sources_unchanged=unchanged,
        files_passed_over=plan.data.names_passed_over(),
        rows_in=rows_in,
        rows_imported=changes.imported,
        rows_unchanged=converted.rows - changes.imported,
        rows_retired=changes.replaced + changes.removed,
        rows_replaced=changes.replaced,
        rows_repeated=changes.repeated,
        rows_forgotten=converted.rows_barred,
        rows_rejected=len(converted.rejected),
        rejected=str(rejected) if rows_in else None,
    )


def _enforce_reject_limit(plan: ImportPlan, converted: Converted, max_share: float, file: Location) -> None:
    """Files that an earlier import refused are judged alone again, or the nights since would hide their rejects."""
    rejected = converted.rejected
    rows_in = converted.rows_in
    if not len(rejected):
        enforce_reject_limit(rejected, rows_in, max_share, file, plan.data)
        return
    deliveries = Deliveries(plan.importer.cache.deliveries, {shard: str(shard.file) for shard in plan.new}, "import")
    subsets = []
    for delivery in deliveries.unsettled():
        own = rejected.filter(pc.is_in(rejected[SOURCE], pa.array(delivery.origins, pa.string())))
        accepted = sum(source.rows for name, source in converted.record.sources.items() if name in delivery.origins)
        subsets.append(Subset("rows that came together", accepted + len(own), own))
    enforce_reject_limit(rejected, rows_in, max_share, file, plan.data, subsets)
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
    with cache.editing():
        _require_still_current(plan)
        converted = ready_to_commit(cache, spec, request.read.backbone, converted, plan.importer.barred)
        arriving = Record(converted.files, converted.sources | dict.fromkeys(dropped, Source()))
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
