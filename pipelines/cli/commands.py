"""Each function of the API as a command, with the function's own parameters, defaults and summary."""

import inspect
from collections.abc import Callable
from typing import Any

import typer

from pipelines import api
from pipelines.base.result import Result
from pipelines.base.settings import parse_settings, parse_tried, split_pairs
from pipelines.cli.options import REPEATED, USUAL, Json, argument, option
from pipelines.cli.terminal import Terminal

app = typer.Typer(
    help="Train small risk heads on cached backbone features, and score with them every night.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(command_name: str, function: Callable[..., Result], /, **unusual: Any) -> None:
    def command(as_json: bool, **given: Any) -> None:
        Terminal(as_json).run(lambda: function(**_with_mappings(given)))

    spellings, keyword = USUAL | unusual, inspect.Parameter.KEYWORD_ONLY
    parameters = [
        parameter.replace(kind=keyword, annotation=spellings[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    parameters.append(inspect.Parameter("as_json", keyword, default=False, annotation=Json))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command_name, help=function.__doc__)(command)


def _with_mappings(given: dict[str, Any]) -> dict[str, Any]:
    """Some options are repeated as KEY=VALUE, where Python has a dict."""
    if given.get("settings"):
        given["settings"] = parse_settings(given["settings"])
    if given.get("try_"):
        given["try_"] = parse_tried(given["try_"])
    if given.get("column"):
        given["column"] = split_pairs(given["column"], "--column")
    return given


_add("demo", api.demo)
_add("import", api.import_features, to=option("--to", "CACHE", "The cache to add to", str))
_add(
    "forget",
    api.forget,
    scores=option("--scores", "SCORES", "A folder of published scores or alerts to take them out of too", REPEATED),
)
_add("inspect", api.inspect, head=option("--head", "HEAD", "By default, told from the columns"))
_add("train", api.train)
_add("register", api.register)
_add("evaluate", api.evaluate)
_add("promote", api.promote)
_add(
    "rollback",
    api.rollback,
    name=argument("NAME"),
    to=option("--to", "VERSION", "2 or NAME/2. By default, the champion before this one"),
)
_add("models", api.models, name=argument("NAME", kind=str | None))
_add("score", api.score, to=option("--to", "OUT", "The folder to publish scores.parquet in", str))
_add("export", api.export, to=option("--to", "OUT", "The file to write, ending in .safetensors or .onnx", str))
_add("nightly", api.nightly, config=argument("CONFIG", "YAML that names the models, their inputs and outputs"))
_add("monitor", api.monitor, scores=argument("SCORES", "The `to` folder of a nightly file"))
_add("review", api.review, to=option("--to", "OUT", "The .parquet or .csv file to write; the page goes beside it", str))
