"""`forget`: take sources out of a cache, so that no later command reads or imports their rows."""

from collections.abc import Sequence

from pipelines.base.errors import UsageError, did_you_mean
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.record import Record
from pipelines.importing.results import ForgetResult
from pipelines.storage.location import Location


def forget(root: Location, names: Sequence[str]) -> ForgetResult:
    cache = Cache(root)
    if not (layout := cache.layout()):
        raise UsageError(f"There is no cache at {root}.", "Check the path.")
    with cache.editing():
        live = cache.live()
        named = {source for name in names for source in _sources_named(live, name, root)}
        contents = {live.sources[name].content for name in named}  # a copy would keep the rows alive
        leaving = {name: one for name, one in live.sources.items() if one.spans and one.content in contents}
        if leaving:
            cache.commit(layout, Record({}, {name: source.forgotten() for name, source in leaving.items()}))
    return ForgetResult(cache=str(root), sources_retired=len(leaving), rows_retired=Record({}, leaving).rows)


def _sources_named(live: Record, name: str, root: Location) -> list[str]:
    """By its own name, or by that of its file or of a folder above it."""
    if name in live.sources:
        return [name]
    folder = f"{Location.of(name)}/"
    if not (found := [source for source in live.sources if f"{source}/".startswith(folder)]):
        names = [source for source, one in live.sources.items() if one.spans]
        raise UsageError(f"The cache {root} has no source {name}.", did_you_mean(name, names))
    return found
