"""The API in a process that is somebody else's: a program with things of its own, and a notebook's kernel."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from jupyter_client.manager import start_new_kernel

from tests.processes import alive, family, private_ray, until
from tests.support import ROOT, customers, write

pytestmark = pytest.mark.ray


def test_the_callers_run_ray_and_children_are_left_as_they_were(tmp_path):
    write(tmp_path / "in.parquet", customers(300))
    env = os.environ | private_ray(tmp_path / "home") | {"PYTHONPATH": str(ROOT)}
    program = [sys.executable, "-m", "tests.api.users_program"]
    ended = subprocess.run(program, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    said = ended.stderr.partition("calling\n")[2].partition("called\n")[0].splitlines()
    ours = r"Starting Ray on this machine|[\d-]+ [\d:]+ (Converting|Training|Scoring) .*"
    assert ([line for line in said if not re.fullmatch(ours, line)], len(said) > 3) == ([], True)


class Notebook:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def start(self, code):
        self._client.execute(code)

    def outputs(self):
        """Each kind of output and its content, until the cell ends."""
        found, busy = [], False
        while True:
            message = self._client.get_iopub_msg(timeout=200)
            kind, content = message["msg_type"], message["content"]
            busy |= kind == "execute_input"
            if kind == "status" and content["execution_state"] == "idle" and busy:
                return found
            if kind not in ("status", "execute_input"):
                found.append((kind, content))

    def run(self, code):
        self.start(code)
        return self.outputs()


@contextmanager
def open_notebook(folder):
    env = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    manager, client = start_new_kernel(cwd=str(folder), env=env)
    try:
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_readmes_example_runs_in_a_kernel_with_one_line_of_progress_and_can_be_interrupted(tmp_path):
    for name, rows in {"features": customers(1500), "tonight": customers(200, 1, first=1500)}.items():
        write(tmp_path / name / "a.parquet", rows)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(example.strip().splitlines()) <= 10
    with open_notebook(tmp_path) as notebook:
        kernel = notebook.manager.provisioner.process
        outputs = notebook.run(example)
        assert [content for kind, content in outputs if kind in ("error", "stream")] == []
        assert ("p_likely" in outputs[-1][1]["data"]["text/plain"], len(outputs) < 60, family(kernel)) == (
            True,
            True,
            [],
        )

        *progress, (_, shown) = notebook.run("riskheads.score('fraud', 'tonight', to='again', rescore=True)")
        assert [kind for kind, _ in progress] == ["display_data", *["update_display_data"] * (len(progress) - 1)]
        assert "Scoring tonight with fraud/1: 100%" in progress[-1][1]["data"]["text/plain"]
        assert re.search(r"rows scored</td><td[^>]*>200</td>", shown["data"]["text/html"])
        assert re.search(r"rows scored +200", shown["data"]["text/plain"])

        [(_, error)] = notebook.run("riskheads.models('frod')")
        assert error["traceback"] == ["UsageError: There is no model called frod.\nDid you mean fraud?"]

        notebook.start("riskheads.train('probability', 'cache', name='endless', settings={'train.epochs': 9999})")
        started = until(lambda: family(kernel, "raylet") and family(kernel))
        notebook.manager.interrupt_kernel()
        assert (notebook.outputs()[-1][1]["ename"], alive(started), family(kernel)) == ("KeyboardInterrupt", [], [])
        [(_, shown)] = notebook.run("riskheads.models()")
        assert "fraud/1" in shown["data"]["text/html"]
