"""MLflow runs. Only the driver writes to them."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException

from pipelines.base.errors import RiskheadsError
from pipelines.base.redaction import redact_urls
from pipelines.registry.mlflow_store import Store, UsesStore, explained
from pipelines.registry.run_liveness import HEARTBEAT_TAG, beating, close_abandoned, heartbeat, mark_running


class Run(UsesStore):
    def __init__(self, store: Store, run_id: str) -> None:
        super().__init__(store)
        self.id = run_id

    def log_params(self, values: Mapping[str, object]) -> None:
        params = [Param(_key(key), redact_urls(str(value))[:6000]) for key, value in values.items()]
        self._client.log_batch(self.id, params=params)

    def log_tags(self, values: Mapping[str, str]) -> None:
        for key, value in values.items():
            self._client.set_tag(self.id, key, redact_urls(value))

    def log_metrics(self, values: Mapping[str, float | None]) -> None:
        self.log_steps({0: values})

    @explained
    def log_steps(self, steps: Mapping[int, Mapping[str, float | None]]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(_key(key), value, now, step)
            for step, values in steps.items()
            for key, value in values.items()
            if value is not None
        ]
        self._client.log_batch(self.id, metrics)

    def last_step(self, metric: str) -> int:
        return max((entry.step for entry in self._client.get_metric_history(self.id, metric)), default=0)

    def log_data(self, role: str, name: str, digest: str) -> None:
        name = redact_urls(name)
        dataset = Dataset(name[-500:], digest, "external", json.dumps({"uri": name}))
        self._client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", role)])])

    def log_text(self, name: str, text: str) -> None:
        self._client.log_text(self.id, text, name)

    def log_folder(self, name: str, folder: Path) -> str:
        """Returns the URI of the copy."""
        self._client.log_artifacts(self.id, str(folder), name)
        return f"{self._client.get_run(self.id).info.artifact_uri}/{name}"


class Tracker:
    def __init__(self, store: Store) -> None:
        store.require_active_experiment()
        self._store = store
        self._open: list[str] = []

    @contextmanager
    def run(self, command: str, subject: str, resume: str | None = None) -> Iterator[Run]:
        """A run, nested in the one that is open. `resume` continues that run, if it still exists."""
        client = self._store.client
        with self._store.errors():
            self._store.require_active_experiment()
            if resume and self._is_live(resume):
                run_id = resume
                mark_running(self._store, run_id)
            else:
                run_id = self._create(command, subject)
            self._open.append(run_id)
            try:
                if len(self._open) == 1:
                    close_abandoned(self._store)
                with beating(self._store, run_id):
                    yield Run(self._store, run_id)
            except BaseException as error:
                with suppress(MlflowException):
                    if isinstance(error, RiskheadsError):
                        client.set_tag(run_id, "riskheads.error", error.problem[:5000])
                    client.set_terminated(run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            finally:
                self._open.pop()
            client.set_terminated(run_id)

    def _create(self, command: str, subject: str) -> str:
        tags = {"riskheads.command": command, HEARTBEAT_TAG: heartbeat()}
        if self._open:
            tags["mlflow.parentRunId"] = self._open[-1]
        experiment_id = self._store.experiment.experiment_id
        return str(self._store.client.create_run(experiment_id, tags=tags, run_name=f"{command} {subject}").info.run_id)

    def _is_live(self, run_id: str) -> bool:
        try:
            return bool(self._store.client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


def _key(text: str) -> str:
    return re.sub(r"[^\w. -]", "_", text)[:250]
