"""The functions that make a model version, judge it and move the champion."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipelines.adoption.results import RegisterResult
from pipelines.api.arguments import (
    ColumnNames,
    Confidence,
    FalseAlarmRate,
    Frames,
    Place,
    Precision,
    Settings,
    Shape,
    Share,
    TopK,
    WorkerCount,
    location,
    read_options,
)
from pipelines.api.calls import RAY_DATA, RAY_TRAIN, api_function, open_session
from pipelines.base.errors import UsageError
from pipelines.base.settings import CONFIDENCE, MAX_REJECTS
from pipelines.evaluation.results import EvaluateResult
from pipelines.promotion.results import ModelsResult, PromoteResult, RollbackResult
from pipelines.registry.model_ref import CHALLENGER, ModelRef, checked_name
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location
from pipelines.training.results import TrainResult
from pipelines.training.settings import head_settings, train_config


@api_function
def train(
    head: str,
    data: Place,
    *,
    name: str,
    val: Place | None = None,
    labels: Place | None = None,
    workers: WorkerCount | None = None,
    config: Place | None = None,
    settings: Settings | None = None,
    try_: Mapping[str, object] | None = None,
    init: str | None = None,
    backbone: str | None = None,
    window: Frames | None = None,
    stride: Frames | None = None,
    fps: float | None = None,
    shape: Shape | None = None,
    column: ColumnNames | None = None,
    max_rejects: Share = MAX_REJECTS,
    timezone: str | None = None,
    workspace: Place | None = None,
) -> TrainResult:
    """Train a head, and register it as NAME@challenger."""
    tried = {"try": try_} if try_ else {}
    chosen = train_config(None if config is None else Path(config), {**(settings or {}), **tried})
    count = Workers.parse(workers)
    with open_session(workspace, warm_up=RAY_TRAIN) as session:
        from pipelines.features.specs import make_spec
        from pipelines.training import driver
        from pipelines.training.request import Start, TrainRequest

        start = Start.of(session, session.registry.resolve(ModelRef.parse(init))) if init else None
        request = TrainRequest(
            name=name,
            spec=start.spec_for(head, chosen.head) if start else make_spec(head, chosen.head),
            settings=chosen.train,
            data=Location.of(data),
            val=location(val),
            labels=location(labels),
            workers=count,
            tried=chosen.try_,
            start=start,
            read=read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps),
        )
        return driver.train(session, request)


@api_function
def register(
    head: str,
    weights: Place,
    *,
    name: str,
    trained_on: Place | None = None,
    settings: Settings | None = None,
    backbone: str | None = None,
    window: Frames | None = None,
    stride: Frames | None = None,
    fps: float | None = None,
    shape: Shape | None = None,
    column: ColumnNames | None = None,
    timezone: str | None = None,
    workspace: Place | None = None,
) -> RegisterResult:
    """Adopt weights that you already have, as NAME@challenger."""
    with open_session(workspace) as session:
        from pipelines.adoption import driver

        options = head_settings(settings or {})
        read = read_options(column, shape, None, timezone).for_videos(window, stride, fps)
        return driver.register(session, head, Location.of(weights), name, backbone, options, location(trained_on), read)


@api_function
def evaluate(
    model: str,
    data: Place,
    *,
    labels: Place | None = None,
    by: str | None = None,
    top_k: TopK = 100,
    false_alarm_rate: FalseAlarmRate = 0.1,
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
) -> EvaluateResult:
    """Measure a model on labelled rows that it has not seen, and write a report."""
    with open_session(workspace, warm_up=RAY_DATA if workers else None) as session:
        from heads.metrics.bootstrap import MetricOptions
        from pipelines.evaluation import driver
        from pipelines.evaluation.held_out import EvaluateRequest
        from pipelines.scoring.worker import ScoreOptions

        read = read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps)
        request = EvaluateRequest(
            data=Location.of(data),
            labels=location(labels),
            by=by,
            options=ScoreOptions(precision, read=read),
            metrics=MetricOptions(top_k=top_k, false_alarm_rate=false_alarm_rate),
            workers=Workers.parse(workers),
        )
        return driver.evaluate(session, session.registry.resolve(ModelRef.parse(model)), request)


@api_function
def promote(
    model: str,
    *,
    on: Place | None = None,
    shadow: Place | None = None,
    force: bool = False,
    unseen: bool = False,
    labels: Place | None = None,
    metric: str | None = None,
    confidence: Confidence = CONFIDENCE,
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
) -> PromoteResult:
    """Make a model the champion, if it is better. A bare name means its challenger."""
    if [on is not None, shadow is not None, force].count(True) != 1:
        raise UsageError(
            "promote takes either --on DATA, --shadow SCORES or --force.",
            "--on compares the model with the champion first.",
        )
    if shadow is not None and labels is None:
        raise UsageError("--shadow needs --labels.", "Give the labels of the published nights.")
    with open_session(workspace, warm_up=RAY_DATA if workers else None) as session:
        from pipelines.evaluation.held_out import EvaluateRequest
        from pipelines.evaluation.published import Published
        from pipelines.promotion import driver
        from pipelines.scoring.nights import nights_of_one_output
        from pipelines.scoring.worker import ScoreOptions

        read = read_options(column, shape, backbone, timezone, max_rejects).for_videos(window, stride, fps)
        request: EvaluateRequest | Published | None = None
        if on is not None:
            options = ScoreOptions(read=read)
            request = EvaluateRequest(
                Location.of(on), location(labels), options=options, workers=Workers.parse(workers)
            )
        if shadow is not None:
            request = Published(session, nights_of_one_output(Location.of(shadow)), location(labels), read)
        challenger = session.registry.resolve(ModelRef.parse(model, CHALLENGER))
        return driver.promote(session, challenger, request, confidence, metric, unseen)


@api_function
def rollback(name: str, *, to: int | str | None = None, workspace: Place | None = None) -> RollbackResult:
    """Restore an earlier champion, suspend nightly promotion, and list the nights to replace."""
    checked_name(name)
    target = None if to is None else ModelRef.parse(f"{name}/{to}" if str(to).isdigit() else str(to))
    with open_session(workspace) as session:
        from pipelines.promotion import driver

        return driver.rollback(session, name, target)


@api_function
def models(name: str | None = None, *, workspace: Place | None = None) -> ModelsResult:
    """List versions, aliases, metrics and promotions."""
    with open_session(workspace) as session:
        from pipelines.promotion import driver

        return driver.list_models(session, checked_name(name) if name else None)
