"""Opening MLflow: the server at MLFLOW_TRACKING_URI, or the SQLite store in the workspace."""

import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

# MLflow reads these on import. Its own defaults phone home, and wait minutes for a dead server.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # or the current folder's project files go into each model
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

import mlflow
import requests
from filelock import FileLock
from mlflow.exceptions import MlflowException

from pipelines.base.digest import digest
from pipelines.base.errors import DataError, RiskheadsError, UsageError, first_line
from pipelines.registry.mlflow_client import SharingClient
from pipelines.storage.workspace import Workspace

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
# Where MLflow keeps absolute paths to artifacts.
PATH_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}


@contextmanager
def mlflow_errors() -> Iterator[None]:
    try:
        yield
    except (MlflowException, requests.RequestException) as error:
        raise RiskheadsError(
            f"MLflow at {mlflow.get_tracking_uri()} failed: {first_line(error)}",
            "Check the server, its credentials and its disk, then run the same command again: finished work is kept.",
        ) from error


@contextmanager
def unless(code: str) -> Iterator[None]:
    """Go on after the block if MLflow fails with this code."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


class Store:
    def __init__(self, workspace: Workspace, server: str | None) -> None:
        if not server and not workspace.root.is_local:
            raise UsageError(
                f"The workspace {workspace.root} is a URI, where the embedded MLflow store can't live.",
                "Set MLFLOW_TRACKING_URI to an MLflow server.",
            )
        folder = Path(workspace.mlflow.path)
        self.uri = server or "sqlite:///" + str(folder / "mlflow.db").replace("%", "%25").replace("?", "%3F")
        self.artifacts = None if server else (folder / "artifacts").as_uri()
        self._registry_uri = (server and os.environ.get("MLFLOW_REGISTRY_URI")) or self.uri
        mlflow.set_tracking_uri(self.uri)
        if not server:  # that call also exports the URI, and the next session would take it for a server
            os.environ.pop("MLFLOW_TRACKING_URI", None)
        with mlflow_errors():
            if server:
                _require_answer(server, "MLFLOW_TRACKING_URI")
                if self.registry_is_apart:
                    _require_answer(self._registry_uri, "MLFLOW_REGISTRY_URI")
                with _opening_lock(server):
                    self._open()
                return
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):  # creating and migrating the database both race
                try:
                    self._open_embedded(folder)
                except Exception:
                    _require_sound(folder / "mlflow.db")
                    raise

    def _open(self) -> None:
        self.client = SharingClient(self.uri, self._registry_uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "riskheads")
        if not self.client.get_experiment_by_name(name):
            with unless("RESOURCE_ALREADY_EXISTS"):
                self.client.create_experiment(
                    name, self.artifacts, {"mlflow.experimentKind": "custom_model_development"}
                )
        self.experiment: Any = self.client.get_experiment_by_name(name)

    def _open_embedded(self, folder: Path) -> None:
        database, ready = folder / "mlflow.db", folder / "ready"
        # The version that last opened the store. If this file is damaged, migrating again does no harm.
        opened_by = re.sub(r"[^\w.]", "", ready.read_text("ascii", "ignore")) if ready.exists() else None
        if opened_by is None:
            # A first migration that was killed leaves tables that MLflow can neither use nor finish.
            if database.exists() and not (folder / "artifacts").exists():
                database.unlink()
        elif opened_by != mlflow.__version__:
            shutil.copyfile(database, folder / f"mlflow-{opened_by}.db.backup")
            subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", self.uri], check=True, capture_output=True)
        self._open()
        if opened_by != mlflow.__version__:
            (folder / "ready.new").write_text(mlflow.__version__)
            (folder / "ready.new").replace(ready)
        if (before := self.experiment.artifact_location) != self.artifacts and before.endswith("/mlflow/artifacts"):
            _follow_move(database, before, self.artifacts or "")
            self._open()

    @mlflow_errors()
    def require_active_experiment(self) -> None:
        """A deleted experiment takes no runs, and keeps its name from being used again."""
        experiment = self.client.get_experiment(self.experiment.experiment_id)
        if experiment.lifecycle_stage != "active":
            restore = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
            raise UsageError(
                f"The MLflow experiment {experiment.name} has been deleted, so no run can be recorded in it.",
                f"Restore it with `MLFLOW_TRACKING_URI={shlex.quote(self.uri)} {restore}`, "
                "or set MLFLOW_EXPERIMENT_NAME to another name.",
            )

    @property
    def registry_is_apart(self) -> bool:
        return self._registry_uri != self.uri

    @property
    def artifacts_are_local(self) -> bool:
        return bool(self.experiment.artifact_location.startswith(("/", "file:")))


def _opening_lock(server: str) -> AbstractContextManager[Any]:
    """Given a database and no server, each client creates the tables that it misses, and two at once break them."""
    if not server.startswith(DATABASES):
        return nullcontext()
    return FileLock(Path(tempfile.gettempdir(), f"riskheads-{os.getuid()}-{digest(server)}.lock"))


def _require_answer(server: str, variable: str) -> None:
    if not server.startswith(("http://", "https://")):
        return
    try:
        requests.get(f"{server.rstrip('/')}/health", timeout=10)
    except requests.exceptions.SSLError:
        return  # it answered, and MLflow has certificate settings of its own
    except requests.RequestException as error:
        raise RiskheadsError(
            f"The MLflow server at {server} does not answer.", f"Start it, or correct {variable}."
        ) from error


def _require_sound(database: Path) -> None:
    try:
        with closing(sqlite3.connect(database)) as connection:
            [verdict] = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError:  # locked or out of reach, which is no damage
        return
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise DataError(
            f"MLflow's database {database} is damaged: {verdict}",
            "Restore it from a backup. Or use a new workspace, and `register` the weights from this one.",
        )


def _follow_move(database: Path, before: str, now: str) -> None:
    """The workspace was moved or copied, and its records must point at its own artifacts."""
    with closing(sqlite3.connect(database)) as connection, connection:
        for table, columns in PATH_COLUMNS.items():
            for column in columns:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, now))
