"""The functions that score."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pipelines.api.arguments import (
    ColumnNames,
    Frames,
    Names,
    Place,
    Precision,
    Shape,
    Share,
    WorkerCount,
    as_list,
    location,
    read_options,
)
from pipelines.api.calls import RAY_DATA, api_function, open_session
from pipelines.base.settings import MAX_REJECTS
from pipelines.registry.model_ref import ModelRef
from pipelines.runtime.workers import Workers
from pipelines.scoring.results import ScoreResult
from pipelines.storage.location import Location

if TYPE_CHECKING:
    from pipelines.scoring.loaded_model import LoadedModel


@api_function
def score(
    model: str,
    data: Place,
    *,
    to: Place,
    alerts: Place | None = None,
    precision: Precision = "auto",
    rescore: bool = False,
    keep: Names | None = None,
    summary: bool = False,
    on_drift: Literal["warn", "block"] = "warn",
    accept_drift: bool = False,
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
) -> ScoreResult:
    """Score whatever is new, and publish the whole result."""
    with open_session(workspace, warm_up=RAY_DATA if workers else None) as session:
        from pipelines.scoring import driver, output
        from pipelines.scoring.worker import ScoreOptions

        read = read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps)
        request = driver.ScoreRequest(
            data=Location.of(data),
            out=Location.of(to),
            options=ScoreOptions(precision, tuple(dict.fromkeys(as_list([] if keep is None else keep))), summary, read),
            rescore=rescore,
            workers=Workers.parse(workers),
            on_drift=on_drift,
            accept_drift=accept_drift,
            alerts=location(alerts),
        )
        sequence = output.sequence_number(session.workspace, request.out, request.alerts)
        return driver.score(session, session.registry.resolve(ModelRef.parse(model)), request, sequence)


@api_function
def load(model: str, *, precision: Precision = "fp32", workspace: Place | None = None) -> LoadedModel:
    """Fetch a model, to `predict` with on frames in memory. No code from the registry runs."""
    with open_session(workspace) as session:
        from pipelines.scoring.loaded_model import LoadedModel

        version = session.registry.resolve(ModelRef.parse(model))
        return LoadedModel(version, session.registry.download(version).model, precision)
