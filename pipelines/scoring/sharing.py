"""Several models on the same data: one read for them all, and scores that are kept but not published."""

from collections import defaultdict
from collections.abc import Sequence

from pipelines.base.progress import note
from pipelines.features.discovery import Data, discover
from pipelines.registry.records import Version
from pipelines.scoring import publishing
from pipelines.scoring.driver import ScoreRequest, check_request
from pipelines.scoring.output import Provenance, Staged
from pipelines.scoring.store import SavedScores
from pipelines.session import Session
from pipelines.storage.location import Location


def read_once(session: Session, jobs: Sequence[tuple[Version, ScoreRequest]]) -> set[str]:
    """Save the scores of the jobs that can share a read, for `score` to find. Returns the keys of those it made.

    It raises nothing. A job that can't be done fails when it is tried alone, and so fails no other.
    """
    if len(jobs) < 2:
        return set()
    found: dict[Location, Data] = {}
    alike: dict[object, dict[str, SavedScores]] = defaultdict(dict)
    for version, request in jobs:
        try:
            data = found[request.data] = found.get(request.data) or discover([request.data])
            store = _store(session, version, request, data)
        except Exception as error:
            session.log.add_traceback(error)
            continue
        alike[store.way_of_reading()].setdefault(store.identity(), store)
    made: set[str] = set()
    for stores in [list(some.values()) for some in alike.values() if len(some) > 1]:
        try:
            SavedScores.make_together(stores)
        except Exception as error:
            session.log.add_traceback(error)
            note("The shared read failed, so each model goes on alone")
        made.update(*(store.made_now for store in stores))
    return made


def score_aside(session: Session, version: Version, request: ScoreRequest) -> None:
    """Into the file `request.out`, with no checks and no effect on what later runs judge."""
    data = discover([request.data])
    spec, provenance = (
        session.registry.download(version).model.spec,
        Provenance(version.name, version.number, data.digest),
    )
    with _store(session, version, request, data) as saved:
        if saved.scored:
            with request.out.staged() as staged:
                publishing.write_scores(Staged(staged, None), spec, provenance, saved, None)
                data.require_current()


def _store(session: Session, version: Version, request: ScoreRequest, data: Data) -> SavedScores:
    bundle = session.registry.download(version)
    check_request(bundle, data, request)
    options = request.options_for(bundle.model.spec)
    return SavedScores(session, version, bundle, data, options, request.saving(), request.workers)
