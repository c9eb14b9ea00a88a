"""From a function that returns a result to a command that prints it, with the options that commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from pipelines.cli import options as o
from pipelines.cli.terminal import Display, Result, Terminal


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    found = inspect.signature(function).parameters
    return {name: parameter.replace(kind=parameter.KEYWORD_ONLY) for name, parameter in found.items()}


def as_command(function: Callable[..., Result], display: Display) -> Callable[..., None]:
    """Its `terminal` parameter becomes --workspace and --json, and a `reading` one the options of `Reading`."""
    own, general = _parameters(function), _parameters(o.General)
    del own["terminal"]
    reading = _parameters(o.Reading) if own.pop("reading", None) else {}

    @wraps(function)
    def command(workspace: str | None, as_json: bool, **given: Any) -> None:
        if reading:
            given["reading"] = o.Reading(**{name: given.pop(name) for name in reading})
        terminal = Terminal(as_json, display, workspace)
        terminal.run(lambda: function(terminal, **given))

    command.__signature__ = inspect.Signature(list((own | reading | general).values()))  # type: ignore[attr-defined]
    return command
