"""The commands that run a whole job: demo, nightly and submit."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pipelines.cli import options as o
from pipelines.cli import show
from pipelines.cli.terminal import Result, Terminal
from pipelines.storage.location import Location


def demo(terminal: Terminal, folder: Annotated[str, Argument(metavar="DIR")] = "riskheads-demo") -> Result:
    """Run both heads on generated data, from import to scores and a report."""
    root = Location.of(folder)
    session = terminal.session(root / "workspace", embedded=True)
    from pipelines.demo.driver import demo

    return demo(session, root)


def nightly(
    terminal: Terminal,
    config: Annotated[Path, Argument(metavar="CONFIG", help="YAML that names the models, their inputs and outputs")],
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="By default, today. A past night is never retrained")
    ] = None,
    replace: Annotated[bool, o.flag("--replace", "Replace a night that another model published")] = False,
    dry_run: Annotated[bool, o.flag("--dry-run", "Check everything, and stop")] = False,
    accept_drift: o.AcceptDrift = False,
) -> Result:
    """Import, retrain, promote, score and publish, for every model in CONFIG."""
    from pipelines.nightly.config import NightlyConfig, parse_date, today

    settings, night = NightlyConfig.read(config), parse_date(date) if date else today()
    session = terminal.session(Location.of(settings.workspace, config.parent) if settings.workspace else None)
    from pipelines.nightly.driver import nightly

    return nightly(session, settings, config.parent, night, replace, dry_run, accept_drift)


def submit(
    context: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any other riskheads command")],
    address: Annotated[str, Option(metavar="URL", help="The Ray dashboard, such as http://127.0.0.1:8265")],
    detach: Annotated[bool, o.flag("--detach", "Return once the job is accepted")] = False,
    as_json: o.Json = False,
) -> None:
    """Run a command on a cluster as a Ray job, stream its log and return its exit code."""
    arguments = command[1:] if command[0] == "riskheads" else command
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    if not arguments or arguments[0] not in commands.keys() - {"submit"}:
        raise typer.BadParameter(f"start with one of: {', '.join(commands)}", param_hint="COMMAND")
    sent = commands[arguments[0]]
    given = sent.make_context(arguments[0], arguments[1:]).params
    values = (given[parameter.name] for parameter in sent.params if parameter.metavar in o.PLACES)
    paths = [path for value in values if value for path in ([value] if isinstance(value, str) else value)]
    line = [*arguments, "--json"] if as_json and not given["as_json"] else arguments
    config = Path(given["config"]) if given.get("config") else None
    repeats = bool(given.get("replace") or given.get("dry_run") or given.get("accept_drift"))

    def run() -> Result:
        from pipelines.submission.driver import Command, submit

        return submit(address, Command(line, config, paths, given.get("date"), repeats), detach)

    Terminal("--json" in line, show.facts).run(run)
