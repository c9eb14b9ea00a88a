"""Opening MLflow: the server at MLFLOW_TRACKING_URI, or the SQLite store in the workspace."""

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import requests
from filelock import FileLock
from mlflow.exceptions import MlflowException

from pipelines.base.digest import digest
from pipelines.base.errors import RiskheadsError, UsageError, first_line
from pipelines.registry.embedded_store import EmbeddedStore
from pipelines.registry.mlflow_client import SharingClient
from pipelines.storage.workspace import Workspace

P = ParamSpec("P")
R = TypeVar("R")
U = TypeVar("U", bound="UsesStore")
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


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
        """It leaves MLflow's own current URI, experiment and run alone: they are the caller's."""
        if server:
            self._open_server(server)
        elif workspace.root.is_local:
            self._open_embedded(EmbeddedStore(Path(workspace.mlflow.path)))
        else:
            raise UsageError(
                f"The workspace {workspace.root} is a URI, where the embedded MLflow store can't live.",
                "Set MLFLOW_TRACKING_URI to an MLflow server.",
            )

    def _open_server(self, server: str) -> None:
        self.uri, self.registry_uri = server, os.environ.get("MLFLOW_REGISTRY_URI") or server
        _require_answer(server, "MLFLOW_TRACKING_URI")
        if self.registry_is_apart:
            _require_answer(self.registry_uri, "MLFLOW_REGISTRY_URI")
        with self.errors(), _opening_lock(server):
            self._open(artifacts=None)

    def _open_embedded(self, embedded: EmbeddedStore) -> None:
        self.uri = self.registry_uri = embedded.uri
        with self.errors(), embedded.opening():
            self._open(embedded.artifacts)
            self.client.search_registered_models(max_results=1)  # the registry connects on its first use
            recorded = self.experiment.artifact_location
            if recorded != embedded.artifacts and recorded.endswith("/mlflow/artifacts"):
                embedded.follow_move(recorded)
                self._open(embedded.artifacts)

    def _open(self, artifacts: str | None) -> None:
        self.client = SharingClient(self.uri, self.registry_uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "riskheads")
        if not self.client.get_experiment_by_name(name):
            with unless("RESOURCE_ALREADY_EXISTS"):
                self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        self.experiment: Any = self.client.get_experiment_by_name(name)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (MlflowException, requests.RequestException) as error:
            raise RiskheadsError(
                f"MLflow at {self.uri} failed: {first_line(error)}",
                "Check the server, its credentials and its disk, "
                "then run the same command again: finished work is kept.",
            ) from error

    def require_active_experiment(self) -> None:
        """A deleted experiment takes no runs, and keeps its name from being used again."""
        with self.errors():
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
        return self.registry_uri != self.uri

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


class UsesStore:
    def __init__(self, store: Store) -> None:
        self._store, self._client = store, store.client


def explained(method: Callable[Concatenate[U, P], R]) -> Callable[Concatenate[U, P], R]:
    """Runs a method inside `Store.errors`."""

    @wraps(method)
    def explaining(self: U, /, *arguments: P.args, **options: P.kwargs) -> R:
        with self._store.errors():
            return method(self, *arguments, **options)

    return explaining
