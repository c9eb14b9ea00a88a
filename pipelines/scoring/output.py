"""The place that scores are published in: whose result is there, and replacing it only by a later one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from heads.checksums import decode_record, encode_record
from pipelines.base.errors import DataError, UsageError
from pipelines.registry.records import Version
from pipelines.storage.location import DAY, STAGED_NAME, Location, age
from pipelines.storage.locks import exclusive
from pipelines.storage.shard import read_errors
from pipelines.storage.workspace import Workspace

FORMAT_VERSION = 1
MODEL_COLUMNS = ("model_name", "model_version")


class Kind(NamedTuple):
    """Of published file."""

    name: str
    option: str  # that says where it goes

    @property
    def footer_key(self) -> str:
        return f"riskheads.{self.name}"

    @property
    def file_name(self) -> str:
        return f"{self.name}.parquet"

    def file_in(self, out: Location) -> Location:
        inside = out / self.file_name
        return out if out.name.lower().endswith(".parquet") and not inside.exists() else inside


SCORES, ALERTS = Kind("scores", "--to"), Kind("alerts", "--alerts")


class Staged(NamedTuple):
    scores: Path
    alerts: Path | None


@dataclass(frozen=True)
class Provenance:
    """What a published file says of itself."""

    model_name: str
    model_version: int
    data: str  # a digest
    started: int = 0  # the run's sequence number

    def is_by(self, version: Version) -> bool:
        return (self.model_name, self.model_version) == (version.name, version.number)

    def footer(self, kind: Kind) -> dict[str, bytes]:
        return {kind.footer_key: encode_record(asdict(self), FORMAT_VERSION)}


class Superseded(Exception):
    """A run that started later has published already."""


def published_by(out: Location, kind: Kind = SCORES) -> Provenance | None:
    """Which model's result is at `out`, if any is. Refuses a place that holds somebody else's files."""
    file, what = kind.file_in(out), kind.name
    remedy = f"Published {what} get a place of their own, and we replace no file but ours. Choose another {kind.option}"
    if file != out:
        if out.info().is_file or out.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(
                f"{what.title()} are Parquet, and can't go in {out}.",
                f"Give {kind.option} a folder or a .parquet file.",
            )
        inside = (entry.base_name for entry in out.entries())
        if strays := [name for name in inside if name != file.name and name[0] != "."]:
            raise UsageError(f"{out} holds {strays[0]}, which riskheads did not write.", f"{remedy}.")
    if not file.exists():
        return None
    try:
        with read_errors(file, KeyError, TypeError, ValueError), file.open() as content:
            stored = decode_record(pq.read_metadata(content).metadata[kind.footer_key.encode()], FORMAT_VERSION)
            return Provenance(stored["model_name"], stored["model_version"], stored["data"], stored.get("started", 0))
    except DataError as error:
        raise UsageError(
            f"{file} is not a file of {what} that riskheads wrote, or is damaged.", f"{remedy}, or delete that file."
        ) from error


def _last_start(out: Location, alerts: Location | None) -> int:
    earlier = (published_by(out), alerts and published_by(alerts, ALERTS))
    return max((one.started for one in earlier if one), default=0)


def sequence_number(workspace: Workspace, out: Location, alerts: Location | None = None) -> int:
    """For a run that starts now: after every run of this workspace, and after those that published in its places."""
    return workspace.next_sequence_number(after=_last_start(out, alerts))


@contextmanager
def replacing(
    workspace: Workspace,
    out: Location,
    alerts: Location | None,
    started: int,
    before: Callable[[Provenance | None], None],
) -> Iterator[Staged]:
    """Files to fill. Each then replaces its earlier self in one step, the alerts first. `before` sees the scores'."""
    scores_file, alerts_file = SCORES.file_in(out), alerts and ALERTS.file_in(alerts)
    with ExitStack() as turn, ExitStack() as files:
        staged = files.enter_context(scores_file.staged(workspace.scratch))
        yield Staged(staged, files.enter_context(alerts_file.staged(workspace.scratch)) if alerts_file else None)
        turn.enter_context(exclusive(workspace.publishing_lock))
        if _last_start(out, alerts) > started:
            raise Superseded
        before(published_by(out))
    for file in filter(None, (scores_file, alerts_file)):
        _clear_leftovers(file)


def _clear_leftovers(file: Location) -> None:
    """A kill can leave a staged file beside the scores when the workspace is on another filesystem."""
    for info in file.parent.entries() if file.is_local else ():
        if STAGED_NAME.fullmatch(info.base_name) and age(info, file.info().mtime_ns / 1e9) > DAY:
            file.at(info.path).delete()
