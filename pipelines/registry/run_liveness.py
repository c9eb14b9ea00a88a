"""Telling a run that is going from one whose process was killed, and closing the latter."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from threading import Event, Thread

from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from pipelines.registry.mlflow_store import Store
from pipelines.registry.process_id import ProcessId

HEARTBEAT_TAG = "riskheads.heartbeat"
BEAT_SECONDS = 300
# For a process that can't be seen from here. Far longer than an outage, or than the gap between two clocks.
SILENT_SECONDS = 12 * 3600


def heartbeat() -> str:
    return json.dumps({"time": round(time.time()), "process": asdict(ProcessId.own())})


def mark_running(store: Store, run_id: str) -> None:
    store.client.set_tag(run_id, HEARTBEAT_TAG, heartbeat())  # first, or the run would look abandoned for a moment
    store.client.update_run(run_id, status="RUNNING")


@contextmanager
def beating(store: Store, run_id: str) -> Iterator[None]:
    """A beat also reopens a run that was closed while its machine slept."""
    ended = Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(MlflowException, OSError):
                mark_running(store, run_id)

    heart = Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        ended.set()
        heart.join()  # a last beat must not undo the run's final status


def close_abandoned(store: Store) -> None:
    """One query, unless there is something to close. Tidying up is never a reason to fail."""
    client = store.client
    running = f"attributes.status = 'RUNNING' and tags.`{HEARTBEAT_TAG}` != ''"
    with suppress(MlflowException):
        for run in filter(_is_abandoned, client.search_runs([store.experiment.experiment_id], running)):
            with suppress(MlflowException):
                if _is_abandoned(client.get_run(run.info.run_id)):  # it may have ended or been resumed since
                    client.set_terminated(run.info.run_id, "KILLED")


def _is_abandoned(run: Run) -> bool:
    if run.info.status != "RUNNING":
        return False
    try:
        beat = json.loads(run.data.tags[HEARTBEAT_TAG])
        process, silence = ProcessId(**beat["process"]), time.time() - float(beat["time"])
    except (KeyError, TypeError, ValueError):  # anyone can edit a tag
        return False
    return process.has_ended() if process.is_visible() else silence > SILENT_SECONDS
