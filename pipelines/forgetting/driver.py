"""`forget`: bar the rows, commit the cache without them, and then delete their bytes everywhere.

What the later steps need is recorded before the first, so after a kill the same command finishes the work.
"""

from dataclasses import dataclass, field
from datetime import date

import pyarrow as pa

from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn
from pipelines.features.cache import barred
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.forgetting import from_scores, from_workspace
from pipelines.forgetting.from_cache import CacheRemoval, erase_leftovers
from pipelines.forgetting.id_table import IdTable
from pipelines.forgetting.results import ForgetResult
from pipelines.forgetting.selection import Selection
from pipelines.keys.ids import canonical
from pipelines.keys.seen import SeenRows
from pipelines.scoring.nights import published_nights
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.locks import exclusive


@dataclass(frozen=True)
class ForgetRequest:
    cache: Location
    ids: Location | None = None
    sources: list[str] = field(default_factory=list)
    before: date | None = None
    scores: list[Location] = field(default_factory=list)
    read: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class _Witnesses:
    """The model versions that saw the rows, and those that have no record of what they saw."""

    models: list[str]
    without_record: list[str]


def forget(session: Session, request: ForgetRequest) -> ForgetResult:
    cache = Cache(request.cache)
    if not (layout := cache.layout()):
        raise UsageError(f"There is no cache at {cache.root}.", "Check the path.")
    if request.before and request.before > date.today():
        raise UsageError(
            f"{request.before} is in the future, so rows still to come would be barred.", "Check --before."
        )
    spec = make_spec(layout.head, layout.options).with_width(layout.width)
    request.read.check(spec)
    ids = IdTable(request.ids, spec, request.read) if request.ids else None
    to_bar = Barred(ids.hashed()) if ids else Barred(before=request.before)
    files = from_scores.published_files(request.scores)
    if not session.has_workspace():
        warn("there is no workspace here, so none is cleared and no model is listed; give --workspace if you have one")

    with cache.editing():
        removal = CacheRemoval(cache, layout, spec, to_bar, request.sources)
        not_found = ids.not_among(removal.live_keys()) if ids else None
        leaving = removal.leaving_keys()
        witnesses = _witnesses(session, spec, [ids.table] if ids else leaving)
        name = f"{digest(to_bar.digest, removal.named)}.json"
        retired, witnesses = _recorded(cache, name, SeenRows.of(spec, leaving), witnesses)
        if to_bar:
            to_bar.add_to(cache.root)
        selection = removal.selection(retired)
        sources_retired, rows_retired = removal.commit(selection)
        erase_leftovers(cache, selection)
        arrivals = {source.arrival for source in cache.live().sources.values()}

    changed, removed = _beyond_the_cache(session, request, selection, ids, files, arrivals)
    return ForgetResult(
        cache=str(cache.root),
        sources_retired=sources_retired,
        rows_retired=rows_retired,
        ids_not_found=not_found,
        workspace_files_changed=changed,
        published_rows_removed=removed if files else None,
        models=witnesses.models,
        models_without_record=witnesses.without_record,
    )


def _witnesses(session: Session, spec: HeadSpec, tables: list[pa.Table]) -> _Witnesses:
    found = _Witnesses([], [])
    if not (tables and session.has_workspace()):
        return found
    registry, keys = session.registry, [_without_groups(spec, table) for table in tables]
    for version in [
        one for name in registry.names() for one in registry.versions(name) if one.summary.head == spec.kind
    ]:
        try:
            seen = registry.seen_rows(version)
        except DataError:
            seen = SeenRows.joined([])
        if any(seen.contains(spec, table).any() for table in keys):
            found.models.append(str(version))
        elif not seen.is_known:
            found.without_record.append(str(version))
    return found


def _without_groups(spec: HeadSpec, table: pa.Table) -> pa.Table:
    """A model that saw other clips of a video has not seen this one."""
    are_videos = table[spec.columns.id][0].as_py() == barred.ANY_ROW
    return table if are_videos else table.select(spec.columns.key(table.column_names))


def _recorded(cache: Cache, name: str, retired: SeenRows, witnesses: _Witnesses) -> tuple[SeenRows, _Witnesses]:
    """With what earlier runs of the same request found, whose rows the cache no longer has."""
    if earlier := cache.retirements.read(name):
        retired = SeenRows.joined([retired.hashes, barred.from_json(earlier["keys"]).hashes])
        models = list(dict.fromkeys([*earlier["models"], *witnesses.models]))
        witnesses = _Witnesses(models, list(dict.fromkeys([*earlier["without_record"], *witnesses.without_record])))
    cache.retirements.write(name, {"keys": barred.as_json(retired), **vars(witnesses)})
    return retired, witnesses


def _beyond_the_cache(
    session: Session,
    request: ForgetRequest,
    selection: Selection,
    ids: IdTable | None,
    files: list[Location],
    arrivals: set[str],
) -> tuple[int, int]:
    """How many of the workspace's files changed, and how many published rows went."""
    if not session.has_workspace():
        return 0, sum(from_scores.remove_rows(file, selection) for file in files)
    workspace = session.workspace
    with exclusive(workspace.publishing_lock):  # a run that published just now had not seen the cache change
        files = from_scores.published_files(request.scores)
        removed = sum(from_scores.remove_rows(file, selection, workspace.scratch) for file in files)
    nights = [night.folder(workspace) for place in request.scores for night in published_nights(place)]
    changed = from_workspace.purge(workspace, selection, arrivals, nights)
    if ids:
        names, of_videos = canonical(ids.ids).to_pylist(), ids.column == selection.spec.columns.group
        changed += from_workspace.purge_mentions(workspace, names, of_videos, Location.of(session.log.path))
    return changed, removed
