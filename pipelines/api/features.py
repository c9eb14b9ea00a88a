"""The functions that look at features, and change a cache."""

from __future__ import annotations

import datetime
from typing import Literal

from pipelines.api.arguments import (
    ColumnNames,
    Frames,
    Place,
    Places,
    Settings,
    Shape,
    Share,
    WorkerCount,
    as_list,
    location,
    read_options,
)
from pipelines.api.calls import RAY_DATA, api_function, open_session
from pipelines.base.errors import UsageError
from pipelines.base.settings import MAX_REJECTS
from pipelines.forgetting.results import ForgetResult
from pipelines.importing.results import ImportResult
from pipelines.inspection.results import InspectResult
from pipelines.nightly.config import parse_date
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location
from pipelines.training.settings import head_settings


@api_function
def import_features(
    head: str,
    sources: Places,
    *,
    to: Place,
    dtype: str | None = None,
    on_overwrite: Literal["add", "replace"] | None = None,
    settings: Settings | None = None,
    workers: WorkerCount | None = None,
    backbone: str | None = None,
    window: Frames | None = None,
    stride: Frames | None = None,
    fps: float | None = None,
    shape: Shape | None = None,
    column: ColumnNames | None = None,
    max_rejects: Share = MAX_REJECTS,
    timezone: str | None = None,
    workspace: Place | None = None,
) -> ImportResult:
    """Check features and add them to a cache."""
    with open_session(workspace, warm_up=RAY_DATA if workers else None) as session:
        from pipelines.features.read_options import torch_dtype
        from pipelines.features.specs import make_spec
        from pipelines.importing import driver

        request = driver.ImportRequest(
            spec=make_spec(head, head_settings(settings or {})),
            sources=[Location.of(source) for source in as_list(sources)],
            to=Location.of(to),
            read=read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps),
            dtype=torch_dtype(dtype),
            workers=Workers.parse(workers),
            on_overwrite=on_overwrite,
        )
        return driver.import_sources(session, request)


@api_function
def forget(
    cache: Place,
    *,
    ids: Place | None = None,
    source: Places | None = None,
    before: str | datetime.date | None = None,
    scores: Places | None = None,
    column: ColumnNames | None = None,
    workspace: Place | None = None,
) -> ForgetResult:
    """Erase rows from a cache, the workspace and published scores. No import brings them back."""
    if [ids is not None, bool(source), before is not None].count(True) != 1:
        raise UsageError("forget takes one of --ids, --source and --before.", "Run it once for each.")
    with open_session(workspace) as session:
        from pipelines.forgetting import driver

        if workspace and not session.has_workspace():
            raise UsageError(f"There is no workspace at {workspace}.", "Check --workspace.")
        request = driver.ForgetRequest(
            cache=Location.of(cache),
            ids=location(ids),
            sources=as_list(source or []),
            before=None if before is None else parse_date(str(before)),
            scores=[Location.of(place) for place in as_list(scores or [])],
            read=read_options(column, None, None, None),
        )
        return driver.forget(session, request)


@api_function
def inspect(
    data: Place,
    *,
    head: str | None = None,
    settings: Settings | None = None,
    window: Frames | None = None,
    stride: Frames | None = None,
    fps: float | None = None,
    shape: Shape | None = None,
    column: ColumnNames | None = None,
    timezone: str | None = None,
    workspace: Place | None = None,
) -> InspectResult:
    """Read every row, and show counts, shapes, dtypes, label balance and problems."""
    with open_session(workspace) as session:
        from pipelines.inspection import driver

        read = read_options(column, shape, None, timezone, max_rejects=1).for_videos(window, stride, fps)
        return driver.inspect(session, Location.of(data), head, head_settings(settings or {}), read)
