"""`submit`, for Python and as a command. It is here since what it sends is a command line, which it first parses."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import typer.main

from pipelines.api.arguments import Place, as_list
from pipelines.api.calls import api_function
from pipelines.base.errors import UsageError
from pipelines.cli.commands import app
from pipelines.cli.options import PLACES
from pipelines.submission import driver
from pipelines.submission.results import SubmitResult


@api_function
def submit(command: str | Sequence[Place], *, address: str, detach: bool = False) -> SubmitResult:
    """Run a command line on a cluster as a Ray job, and stream its log. The result also has the job's JSON keys."""
    words = shlex.split(command) if isinstance(command, str) else as_list(command)
    try:
        parsed = parse(words, as_json=True)
    except typer.TyperException as error:
        raise usage_error(error) from None
    return driver.submit(address, parsed, detach)


def parse(words: list[str], as_json: bool) -> driver.Command:
    if words[:1] == ["riskheads"]:
        words = words[1:]
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    commands.pop("submit", None)
    if not words or words[0] not in commands:
        raise typer.BadParameter(f"start with one of: {', '.join(commands)}", param_hint="COMMAND")
    command = commands[words[0]]
    given = command.make_context(words[0], words[1:]).params
    paths = []
    for parameter in command.params:
        if parameter.metavar in PLACES and given[parameter.name]:
            paths += as_list(given[parameter.name])
    return driver.Command(
        arguments=[*words, "--json"] if as_json and not given["as_json"] else words,
        config=Path(given["config"]) if given.get("config") else None,
        paths=paths,
        date=given.get("date"),
        repeats=any(given.get(name) for name in ("only", "replace", "dry_run", "accept_drift")),
    )


def usage_error(error: typer.TyperException) -> UsageError:
    """It quotes the arguments, so it has to be shown as our own errors are."""
    return UsageError(error.format_message(), "--help lists the arguments and options.")
