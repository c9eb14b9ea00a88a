"""MLflow runs beside other commands: those going at the same moment, and those that were killed."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import pytest

from pipelines.base.errors import UsageError
from pipelines.promotion import driver as promoting
from pipelines.registry import run_liveness
from pipelines.registry.records import Evidence
from pipelines.registry.run_liveness import HEARTBEAT_TAG, SILENT_SECONDS
from pipelines.session import Session
from tests.processes import until
from tests.support import ROOT, at, register

HOLD_A_RUN = """
import sys
from pipelines.storage.location import Location
from pipelines.session import Session
with Session(Location.of(".riskheads")).tracker.run("train", "held") as run:
    print(run.id, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["embedded", pytest.param("server", marks=pytest.mark.ray)])
def any_session(request, session, monkeypatch):
    if request.param == "server":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("mlflow_server"))
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", uuid.uuid4().hex)
    return Session(at(".riskheads"))


@contextmanager
def run_holder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_A_RUN], env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes
    ) as one:
        try:
            yield one
        finally:
            one.kill()


def status(session, run_id):
    return session._store.client.get_run(run_id).info.status


def status_after_another_run(session, run_id):
    with session.tracker.run("score", "later"):
        return status(session, run_id)


def test_runs_log_the_same_data_at_the_same_moment(any_session):
    trackers = [Session(at(".riskheads")).tracker for _ in range(3)]
    together = Barrier(len(trackers), timeout=30)

    def log(tracker):
        with tracker.run("score", "model") as run:
            for night in range(8):
                together.wait()
                run.log_data("scored", f"s3://bucket/{night}", "digest")
        return len(any_session._store.client.get_run(run.id).inputs.dataset_inputs)

    assert any_session.registry.aliases("model") == {}
    with ThreadPoolExecutor(len(trackers)) as pool:
        assert list(pool.map(log, trackers)) == [8, 8, 8]


def test_commands_create_one_database_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    with run_holder() as first, run_holder() as second:
        assert [len(holder.stdout.readline().strip()) for holder in (first, second)] == [32, 32]


def test_a_killed_run_is_closed_and_can_be_resumed_but_a_paused_one_is_left(session, monkeypatch):
    monkeypatch.setattr(run_liveness, "SILENT_SECONDS", -1)  # a process that can be seen needs no heartbeat
    with run_holder() as holder:
        run_id = holder.stdout.readline().strip()
        holder.send_signal(signal.SIGSTOP)
        assert status_after_another_run(session, run_id) == "RUNNING"
    assert status_after_another_run(session, run_id) == "KILLED"
    with session.tracker.run("train", "held", resume=run_id) as run:
        assert (run.id, status_after_another_run(Session(at(".riskheads")), run_id)) == (run_id, "RUNNING")
    assert status(session, run_id) == "FINISHED"


def test_a_run_on_another_machine_is_closed_only_after_a_long_silence(any_session):
    def started(tags):
        store = any_session._store
        return store.client.create_run(store.experiment.experiment_id, tags=tags).info.run_id

    def silent_for(seconds):
        process = {"scope": "elsewhere", "pid": 2**22 + 1, "started": "1"}
        return started({HEARTBEAT_TAG: json.dumps({"time": time.time() - seconds, "process": process})})

    runs = [silent_for(SILENT_SECONDS + 60), silent_for(3600), started({}), started({HEARTBEAT_TAG: "edited"})]
    assert [status_after_another_run(any_session, run_id) for run_id in runs] == ["KILLED", *["RUNNING"] * 3]


def test_a_heartbeat_reopens_a_run_that_was_taken_for_dead(session, monkeypatch):
    monkeypatch.setattr(run_liveness, "BEAT_SECONDS", 0.05)
    with session.tracker.run("train", "slept") as run:
        session._store.client.set_terminated(run.id, "KILLED")
        until(lambda: status(session, run.id) == "RUNNING", seconds=10)
    assert status(session, run.id) == "FINISHED"


def test_a_deleted_experiment_stops_only_what_logs_a_run(session, monkeypatch):
    for version in [register(session, "probability"), register(session, "probability", backbone="other")]:
        session.registry.move_champion(version, "promote", Evidence(forced=True))
    session._store.client.delete_experiment(session._store.experiment.experiment_id)

    later = Session(at(".riskheads"))
    with pytest.raises(UsageError, match=r"(?s)riskheads has been deleted.*mlflow experiments restore"):
        register(later, "probability", name="another")
    promoting.rollback(later, "model", None)
    assert later.registry.aliases("model")["champion"] == 1
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "fresh")
    assert register(Session(at(".riskheads")), "probability", name="another").number == 1


def test_a_run_records_no_credentials(session):
    url = "https://me:SECRET@hub/model?token=SECRET"
    with session.tracker.run("train", "model") as run:
        run.log_params({"backbone": url})
        run.log_tags({"source": url})
        run.log_data("train", url, "digest")
    recorded = str(session._store.client.get_run(run.id).to_dictionary())
    assert ("SECRET" in recorded, recorded.count("https://***@hub/model?token=***")) == (False, 4)
