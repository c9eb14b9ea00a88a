"""`forget`: bar the rows, commit the cache without them, and then delete their bytes everywhere.

What the later steps need is recorded before the first, so after a kill the same command finishes the work.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import date

import pyarrow as pa

from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import UsageError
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
from pipelines.forgetting.witnesses import Witnesses, witnesses_of
from pipelines.keys.ids import canonical
from pipelines.keys.row_keys import groups_of
from pipelines.keys.seen import SeenRows
from pipelines.scoring.nights import night_of, published_nights
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.locks import exclusive
from pipelines.storage.threads import in_threads

BY_ID = "ids"


@dataclass(frozen=True)
class ForgetRequest:
    cache: Location
    ids: Location | None = None
    sources: list[str] = field(default_factory=list)
    before: date | None = None
    scores: list[Location] = field(default_factory=list)
    read: ReadOptions = field(default_factory=ReadOptions)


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
        witnesses = Witnesses()
        if session.has_workspace():
            witnesses = witnesses_of(session.registry, spec, [ids.table] if ids else leaving)
        name = f"{BY_ID if ids else 'rows'}-{digest(to_bar.digest, removal.named)}.json"
        retired, witnesses = _recorded(cache, name, SeenRows.of(spec, leaving), witnesses)
        if barring := replace(to_bar, contents=removal.contents):
            barring.add_to(cache.root)
        selection = removal.selection(retired)
        sources_retired, rows_retired = removal.commit(selection)
        erase_leftovers(cache, selection)
        arrivals = {source.arrival for source in cache.live().sources.values()}

    if ids and not_found and ids.column == spec.columns.group:
        from_scores.warn_if_without(ids.column, files)
    removed = _from_published_scores(session, request.scores, selection)
    changed = 0
    if session.has_workspace():
        nights = [night.folder(session.workspace) for place in request.scores for night in published_nights(place)]
        changed = from_workspace.purge(session.workspace, selection, arrivals, nights)
        names = canonical(ids.ids).to_pylist() if ids else []
        videos = names if ids and ids.column == spec.columns.group else _videos_in(spec, leaving)
        changed += from_workspace.purge_mentions(session.workspace, names, videos, Location.of(session.log.path))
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


def _videos_in(spec: HeadSpec, tables: list[pa.Table]) -> list[str]:
    groups = [found for table in tables if (found := groups_of(spec, table))]
    return [name for some in groups for name in some.unique().drop_null().to_pylist()]


def _recorded(cache: Cache, name: str, retired: SeenRows, witnesses: Witnesses) -> tuple[SeenRows, Witnesses]:
    """With what earlier runs found, whose rows the cache no longer has: of this request, and of any other by id."""
    records = cache.retirements
    if earlier := records.read(name):
        retired = SeenRows.joined([retired.hashes, barred.from_json(earlier["keys"]).hashes])
        witnesses = Witnesses(earlier["models"], earlier["without_record"]) | witnesses
    records.write(name, {"keys": barred.as_json(retired), **vars(witnesses)})
    alike = [other for other in records.modified() if other.startswith(BY_ID) and name.startswith(BY_ID)]
    keys = [barred.from_json(stored["keys"]).hashes for stored in in_threads(records.read, alike) if stored]
    return SeenRows.joined([retired.hashes, *keys]), witnesses


def _from_published_scores(session: Session, places: list[Location], selection: Selection) -> int:
    """They are listed again, since a run may have published just before the cache changed."""
    workspace = session.workspace if session.has_workspace() else None
    with exclusive(workspace.publishing_lock) if workspace else nullcontext():
        scratch, files = workspace.scratch if workspace else None, from_scores.published_files(places)
        return sum(from_scores.remove_rows(file, selection.on(night_of(file)), scratch) for file in files)
