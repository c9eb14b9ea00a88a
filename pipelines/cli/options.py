"""The arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pipelines.base.settings import MAX_REJECTS, split_pairs
from pipelines.training.settings import train_config

if TYPE_CHECKING:
    from pipelines.features.read_options import ReadOptions

# Parameters with these metavars are places that a cluster has to see; `submit` checks them.
PLACES = ("DATA", "SOURCE...", "CACHE", "OUT", "TABLE", "WEIGHTS", "DIR")
INPUT, GENERAL = "Reading the input", "General"


def flag(name: str, meaning: str, **options: Any) -> Any:
    """Without the empty metavar, help shows <bool> as if a flag took a value."""
    return Option(name, help=meaning, metavar="", **options)


Head = Annotated[str, Argument(metavar="HEAD", help="danger or probability")]
Data = Annotated[str, Argument(metavar="DATA", help="A cache, file, folder, glob or URI")]
Model = Annotated[str, Argument(metavar="MODEL", help="name, name/3, name@alias or a models:/ URI")]
Name = Annotated[str, Option("--name", metavar="NAME", help="The model's name in the registry")]
Config = Annotated[Path | None, Option("--config", metavar="FILE", help="YAML with train: and head: settings")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, such as head.dropout=0.1")]
Labels = Annotated[str | None, Option(metavar="TABLE", help="CSV or Parquet labels, joined on the rows' keys")]
Workers = Annotated[str | None, Option(metavar="N|MIN:MAX", help="By default, the fastest layout")]
Precision = Annotated[Literal["auto", "fp32", "bf16"], Option(help="auto is bf16 where the hardware has it")]
Backbone = Annotated[str | None, Option(metavar="TAG", help="Which backbone made the features", rich_help_panel=INPUT)]
Shape = Annotated[str | None, Option(metavar="T,D", help="One row's shape, for flat vectors", rich_help_panel=INPUT)]
Column = Annotated[
    list[str] | None, Option(metavar="OURS=THEIRS", help="Your name for a column", rich_help_panel=INPUT)
]
Timezone = Annotated[
    str | None,
    Option(metavar="ZONE", help="Whose dates as_of stands for, such as Europe/Berlin", rich_help_panel=INPUT),
]
AcceptDrift = Annotated[bool, flag("--accept-drift", "Accept the rows that have drifted, now and in later runs")]
MaxRejects = Annotated[
    float, Option(min=0, max=1, metavar="SHARE", help="Fail past this share of bad rows", rich_help_panel=INPUT)
]
Json = Annotated[bool, flag("--json", "Print one JSON object on stdout", rich_help_panel=GENERAL)]
Workspace = Annotated[
    str | None,
    Option(metavar="DIR", help="Folder or URI; else RISKHEADS_WORKSPACE, else ./.riskheads", rich_help_panel=GENERAL),
]


@dataclass(frozen=True)
class General:
    workspace: Workspace = None
    as_json: Json = False


@dataclass(frozen=True)
class Reading:
    backbone: Backbone = None
    shape: Shape = None
    column: Column = None
    max_rejects: MaxRejects = MAX_REJECTS
    timezone: Timezone = None

    def options(self) -> "ReadOptions":
        from pipelines.features.read_options import ReadOptions

        return ReadOptions.parse(
            split_pairs(self.column or [], "--column"), self.shape, self.backbone, self.max_rejects, self.timezone
        )


def head_options(overrides: list[str] | None) -> dict[str, Any]:
    """Where there is nothing to train, `head.` goes without saying."""
    return train_config(None, [f"head.{pair.removeprefix('head.')}" for pair in overrides or []]).head
