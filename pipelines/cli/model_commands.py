"""The commands that make a model version, judge it and move the champion."""

from typing import Annotated

from typer import Argument, Option

from pipelines.base.errors import UsageError
from pipelines.cli import options as o
from pipelines.cli.terminal import Result, Terminal
from pipelines.registry.model_ref import CHALLENGER, ModelRef, checked_name
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location
from pipelines.training.settings import train_config


def _optional(path: str | None) -> Location | None:
    return None if path is None else Location.of(path)


def train(
    terminal: Terminal,
    reading: o.Reading,
    head: o.Head,
    data: o.Data,
    name: o.Name,
    val: Annotated[str | None, Option(metavar="DATA", help="By default, a tenth of DATA")] = None,
    labels: o.Labels = None,
    workers: o.Workers = None,
    config: o.Config = None,
    overrides: o.Set = None,
) -> Result:
    """Train a head, and register it as NAME@challenger."""
    settings, count, session = train_config(config, overrides or []), Workers.parse(workers), terminal.session()
    from pipelines.features.specs import make_spec
    from pipelines.training.driver import train
    from pipelines.training.plan import TrainRequest

    spec, places = make_spec(head, settings.head), (Location.of(data), _optional(val), _optional(labels))
    return train(session, TrainRequest(name, spec, settings.train, *places, count, reading.options()))


def register(
    terminal: Terminal,
    head: o.Head,
    weights: Annotated[str, Argument(metavar="WEIGHTS", help="A .safetensors or .pt state dict")],
    name: o.Name,
    trained_on: Annotated[
        str | None, Option(metavar="DATA", help="Its training and validation rows, for evaluations to leave out")
    ] = None,
    overrides: o.Set = None,
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    timezone: o.Timezone = None,
) -> Result:
    """Adopt weights that you already have, as NAME@challenger."""
    session = terminal.session()
    from pipelines.adoption.driver import register

    options, read = o.head_options(overrides), o.Reading(shape=shape, column=column, timezone=timezone).options()
    return register(session, head, Location.of(weights), name, backbone, options, _optional(trained_on), read)


def evaluate(
    terminal: Terminal,
    reading: o.Reading,
    model: o.Model,
    data: o.Data,
    labels: o.Labels = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also give figures for each value of this column")] = None,
    top_k: Annotated[int, Option(min=1, metavar="K", help="For precision in the top k")] = 100,
    false_alarm_rate: Annotated[
        float, Option(min=1e-6, max=0.999, metavar="SHARE", help="For recall and lead time")
    ] = 0.1,
    precision: o.Precision = "auto",
    workers: o.Workers = None,
) -> Result:
    """Measure a model on labelled rows that it has not seen, and write a report."""
    session = terminal.session()
    from heads.metrics.bootstrap import MetricOptions
    from pipelines.evaluation.driver import EvaluateRequest, evaluate
    from pipelines.scoring.worker import ScoreOptions

    options = ScoreOptions(precision, read=reading.options())
    metrics = MetricOptions(top_k=top_k, false_alarm_rate=false_alarm_rate)
    request = EvaluateRequest(Location.of(data), _optional(labels), by, options, metrics, Workers.parse(workers))
    return evaluate(session, session.registry.resolve(ModelRef.parse(model)), request)


def promote(
    terminal: Terminal,
    reading: o.Reading,
    model: o.Model,
    on: Annotated[str | None, Option(metavar="DATA", help="Labelled rows to compare it with the champion on")] = None,
    force: Annotated[bool, o.flag("--force", "Promote without a comparison")] = False,
    unseen: Annotated[bool, o.flag("--unseen", "State that an adopted model was trained on none of DATA")] = False,
    labels: o.Labels = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="By default log_loss, or average_precision for danger")
    ] = None,
    confidence: Annotated[float, Option(min=0.5, max=0.999, metavar="SHARE", help="How sure the gain must be")] = 0.95,
    workers: o.Workers = None,
) -> Result:
    """Make a model the champion, if it is better. A bare name means its challenger."""
    if force == (on is not None):
        raise UsageError(
            "promote takes either --on DATA or --force.", "--on compares the model with the champion first."
        )
    session = terminal.session()
    from pipelines.evaluation.driver import EvaluateRequest
    from pipelines.promotion.promoting import promote
    from pipelines.scoring.worker import ScoreOptions

    request = None
    if on is not None:
        options = ScoreOptions(read=reading.options())
        request = EvaluateRequest(Location.of(on), _optional(labels), options=options, workers=Workers.parse(workers))
    challenger = session.registry.resolve(ModelRef.parse(model, CHALLENGER))
    return promote(session, challenger, request, confidence, metric, unseen)


def rollback(
    terminal: Terminal,
    name: Annotated[str, Argument(metavar="NAME")],
    to: Annotated[
        str | None, Option(metavar="VERSION", help="2 or NAME/2. By default, the champion before this one")
    ] = None,
) -> Result:
    """Restore an earlier champion, and suspend nightly promotion."""
    session = terminal.session()
    from pipelines.promotion.promoting import rollback

    target = None if to is None else ModelRef.parse(f"{checked_name(name)}/{to}" if to.isdigit() else to)
    return rollback(session, checked_name(name), target)


def models(terminal: Terminal, name: Annotated[str | None, Argument(metavar="NAME")] = None) -> Result:
    """List versions, aliases, metrics and promotions."""
    session = terminal.session()
    from pipelines.promotion.promoting import list_models

    return list_models(session, name and checked_name(name))
