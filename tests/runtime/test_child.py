"""The supervised child, with ordinary processes in Ray's place."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pipelines.base.errors import RiskheadsError
from pipelines.runtime.child import ChildProcess
from pipelines.runtime.scratch_folder import ScratchFolder
from pipelines.storage.log import Log
from tests.processes import alive, family, until
from tests.support import ROOT, at

# A grandchild that ignores SIGTERM, and whose parent has gone.
LEAVE_AN_ORPHAN = "trap '' TERM; sleep 600 &"
CALLER = f"""
import os, sys, time
from tests.runtime.test_child import start_child
child = start_child(sys.argv[1])
child.call("os:system", {LEAVE_AN_ORPHAN!r})
fork = os.fork()  # as a DataLoader does. It holds the child's pipes open
if fork:
    print(fork, child.folder, flush=True)
time.sleep(600)
"""


def start_child(folder):
    return ChildProcess(os.environ | {"OURS": "1"}, ScratchFolder(Path(folder)), Log(at(folder)))


def test_it_has_its_own_environment_and_takes_only_its_own_processes_with_it(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as users:
        child = start_child(tmp_path)
        child.begin("os:getcwd")
        assert (child.call("os:getenv", "OURS"), os.getenv("OURS")) == ("1", None)
        assert list(child.stream("builtins:iter", [1, 2])) == [1, 2]
        child.call("os:system", LEAVE_AN_ORPHAN)
        started = family(child._supervisor)
        child.close()
        assert (len(started), [one for one in started if one.is_running()], child.folder.exists()) == (2, [], False)
        assert users.poll() is None
        users.kill()


def test_nothing_outlives_a_killed_caller(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, tmp_path], stdout=subprocess.PIPE, text=True, cwd=ROOT
    ) as caller:
        fork, folder = caller.stdout.readline().split()
        started = [process for process in family(caller) if process.pid != int(fork)]
        caller.kill()
    try:
        until(lambda: not alive(started), seconds=5)
        assert (len(started), Path(folder).exists()) == (3, False)
    finally:
        psutil.Process(int(fork)).kill()


def test_nor_does_anything_outlive_a_killed_supervisor(tmp_path):
    child = start_child(tmp_path)
    child.call("os:system", LEAVE_AN_ORPHAN)
    started = family(child._supervisor)
    with pytest.raises(RiskheadsError, match="has died"):
        child.call("time:sleep", 600, tick=child._supervisor.kill)
    until(lambda: not alive(started), seconds=5)
    assert len(started) == 2


def test_a_child_that_dies_is_reported_and_leaves_nothing(tmp_path):
    child = start_child(tmp_path)
    child.call("os:system", LEAVE_AN_ORPHAN)
    started = family(child._supervisor)
    with pytest.raises(RiskheadsError, match="has died"):
        child.call("signal:raise_signal", signal.SIGKILL)
    assert (child.has_ended, alive(started)) == (True, [])


def test_a_bug_in_it_is_reported_with_a_log_that_has_no_secret(tmp_path):
    child = start_child(tmp_path)
    with pytest.raises(RiskheadsError, match=r"Unexpected ValueError: .*\*\*\*@host.*\n.*traceback is in"):
        child.call("builtins:int", "http://me:hunter2@host")
    log = next(tmp_path.glob("*.log")).read_text()
    assert ("Traceback" in log, "hunter2" in log) == (True, False)


def test_a_wait_that_is_given_up_ends_it_at_once(tmp_path):
    def give_up():
        raise TimeoutError

    child, started = start_child(tmp_path), time.monotonic()
    with pytest.raises(TimeoutError):
        child.call("time:sleep", 600, tick=give_up)
    assert (child.has_ended, time.monotonic() - started < 60) == (True, True)
