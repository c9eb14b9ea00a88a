"""The place that scores are published in: whose result is there, and replacing it only by a later one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow.parquet as pq

from heads.checksums import decode_record, encode_record
from pipelines.base.errors import DataError, UsageError
from pipelines.storage.location import DAY, STAGED_NAME, Location, age
from pipelines.storage.locks import exclusive
from pipelines.storage.shard import read_errors
from pipelines.storage.workspace import Workspace

FORMAT_VERSION = 1
FILE_NAME = "scores.parquet"
FOOTER_KEY = "riskheads.scores"


@dataclass(frozen=True)
class Provenance:
    """What a scores file says of itself."""

    model_name: str
    model_version: int
    data: str  # a digest
    started: int = 0  # the run's sequence number

    def footer(self) -> dict[str, bytes]:
        return {FOOTER_KEY: encode_record(asdict(self), FORMAT_VERSION)}


class Superseded(Exception):
    """A run that started later has published already."""


def scores_file(out: Location) -> Location:
    return out if out.name.lower().endswith(".parquet") and not (out / FILE_NAME).exists() else out / FILE_NAME


def published_by(out: Location) -> Provenance | None:
    """Which model's scores are at `out`, if any are. Refuses a place that holds somebody else's files."""
    file = scores_file(out)
    remedy = "Published scores get a place of their own, and we replace no file but ours. Choose another --to"
    if file != out:
        if out.info().is_file or out.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(f"Scores are Parquet, and can't go in {out}.", "Give --to a folder or a .parquet file.")
        inside = (entry.base_name for entry in out.entries())
        if strays := [name for name in inside if name != FILE_NAME and name[0] != "."]:
            raise UsageError(f"{out} holds {strays[0]}, which riskheads did not write.", f"{remedy}.")
    if not file.exists():
        return None
    try:
        with read_errors(file, KeyError, TypeError, ValueError), file.open() as content:
            stored = decode_record(pq.read_metadata(content).metadata[FOOTER_KEY.encode()], FORMAT_VERSION)
            return Provenance(stored["model_name"], stored["model_version"], stored["data"], stored.get("started", 0))
    except DataError as error:
        raise UsageError(
            f"{file} is not a scores file that riskheads wrote, or is damaged.", f"{remedy}, or delete that file."
        ) from error


def sequence_number(workspace: Workspace, out: Location) -> int:
    """For a run that starts now: after every run of this workspace, and after the one that published at `out`."""
    earlier = published_by(out)
    return workspace.next_sequence_number(after=earlier.started if earlier else 0)


@contextmanager
def replacing(
    workspace: Workspace, out: Location, started: int, before: Callable[[Provenance | None], None]
) -> Iterator[Path]:
    """A file to fill, which then replaces the scores at `out` in one step. `before` sees what it replaces."""
    file = scores_file(out)
    with ExitStack() as turn, file.staged(workspace.scratch) as staged:
        yield staged
        turn.enter_context(exclusive(workspace.publishing_lock))
        earlier = published_by(out)
        if earlier and earlier.started > started:
            raise Superseded
        before(earlier)
    _clear_leftovers(file)


def _clear_leftovers(file: Location) -> None:
    """A kill can leave a staged file beside the scores when the workspace is on another filesystem."""
    for info in file.parent.entries() if file.is_local else ():
        if STAGED_NAME.fullmatch(info.base_name) and age(info, file.info().mtime_ns / 1e9) > DAY:
            file.at(info.path).delete()
