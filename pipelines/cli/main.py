"""The command line: the commands, and what comes before any of them."""

import gc
import os
import sys
from functools import partial
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from pipelines.base.errors import UsageError
from pipelines.cli.commands import app
from pipelines.cli.options import Json, Workspace, flag
from pipelines.cli.submit import parse, usage_error
from pipelines.cli.terminal import Terminal
from pipelines.submission import driver as submission


@app.command()
def submit(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any other riskheads command")],
    address: Annotated[str, Option(metavar="URL", help="The Ray dashboard, such as http://127.0.0.1:8265")],
    detach: Annotated[bool, flag("--detach", "Return once the job is accepted")] = False,
    as_json: Json = False,
) -> None:
    """Run a command on a cluster as a Ray job, stream its log and return its exit code."""
    parsed = parse(command, as_json)
    Terminal("--json" in parsed.arguments).run(lambda: submission.submit(address, parsed, detach))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("riskheads"))
        raise typer.Exit


@app.callback()
def _before(
    workspace: Workspace = None,
    _: Annotated[bool, flag("--version", "Show the version and exit", callback=_print_version)] = False,
) -> None:
    if workspace:
        os.environ["RISKHEADS_WORKSPACE"] = workspace


def main() -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a quarter of the time to import our libraries
    try:
        sys.exit(app(prog_name="riskheads", standalone_mode=False))
    except typer.TyperException as error:
        if not sys.argv[1:]:  # the help has been shown
            sys.exit(UsageError.exit_code)
        Terminal("--json" in sys.argv).run(partial(_refuse, error))


def _refuse(error: typer.TyperException) -> NoReturn:
    raise usage_error(error)
