"""How the command line spells each argument of the API. Defaults and limits are the functions' own."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from pipelines.api.arguments import CONFIDENCE, FALSE_ALARM_RATE, FRAMES, SHARE, TOP_K, Range

# Parameters with these metavars are places that a cluster has to see; `submit` checks them.
PLACES = ("DATA", "SOURCE...", "CACHE", "OUT", "TABLE", "WEIGHTS", "DIR", "SCORES")
INPUT, GENERAL = "Reading the input", "General"


def argument(metavar: str, meaning: str | None = None, kind: Any = str) -> Any:
    return Annotated[kind, Argument(metavar=metavar, help=meaning)]


def option(name: str, metavar: str | None, meaning: str, kind: Any = str | None, panel: str | None = None) -> Any:
    return Annotated[kind, Option(name, metavar=metavar, help=meaning, rich_help_panel=panel)]


def number(name: str, metavar: str, meaning: str, kind: Any, limits: Range, panel: str | None = None) -> Any:
    spelling = Option(name, metavar=metavar, help=meaning, min=limits.least, max=limits.most, rich_help_panel=panel)
    return Annotated[kind, spelling]


def flag(name: str, meaning: str, **options: Any) -> Any:
    """Without the empty metavar, help shows <bool> as if a flag took a value."""
    return Option(name, help=meaning, metavar="", **options)


def switch(name: str, meaning: str) -> Any:
    return Annotated[bool, flag(name, meaning)]


REPEATED = list[str] | None
Json = Annotated[bool, flag("--json", "Print one JSON object on stdout", rich_help_panel=GENERAL)]
Workspace = Annotated[
    str | None,
    Option(metavar="DIR", help="Folder or URI; else RISKHEADS_WORKSPACE, else ./.riskheads", rich_help_panel=GENERAL),
]
USUAL = {
    "accept_drift": switch("--accept-drift", "Accept the rows that have drifted, now and in later runs"),
    "alerts": option("--alerts", "OUT", "A folder to publish alerts.parquet in, a row an alert"),
    "backbone": option("--backbone", "TAG", "Which backbone made the features", panel=INPUT),
    "before": option("--before", "YYYY-MM-DD", "The rows as of earlier days; without as_of, those imported earlier"),
    "by": option("--by", "COLUMN", "Also give figures for each value of this column"),
    "cache": argument("CACHE"),
    "column": option("--column", "OURS=THEIRS", "Your name for a column", REPEATED, INPUT),
    "confidence": number("--confidence", "SHARE", "How sure the gain must be", float, CONFIDENCE),
    "config": option("--config", "FILE", "YAML with train: and head: settings"),
    "data": argument("DATA", "A cache, file, folder, glob or URI"),
    "date": option("--date", "YYYY-MM-DD", "By default, today. A past night is never retrained"),
    "describe": option("--describe", "COLUMN", "A list column with words for each position"),
    "dry_run": switch("--dry-run", "Check everything, and stop"),
    "dtype": option("--dtype", "bf16|fp16|fp32", "By default, the source's own"),
    "errors": switch("--errors", "List the worst misses and false alarms"),
    "false_alarm_rate": number("--false-alarm-rate", "SHARE", "For `recall`, by video", float, FALSE_ALARM_RATE),
    "folder": argument("DIR"),
    "force": switch("--force", "Promote without a comparison"),
    "fps": option("--fps", "RATE", "Frames a second, for videos without frame_time", float | None, INPUT),
    "head": argument("HEAD", "danger or probability"),
    "ids": option("--ids", "TABLE", "CSV or Parquet with the id column"),
    "init": option("--init", "MODEL", "Start from that version's weights"),
    "keep": option("--keep", "COLUMN", "An input column to copy into the result", REPEATED),
    "labels": option("--labels", "TABLE", "CSV or Parquet labels, joined on the rows' keys"),
    "max_rejects": number("--max-rejects", "SHARE", "Fail past this share of bad rows", float, SHARE, INPUT),
    "metric": option("--metric", "NAME", "By default log_loss, or average_precision for danger"),
    "model": argument("MODEL", "name, name/3, name@alias or a models:/ URI"),
    "name": option("--name", "NAME", "The model's name in the registry", str),
    "on": option("--on", "DATA", "Labelled rows to compare it with the champion on"),
    "on_drift": option("--on-drift", None, "block publishes nothing that has drifted", Literal["warn", "block"]),
    "on_overwrite": option(
        "--on-overwrite",
        None,
        "Whether a changed file adds to its earlier rows or replaces them",
        Literal["add", "replace"] | None,
    ),
    "only": option("--only", "NAME", "Run just this model's entries", REPEATED),
    "precision": option("--precision", None, "auto is bf16 where the hardware has it", Literal["auto", "fp32", "bf16"]),
    "previous": option("--previous", "SCORES", "Earlier scores, or a nightly folder, for each row's earlier band"),
    "replace": switch("--replace", "Replace a night that another model published"),
    "rescore": switch("--rescore", "Ignore saved work"),
    "settings": option("--set", "KEY=VALUE", "One setting, such as head.dropout=0.1", REPEATED),
    "shadow": option("--shadow", "SCORES", "Judge it on its nights in the shadow of this nightly folder"),
    "shape": option("--shape", "T,D", "One row's shape, for flat vectors", panel=INPUT),
    "source": option("--source", "NAME", "A file or folder that was imported, or a writer's source", REPEATED),
    "sources": argument("SOURCE...", "Files, folders, globs or URIs", list[str]),
    "stride": number("--stride", "FRAMES", "From one window to the next. By default, 1", int | None, FRAMES, INPUT),
    "summary": switch("--summary", "Add perception_summary"),
    "timezone": option("--timezone", "ZONE", "Whose dates as_of stands for, such as Europe/Berlin", panel=INPUT),
    "top": number("--top", "N", "How many customers or videos", int, TOP_K),
    "top_k": number("--top-k", "K", "For precision in the top k", int, TOP_K),
    "trained_on": option("--trained-on", "DATA", "Its training and validation rows, for evaluations to leave out"),
    "try_": option("--try", "KEY=A,B,C", "Train every combination in one pass, and register the best", REPEATED),
    "unseen": switch("--unseen", "State that an adopted model was trained on none of DATA"),
    "val": option("--val", "DATA", "By default, a tenth of DATA"),
    "weights": argument("WEIGHTS", "A .safetensors or .pt state dict"),
    "window": number("--window", "FRAMES", "Cut whole videos into windows this long", int | None, FRAMES, INPUT),
    "workers": option("--workers", "N|MIN:MAX", "By default, the fastest layout"),
    "workspace": Workspace,
}
