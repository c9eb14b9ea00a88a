"""The command line. A command turns its arguments into a request, and imports only the stage that it calls."""

import gc
import os
import sys
from functools import partial
from typing import Annotated, NoReturn

import typer

from pipelines.base.errors import UsageError
from pipelines.cli import data_commands, job_commands, model_commands, show
from pipelines.cli import options as o
from pipelines.cli.command import as_command
from pipelines.cli.terminal import Terminal

app = typer.Typer(
    help="Train small risk heads on cached backbone features, and score with them every night.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(as_command(job_commands.demo, show.demo))
app.command("import")(as_command(data_commands.import_, show.facts))
app.command()(as_command(data_commands.forget, show.facts))
app.command()(as_command(data_commands.inspect, show.inspection))
app.command()(as_command(model_commands.train, show.facts))
app.command()(as_command(model_commands.register, show.facts))
app.command()(as_command(model_commands.evaluate, show.evaluation))
app.command()(as_command(model_commands.promote, show.verdict))
app.command()(as_command(model_commands.rollback, show.verdict))
app.command()(as_command(model_commands.models, show.models))
app.command()(as_command(data_commands.score, show.facts))
app.command()(as_command(job_commands.nightly, show.night))
app.command()(job_commands.submit)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("riskheads"))
        raise typer.Exit


@app.callback()
def _before(
    workspace: o.Workspace = None,
    _: Annotated[bool, o.flag("--version", "Show the version and exit", callback=_print_version)] = False,
) -> None:
    if workspace:
        os.environ["RISKHEADS_WORKSPACE"] = workspace


def main() -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a quarter of the time to import our libraries
    try:
        sys.exit(app(prog_name="riskheads", standalone_mode=False))
    except typer.TyperException as error:  # it quotes the arguments, so it is printed as our own errors are
        if not sys.argv[1:]:  # the help has been shown
            sys.exit(UsageError.exit_code)
        Terminal("--json" in sys.argv, show.facts).run(partial(_refuse, error))


def _refuse(error: typer.TyperException) -> NoReturn:
    raise UsageError(error.format_message(), "--help lists the arguments and options.")
