"""What the stages of one command share. Ray and MLflow start only when something needs them."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.base.errors import UsageError
from pipelines.runtime.cluster import Cluster, in_ray_job
from pipelines.storage.location import Location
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
        self.cluster = Cluster(self._workspace.logs, None if embedded else os.environ.get("RAY_ADDRESS"))

    @cached_property
    def workspace(self) -> Workspace:
        self.require_lasting(self._workspace.root, "workspace")
        self._workspace.open()
        return self._workspace

    def require_lasting(self, location: Location, what: str) -> None:
        if in_ray_job() and "/runtime_resources/" in location.path and Location.of(Path()).contains(location):
            raise UsageError(
                f"The {what} {location} is in the job's own folder, which Ray deletes afterwards.",
                "Give an s3:// or gs:// URI, or an absolute path that every node mounts.",
            )

    @cached_property
    def _store(self) -> "Store":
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
        from pipelines.registry.tracking import Tracker

        return Tracker(self._store)

    @cached_property
    def registry(self) -> "Registry":
        from pipelines.registry.versions import Registry

        return Registry(self._store)
