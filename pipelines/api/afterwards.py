"""The functions for after publishing: how the scores did, and whom to review."""

from __future__ import annotations

from pipelines.api.arguments import (
    ColumnNames,
    Frames,
    Names,
    Place,
    Precision,
    Shape,
    Share,
    TopK,
    WorkerCount,
    as_list,
    location,
    read_options,
)
from pipelines.api.calls import RAY_DATA, api_function, open_session
from pipelines.base.settings import MAX_REJECTS
from pipelines.monitoring.results import MonitorResult
from pipelines.registry.model_ref import ModelRef
from pipelines.reviewing.results import ReviewResult
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location


@api_function
def monitor(
    scores: Place,
    *,
    labels: Place | None = None,
    column: ColumnNames | None = None,
    max_rejects: Share = MAX_REJECTS,
    timezone: str | None = None,
    workspace: Place | None = None,
) -> MonitorResult:
    """Show how the published scores did, night by night, as their labels arrive."""
    with open_session(workspace) as session:
        from pipelines.evaluation.published import Published
        from pipelines.monitoring import driver
        from pipelines.scoring.nights import nights_of_one_output

        root, read = Location.of(scores), read_options(column, None, None, timezone, max_rejects)
        return driver.monitor(Published(session, nights_of_one_output(root), location(labels), read), root)


@api_function
def review(
    model: str,
    data: Place,
    *,
    to: Place,
    top: TopK = 200,
    previous: Place | None = None,
    describe: str | None = None,
    keep: Names | None = None,
    labels: Place | None = None,
    errors: bool = False,
    precision: Precision = "auto",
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
) -> ReviewResult:
    """Write the analysts' queue: the highest scores, each with its reasons."""
    with open_session(workspace, warm_up=RAY_DATA if workers else None) as session:
        from pipelines.reviewing import driver
        from pipelines.scoring.worker import ScoreOptions

        read = read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps)
        request = driver.ReviewRequest(
            data=Location.of(data),
            to=Location.of(to),
            top=top,
            previous=location(previous),
            describe=describe,
            keep=tuple(dict.fromkeys(as_list([] if keep is None else keep))),
            labels=location(labels),
            errors=errors,
            options=ScoreOptions(precision, read=read),
            workers=Workers.parse(workers),
        )
        return driver.review(session, session.registry.resolve(ModelRef.parse(model)), request)
