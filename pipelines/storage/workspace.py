"""The folder or URI that holds checkpoints, saved scores, rejected rows, reports and the embedded MLflow."""

import os
import re
import tempfile
import time
from dataclasses import dataclass

from pyarrow import fs

from heads.checksums import DamagedError, UnknownFormatError, decode_record, encode_record
from pipelines.base.errors import DataError, UsageError
from pipelines.storage.location import DAY, STAGED_NAME, Location
from pipelines.storage.records import read_derived

FORMAT_VERSION = 1
MARKER, LAST_START = "workspace.json", "last_start.json"
KEEP_DAYS = 14
PRUNED = ("scratch", "rejected", "reports", "training")
# Everything that we put in those folders and among the logs has such a name; anything else there is not ours.
OUR_NAME = re.compile(r"(ray-)?H|H\.(parquet|lock)|.+-H\.html|\d{8}-\d{6}-H\.log".replace("H", "[0-9a-f]{32}"))


@dataclass(frozen=True)
class Workspace:
    root: Location

    def open(self) -> None:
        marker = self.root / MARKER
        if self.root.info().is_file:
            raise UsageError(f"The workspace {self.root} is a file.", "Give --workspace a folder.")
        taken = [name for name in (*PRUNED, "mlflow", "scores", "nights") if (self.root / name).exists()]
        try:
            decode_record(marker.read(), FORMAT_VERSION)
        except UnknownFormatError as error:
            raise DataError(
                f"Can't open the workspace {self.root}: {error}.",
                f"Upgrade riskheads. If no later release has used it, {marker} is damaged: make it an empty file.",
            ) from error
        except (FileNotFoundError, DamagedError) as error:
            if taken and isinstance(error, FileNotFoundError):
                raise UsageError(
                    f"{self.root} is not a workspace, and has a {taken[0]} folder that riskheads did not make.",
                    "Give --workspace a folder of its own.",
                ) from None
            marker.write(encode_record({}, FORMAT_VERSION))

    def next_sequence_number(self, after: int) -> int:
        """A number above `after` and all those given before, even by a machine whose clock is ahead of this one's."""
        file = self.root / LAST_START
        last = read_derived(file, FORMAT_VERSION) or {}
        number: int = max(time.time_ns(), after + 1, last.get("number", 0) + 1)
        file.write(encode_record({"number": number}, FORMAT_VERSION))
        return number

    @property
    def publishing_lock(self) -> Location:
        return self.root / "publishing.lock"

    @property
    def mlflow(self) -> Location:
        return self.root / "mlflow"

    @property
    def scratch(self) -> Location:
        return self.root / "scratch"

    @property
    def logs(self) -> Location:
        return self.root / "logs" if self.root.is_local else temporary_logs()

    @property
    def trainings(self) -> Location:
        return self.root / "training"

    @property
    def every_saved_score(self) -> Location:
        return self.root / "scores"

    @property
    def rejects(self) -> Location:
        return self.root / "rejected"

    @property
    def reports(self) -> Location:
        return self.root / "reports"

    def exists(self) -> bool:
        return (self.root / MARKER).exists()

    def training(self, identity: str) -> Location:
        return self.trainings / identity

    def training_lock(self, identity: str) -> Location:
        return self.trainings / f"{identity}.lock"

    def saved_scores(self, model_name: str) -> Location:
        return self.every_saved_score / model_name

    def deliveries(self, model_name: str) -> Location:
        return self.saved_scores(model_name) / "deliveries"

    def rejected(self, identity: str, kept_in: Location | None = None, stage: str = "") -> Location:
        """In a folder that is pruned, unless they are to be `kept_in` another."""
        if kept_in:
            return kept_in / f"rejected-{stage}-{identity}.parquet"
        return self.rejects / f"{identity}.parquet"

    def report(self, model_name: str, run_id: str) -> Location:
        return self.reports / f"{model_name}-{run_id}.html"

    def monitored(self, model_name: str) -> Location:
        return self.saved_scores(model_name) / "monitored"

    @property
    def nights(self) -> Location:
        return self.root / "nights"

    def night(self, date: str) -> Location:
        return self.nights / date

    def prune(self) -> None:
        """Delete what nothing has touched for KEEP_DAYS. Nights and models stay; scores prune themselves."""
        started = (self.root / LAST_START).info()
        now = started.mtime_ns / 1e9 if started.is_file else time.time()  # this machine's clock may be days off
        for folder in (self.logs, *(self.root / name for name in PRUNED)):
            for info in folder.entries():
                if STAGED_NAME.fullmatch(info.base_name):
                    _delete_if_untouched(folder.at(info.path), info, since=now - DAY)
                elif OUR_NAME.fullmatch(info.base_name):
                    _delete_if_untouched(folder.at(info.path), info, since=now - KEEP_DAYS * DAY)


def _delete_if_untouched(entry: Location, info: fs.FileInfo, since: float) -> None:
    files = [info] if info.is_file else [inner for inner in entry.entries(recursive=True) if inner.is_file]
    if not files or any(file.mtime_ns / 1e9 >= since for file in files):
        return
    if info.is_file:
        entry.delete()
    else:
        entry.delete_folder()


def temporary_logs() -> Location:
    """For a call whose workspace is remote, or that has none."""
    return Location(tempfile.gettempdir()) / f"riskheads-{os.getuid()}" / "logs"
