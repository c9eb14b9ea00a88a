"""What the steps of one call share. Ray and MLflow start only when something needs them."""

import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.base.errors import UsageError
from pipelines.registry.mlflow_settings import quiet_mlflow
from pipelines.runtime.cluster import Cluster
from pipelines.runtime.environments import in_ray_job
from pipelines.storage.location import Location
from pipelines.storage.log import Log
from pipelines.storage.workspace import Workspace

if TYPE_CHECKING:
    from pipelines.registry.mlflow_store import Store
    from pipelines.registry.tracking import Tracker
    from pipelines.registry.versions import Registry


class Session:
    def __init__(self, workspace: Location, embedded: bool = False) -> None:
        """`embedded` ignores MLFLOW_TRACKING_URI and RAY_ADDRESS."""
        self._workspace = Workspace(workspace)
        self._server = None if embedded else os.environ.get("MLFLOW_TRACKING_URI")
        self.log = Log(self._workspace.logs)
        self.cluster = Cluster(self.log, None if embedded else os.environ.get("RAY_ADDRESS"))
        self._borrowed = ExitStack()

    def close(self) -> None:
        with self._borrowed:
            self.cluster.close()

    @cached_property
    def workspace(self) -> Workspace:
        self.require_lasting(self._workspace.root, "workspace")
        self._workspace.open()
        return self._workspace

    def has_workspace(self) -> bool:
        """Without making one."""
        return self._workspace.exists()

    def require_lasting(self, location: Location, what: str) -> None:
        if in_ray_job() and "/runtime_resources/" in location.path and Location.of(Path()).contains(location):
            raise UsageError(
                f"The {what} {location} is in the job's own folder, which Ray deletes afterwards.",
                "Give an s3:// or gs:// URI, or an absolute path that every node mounts.",
            )

    @cached_property
    def _store(self) -> "Store":
        self._borrowed.enter_context(quiet_mlflow)
        from pipelines.registry.mlflow_store import Store

        if not self._server and self._workspace.root.is_local and self.cluster.spans_machines():
            raise UsageError(
                "The embedded MLflow store would strand the registry on one node of this cluster.",
                "Set MLFLOW_TRACKING_URI to an MLflow server, and give --workspace as a URI.",
            )
        store = Store(self.workspace, self._server)
        if self._server and store.artifacts_are_local and self.cluster.spans_machines():
            raise UsageError(
                f"MLflow keeps this experiment's models at {store.experiment.artifact_location}, on one node's disk.",
                "Start the server with --artifacts-destination, and set MLFLOW_EXPERIMENT_NAME to a new experiment.",
            )
        return store

    @cached_property
    def tracker(self) -> "Tracker":
        store = self._store  # first, since it imports MLflow with care
        from pipelines.registry.tracking import Tracker

        return Tracker(store)

    @cached_property
    def registry(self) -> "Registry":
        store = self._store
        from pipelines.registry.versions import Registry

        return Registry(store)
