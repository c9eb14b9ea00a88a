"""The commands. Each turns its arguments into a stage's request, and does no work of its own."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from pipelines.base import config as settings
from pipelines.base.config import MAX_REJECTS
from pipelines.base.errors import UsageError
from pipelines.base.model_ref import CHALLENGER, ModelRef, checked_name
from pipelines.base.storage import Location
from pipelines.cli import options as o
from pipelines.cli import show
from pipelines.cli.terminal import Result, Terminal, workspace_location

if TYPE_CHECKING:
    from pipelines.data.read_options import ReadOptions
    from pipelines.stages.session import Session

app = typer.Typer(
    help="Train small risk heads on cached backbone features, and score with them every night.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run(
    action: Callable[["Session"], Result], workspace: str | None, as_json: bool, display: Any = show.facts
) -> None:
    terminal = Terminal(as_json, display)

    def in_session() -> Result:
        with terminal.session(workspace_location(workspace)) as session:
            return action(session)

    terminal.run(in_session)


def _reading(column: list[str] | None, shape: str | None, backbone: str | None, max_rejects: float) -> "ReadOptions":
    from pipelines.data.read_options import ReadOptions

    return ReadOptions.parse(settings.split_pairs(column or [], "--column"), shape, backbone, max_rejects)


def _head_options(overrides: list[str] | None) -> dict[str, Any]:
    """Where there is nothing to train, `head.` goes without saying."""
    pairs = [pair if pair.startswith("head.") else f"head.{pair}" for pair in overrides or []]
    return settings.train_config(None, pairs).head


def _optional(path: str | None) -> Location | None:
    return None if path is None else Location.of(path)


@app.callback()
def _before(workspace: o.Workspace = None) -> None:
    if workspace:
        os.environ["RISKHEADS_WORKSPACE"] = workspace


@app.command()
def demo(
    folder: Annotated[str, Argument(metavar="DIR")] = "riskheads-demo",
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Run both heads on generated data, from import to scores and a report."""
    terminal = Terminal(as_json, show.demo)

    def run() -> Result:
        root = Location.of(folder)
        with terminal.session(_optional(workspace) or root / "workspace", embedded=True) as session:
            from pipelines.jobs.demo import demo

            return demo(session, root)

    terminal.run(run)


