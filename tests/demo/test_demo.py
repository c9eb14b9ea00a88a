import os
import re
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipelines.demo.results import DemoResult
from tests.processes import alive, family, until
from tests.support import ROOT, command, customers, start, write

pytestmark = pytest.mark.ray


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace to watch connections")
def test_the_demo_learns_stays_on_loopback_and_leaves_a_night_that_runs(tmp_path, monkeypatch):
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    watched = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-yy",
        "-e",
        "trace=connect,listen,sendto",
        "-e",
        "signal=none",
        "-s0",
        "-o",
        str(trace),
    ]
    # Without these two variables, MLflow would keep its telemetry quiet whatever we did.
    env = {"HOME": str(home), "CI": "", "PYTEST_CURRENT_TEST": "", "MLFLOW_DISABLE_TELEMETRY": "false"}
    result = command("demo", tmp_path / "the demo", prefix=[*watched, "env", "-uCI", "-uPYTEST_CURRENT_TEST"], env=env)

    for model in result["models"]:
        assert model["auroc"] > 0.75
        assert pq.read_table(model["scores"]).num_rows == model["rows"]
        assert "Training curves" in Path(model["report"]).read_text()
    nights = result["monitor"]["nights"]
    assert [night["drift"]["status"] for night in nights] == ["ok"] * 6 + ["drifted"]
    assert [bool(night["metrics"]) for night in nights] == [True] * 5 + [False] * 2
    assert "flagged" in Path(result["monitor"]["report"]).read_text()
    calls = trace.read_text()
    contacted = set(re.findall(r'(?:connect|sendto)\(.*?htons\((\d+)\).*?"([\d.:a-f]+)"', calls))
    listening = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", calls))
    loopback = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert {address for _, address in contacted} <= loopback
    assert "53" not in {port for port, _ in contacted}
    assert listening <= loopback
    assert len(listening) * len(contacted) > 0
    assert not list(home.glob("*ray*"))

    calling, predicting, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    # The docs' first snippets, on the demo that is there already.
    exec(
        calling.replace('riskheads.demo("demo")', "made").replace('"demo/', '"the demo/'),
        names := {"made": DemoResult(**result)},
    )
    exec(predicting.replace('"demo/', '"the demo/'), names)
    assert (names["result"].metrics["auroc"], len(names["scores"])) == (result["models"][1]["auroc"], 2000)

    night = command("nightly", result["nightly_config"])
    assert [entry["score"]["drift"]["status"] for entry in night["models"]] == ["ok", "ok"]
    assert night["models"][1]["retrain"]["model_version"] == 2


def test_ctrl_c_leaves_no_process(session, tmp_path):
    write(tmp_path / "in.parquet", customers(2000))
    process = start(
        "train",
        "probability",
        "in.parquet",
        "--name=model",
        "--workers=2",
        "--set=train.epochs=9999",
        "--set=train.patience=9999",
        start_new_session=True,
    )
    until(lambda: list(tmp_path.glob(".riskheads/training/*/progress.json")), while_running=process)
    started = family(process)
    os.killpg(process.pid, signal.SIGINT)
    _, said = process.communicate(timeout=60)
    assert (process.returncode, said.splitlines()[-1]) == (130, "Interrupted. The same command continues from here.")
    assert len(started) > 5
    assert alive(started) == []
