"""The commands that go through features: import, inspect, score and forget."""

from typing import Annotated, Literal

from typer import Argument, Option

from pipelines.cli import options as o
from pipelines.cli.terminal import Result, Terminal
from pipelines.registry.model_ref import ModelRef
from pipelines.runtime.workers import Workers
from pipelines.storage.location import Location


def import_(
    terminal: Terminal,
    reading: o.Reading,
    head: o.Head,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Files, folders, globs or URIs")],
    to: Annotated[str, Option(metavar="CACHE", help="The cache to add to")],
    dtype: Annotated[str | None, Option(metavar="bf16|fp16|fp32", help="By default, the source's own")] = None,
    on_overwrite: Annotated[
        Literal["add", "replace"] | None,
        Option(help="Whether a changed file adds to its earlier rows or replaces them"),
    ] = None,
    overrides: o.Set = None,
    workers: o.Workers = None,
) -> Result:
    """Check features and add them to a cache."""
    session = terminal.session()
    from pipelines.features.read_options import torch_dtype
    from pipelines.features.specs import make_spec
    from pipelines.importing.driver import ImportRequest, import_sources

    spec, places = make_spec(head, o.head_options(overrides)), [Location.of(source) for source in sources]
    read, count = reading.options(), Workers.parse(workers)
    request = ImportRequest(spec, places, Location.of(to), read, torch_dtype(dtype), count, on_overwrite)
    return import_sources(session, request)


def forget(
    terminal: Terminal,
    cache: Annotated[str, Argument(metavar="CACHE")],
    source: Annotated[
        list[str], Option(metavar="NAME", help="A file or folder that was imported, or a writer's source")
    ],
) -> Result:
    """Take sources out of a cache. No import brings the same rows back."""
    from pipelines.importing.forgetting import forget

    return forget(Location.of(cache), source)


def inspect(
    terminal: Terminal,
    data: o.Data,
    head: Annotated[str | None, Option("--head", metavar="HEAD", help="By default, told from the columns")] = None,
    overrides: o.Set = None,
    shape: o.Shape = None,
    column: o.Column = None,
    timezone: o.Timezone = None,
) -> Result:
    """Read every row, and show counts, shapes, dtypes, label balance and problems."""
    session = terminal.session()
    from pipelines.inspection.driver import inspect

    read = o.Reading(shape=shape, column=column, max_rejects=1, timezone=timezone).options()
    return inspect(session, Location.of(data), head, o.head_options(overrides), read)


def score(
    terminal: Terminal,
    reading: o.Reading,
    model: o.Model,
    data: o.Data,
    to: Annotated[str, Option(metavar="OUT", help="The folder to publish scores.parquet in")],
    precision: o.Precision = "auto",
    rescore: Annotated[bool, o.flag("--rescore", "Ignore saved work")] = False,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="An input column to copy into the scores")] = None,
    summary: Annotated[bool, o.flag("--summary", "Add perception_summary")] = False,
    on_drift: Annotated[Literal["warn", "block"], Option(help="block publishes nothing that has drifted")] = "warn",
    accept_drift: o.AcceptDrift = False,
    workers: o.Workers = None,
) -> Result:
    """Score whatever is new, and publish the whole result."""
    session = terminal.session()
    from pipelines.scoring.driver import ScoreRequest, score
    from pipelines.scoring.output import sequence_number
    from pipelines.scoring.worker import ScoreOptions

    options = ScoreOptions(precision, tuple(dict.fromkeys(keep or ())), summary, reading.options())
    places, count = (Location.of(data), Location.of(to)), Workers.parse(workers)
    request = ScoreRequest(*places, options, rescore, count, on_drift, accept_drift)
    started = sequence_number(session.workspace, request.out)
    return score(session, session.registry.resolve(ModelRef.parse(model)), request, started)