@app.command("import")
def import_(
    head: o.Head,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders, globs or URIs")],
    to: Annotated[str, Option(metavar="CACHE", help="The cache to add to")],
    dtype: Annotated[str | None, Option(metavar="bf16|fp16|fp32", help="By default, the source's own")] = None,
    overrides: o.Set = None,
    workers: o.Workers = None,
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    max_rejects: o.MaxRejects = MAX_REJECTS,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Check features and add them to a cache."""

    def run(session: "Session") -> Result:
        from pipelines.data.read_options import torch_dtype
        from pipelines.data.specs import make_spec
        from pipelines.stages.importing import import_sources

        spec, read = make_spec(head, _head_options(overrides)), _reading(column, shape, backbone, max_rejects)
        places = [Location.of(source) for source in sources]
        return import_sources(
            session, spec, places, Location.of(to), read, torch_dtype(dtype), settings.Workers.parse(workers)
        )

    _run(run, workspace, as_json)


@app.command()
def inspect(
    data: o.Data,
    head: Annotated[str | None, Option("--head", metavar="HEAD", help="By default, told from the columns")] = None,
    overrides: o.Set = None,
    shape: o.Shape = None,
    column: o.Column = None,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Read every row, and show counts, shapes, dtypes, label balance and problems."""

    def run(session: "Session") -> Result:
        from pipelines.stages.inspecting import inspect

        return inspect(session, Location.of(data), head, _head_options(overrides), _reading(column, shape, None, 1))

    _run(run, workspace, as_json, show.inspection)


@app.command()
def train(
    head: o.Head,
    data: o.Data,
    name: o.Name,
    val: Annotated[str | None, Option(metavar="DATA", help="By default, a tenth of DATA")] = None,
    labels: o.Labels = None,
    workers: o.Workers = None,
    config: o.Config = None,
    overrides: o.Set = None,
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    max_rejects: o.MaxRejects = MAX_REJECTS,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Train a head, and register it as NAME@challenger."""

    def run(session: "Session") -> Result:
        chosen, count = settings.train_config(config, overrides or []), settings.Workers.parse(workers)
        from pipelines.data.specs import make_spec
        from pipelines.stages.training import train
        from pipelines.stages.training_plan import TrainRequest

        spec, read = make_spec(head, chosen.head), _reading(column, shape, backbone, max_rejects)
        return train(
            session,
            TrainRequest(name, spec, chosen.train, Location.of(data), _optional(val), _optional(labels), count, read),
        )

    _run(run, workspace, as_json)


@app.command()
def register(
    head: o.Head,
    weights: Annotated[str, Argument(metavar="WEIGHTS", help="A .safetensors or .pt state dict")],
    name: o.Name,
    overrides: o.Set = None,
    backbone: o.Backbone = None,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Adopt weights that you already have, as NAME@challenger."""

    def run(session: "Session") -> Result:
        from pipelines.stages.registering import register

        return register(session, head, Location.of(weights), name, backbone, _head_options(overrides))

    _run(run, workspace, as_json)


@app.command()
def evaluate(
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
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    max_rejects: o.MaxRejects = MAX_REJECTS,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Measure a model on labelled rows that it has not seen, and write a report."""

    def run(session: "Session") -> Result:
        from heads.metrics.bootstrap import MetricOptions
        from pipelines.stages.evaluating import EvaluateRequest, evaluate
        from pipelines.workers.part_scorer import ScoreOptions

        options = ScoreOptions(precision, read=_reading(column, shape, backbone, max_rejects))
        metrics = MetricOptions(top_k=top_k, false_alarm_rate=false_alarm_rate)
        request = EvaluateRequest(
            Location.of(data), _optional(labels), by, options, metrics, settings.Workers.parse(workers)
        )
        return evaluate(session, session.registry.resolve(ModelRef.parse(model)), request)

    _run(run, workspace, as_json, show.evaluation)


@app.command()
def promote(
    model: o.Model,
    on: Annotated[str | None, Option(metavar="DATA", help="Labelled rows to compare it with the champion on")] = None,
    force: Annotated[bool, Option("--force", help="Promote without a comparison")] = False,
    labels: o.Labels = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="By default log_loss, or average_precision for danger")
    ] = None,
    confidence: Annotated[float, Option(min=0.5, max=0.999, metavar="SHARE", help="How sure the gain must be")] = 0.95,
    workers: o.Workers = None,
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    max_rejects: o.MaxRejects = MAX_REJECTS,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Make a model the champion, if it is better. A bare name means its challenger."""

    def run(session: "Session") -> Result:
        if force == (on is not None):
            raise UsageError(
                "promote takes either --on DATA or --force.", "--on compares the model with the champion first."
            )
        from pipelines.stages.evaluating import EvaluateRequest
        from pipelines.stages.promoting import promote
        from pipelines.workers.part_scorer import ScoreOptions

        options = ScoreOptions(read=_reading(column, shape, backbone, max_rejects))
        request = (
            None
            if on is None
            else EvaluateRequest(
                Location.of(on), _optional(labels), options=options, workers=settings.Workers.parse(workers)
            )
        )
        return promote(
            session, session.registry.resolve(ModelRef.parse(model, CHALLENGER)), request, confidence, metric
        )

    _run(run, workspace, as_json, show.verdict)


@app.command()
def rollback(
    name: Annotated[str, Argument(metavar="NAME")],
    to: Annotated[int | None, Option(min=1, metavar="VERSION", help="By default, the champion before this one")] = None,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Restore an earlier champion, and suspend nightly promotion."""

    def run(session: "Session") -> Result:
        from pipelines.stages.promoting import rollback

        return rollback(session, checked_name(name), to)

    _run(run, workspace, as_json, show.verdict)


@app.command()
def models(
    name: Annotated[str | None, Argument(metavar="NAME")] = None, workspace: o.Workspace = None, as_json: o.Json = False
) -> None:
    """List versions, aliases, metrics and promotions."""

    def run(session: "Session") -> Result:
        from pipelines.stages.promoting import list_models

        return list_models(session, name and checked_name(name))

    _run(run, workspace, as_json, show.models)


@app.command()
def score(
    model: o.Model,
    data: o.Data,
    to: Annotated[str, Option(metavar="OUT", help="The folder to publish scores.parquet in")],
    precision: o.Precision = "auto",
    rescore: Annotated[bool, Option("--rescore", help="Ignore saved work")] = False,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="An input column to copy into the scores")] = None,
    summary: Annotated[bool, Option("--summary", help="Add perception_summary")] = False,
    on_drift: Annotated[
        Literal["warn", "block"], Option(help="block publishes nothing when the data has drifted")
    ] = "warn",
    workers: o.Workers = None,
    backbone: o.Backbone = None,
    shape: o.Shape = None,
    column: o.Column = None,
    max_rejects: o.MaxRejects = MAX_REJECTS,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Score whatever is new, and publish the whole result."""

    def run(session: "Session") -> Result:
        from pipelines.stages.scoring import ScoreRequest, score
        from pipelines.workers.part_scorer import ScoreOptions

        options = ScoreOptions(
            precision, tuple(dict.fromkeys(keep or ())), summary, _reading(column, shape, backbone, max_rejects)
        )
        request = ScoreRequest(
            Location.of(data), Location.of(to), options, rescore, settings.Workers.parse(workers), on_drift
        )
        return score(session, session.registry.resolve(ModelRef.parse(model)), request)

    _run(run, workspace, as_json)


@app.command()
def nightly(
    config: Annotated[Path, Argument(metavar="CONFIG", help="YAML that names the models, their inputs and outputs")],
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="By default, today. A past night is never retrained")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Replace a night that another model published")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything, and stop")] = False,
    workspace: o.Workspace = None,
    as_json: o.Json = False,
) -> None:
    """Import, retrain, promote, score and publish, for every model in CONFIG."""
    terminal = Terminal(as_json, show.night)

    def run() -> Result:
        from pipelines.jobs.nightly_config import NightlyConfig, parse_date, today

        chosen, night = NightlyConfig.read(config), parse_date(date) if date else today()
        root = (
            Location.of(chosen.workspace, config.parent)
            if chosen.workspace and not workspace
            else workspace_location(workspace)
        )
        with terminal.session(root) as session:
            from pipelines.jobs.nightly import nightly

            return nightly(session, chosen, config.parent, night, replace, dry_run)

    terminal.run(run)


@app.command()
def submit(
    context: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any other riskheads command")],
    address: Annotated[str, Option(metavar="URL", help="The Ray dashboard, such as http://127.0.0.1:8265")],
    detach: Annotated[bool, Option("--detach", help="Return once the job is accepted")] = False,
    as_json: o.Json = False,
) -> None:
    """Run a command on a cluster as a Ray job, stream its log and return its exit code."""
    arguments = command[1:] if command[0] == "riskheads" else command
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    if not arguments or arguments[0] not in commands.keys() - {"submit"}:
        raise typer.BadParameter(f"start with one of: {', '.join(commands)}", param_hint="COMMAND")
    sent = commands[arguments[0]]
    given = sent.make_context(arguments[0], arguments[1:]).params

    def run() -> Result:
        from pipelines.jobs.submit import Command, submit

        values = (given[parameter.name] for parameter in sent.params if parameter.metavar in o.PLACES)
        paths = [path for value in values if value for path in ([value] if isinstance(value, str) else value)]
        line = [*arguments, "--json"] if as_json and not given["as_json"] else arguments
        repeats = bool(given.get("replace") or given.get("dry_run"))
        return submit(
            address,
            Command(line, Path(given["config"]) if given.get("config") else None, paths, given.get("date"), repeats),
            detach,
        )

    Terminal(as_json or "--json" in arguments, show.facts).run(run)


def main() -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a quarter of the time to import our libraries
    app(prog_name="riskheads")
