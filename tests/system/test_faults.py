"""Real faults. After each, nothing is lost, doubled or half visible, and finished work is not redone."""

import json
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from pipelines.scoring import score_file
from pipelines.session import Session
from tests import processes
from tests.processes import alive, family, until
from tests.support import at, clips, command, customers, finish, import_, names_in, read, register, score, start, write

pytestmark = pytest.mark.ray
FILES = 900  # enough that the work goes to Ray in several tasks, and takes a while


def kill_driver(process):
    """Everything that it started must end with it."""
    started = family(process)
    process.kill()
    process.wait()
    until(lambda: not alive(started), seconds=5)


@pytest.fixture
def many_files(tmp_path):
    for index in range(FILES):
        write(tmp_path / f"in/{index:04d}.parquet", clips(2, index, first=2 * index))
    return clips(2 * FILES)["clip_id"]


def saved(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("[!.]*")}


def test_scoring_survives_a_killed_worker_and_a_killed_driver(session, tmp_path, many_files):
    model, shards = register(session, "danger"), tmp_path / ".riskheads/scores/model/files"
    score(session, model, "in/0000.parquet", "out")
    earlier, arguments = (
        Path("out/scores.parquet").read_bytes(),
        ["score", "model/1", "in", "--to=out", "--workers=2", "--json"],
    )

    process = start(*arguments)
    until(lambda: len(saved(shards)) > 1, while_running=process)
    kill_driver(process)
    done = saved(shards)
    assert (names_in("out"), Path("out/scores.parquet").read_bytes()) == (["scores.parquet"], earlier)

    process = start(*arguments)
    until(lambda: len(saved(shards)) > len(done), while_running=process)
    family(process, "ray::MapWorker")[0].kill()
    result = finish(process)
    assert (result["rows_reused"], result["rows_in"]) == (
        sum(shard.scored for file in done for shard in score_file.summaries(at(file)).values()),
        2 * FILES,
    )
    assert done.items() <= saved(shards).items()
    assert pq.read_table("out")["clip_id"].to_pylist() == many_files

    process = start(*arguments)
    until(lambda: list(tmp_path.glob(".riskheads/scratch/.*")), while_running=process)  # it is publishing
    assert family(process, "raylet") == []
    kill_driver(process)
    assert (names_in("out"), pq.read_table("out")["clip_id"].to_pylist()) == (["scores.parquet"], many_files)


def test_import_survives_a_killed_driver_and_a_killed_worker(session, tmp_path, many_files):
    import_(session, "danger", "in/0000.parquet", "cache")
    receipts, arguments = (
        tmp_path / "cache/_riskheads/pending",
        ["import", "danger", "in", "--to=cache", "--workers=1", "--json"],
    )
    process = start(*arguments)
    until(lambda: len(saved(receipts)) > 1, while_running=process)
    kill_driver(process)
    done = saved(receipts)
    assert read("danger", "cache")[0]["clip_id"].to_pylist() == many_files[:2]

    process = start(*arguments)
    until(lambda: len(saved(receipts)) > len(done), while_running=process)
    family(process, "ray::MapWorker")[0].kill()
    finish(process)
    assert done.items() <= saved(receipts).items()
    assert read("danger", "cache")[0]["clip_id"].to_pylist() == many_files


def test_training_survives_a_killed_worker_and_a_killed_driver(session, tmp_path):
    write(tmp_path / "in.parquet", clips(600))
    settings = [
        f"--set={pair}" for pair in ("head.hidden=16", "head.n_hazards=2", "train.epochs=40", "train.patience=40")
    ]
    arguments = ["train", "danger", "in.parquet", "--workers=2", *settings, "--json"]
    unbroken = command(*arguments, "--name=unbroken")

    def epochs():
        return sum(
            len(json.loads(file.read_text())["history"])
            for file in tmp_path.glob(".riskheads/training/*/progress.json")
        )

    process = start(*arguments, "--name=broken")
    until(lambda: epochs() >= 3, while_running=process)
    first_workers, reached = family(process, "ray::RayTrainWorker"), epochs()
    first_workers[0].kill()
    until(lambda: not alive(first_workers) and epochs() > reached + 6, while_running=process)
    kill_driver(process)
    assert session.registry.names() == ["unbroken"]

    process, reached = start(*arguments, "--name=broken"), epochs()
    assert until(lambda: (now := epochs()) != reached and [now], while_running=process)[0] >= 3
    result = finish(process)

    client = session._store.client
    runs = client.search_runs([session._store.experiment.experiment_id], "attributes.run_name = 'train broken'")
    assert [(run.info.run_id, run.info.status) for run in runs] == [(result["run_id"], "FINISHED")]
    curves = [
        [(m.step, m.value) for m in client.get_metric_history(one["run_id"], "val_loss")] for one in (unbroken, result)
    ]
    assert sorted(curves[0]) == sorted(curves[1])
    assert len(curves[1]) == 40
    weights = [
        session.registry.download(*session.registry.versions(name)).model.weights for name in ("unbroken", "broken")
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert command(*arguments, "--name=broken") == result


def test_a_schedulers_stop_ends_training_cleanly(session, tmp_path):
    write(tmp_path / "in.parquet", customers(300))
    process = start("train", "probability", "in.parquet", "--name=model")
    until(lambda: family(process, "ray::TrainController"), while_running=process)
    started = family(process)
    process.terminate()
    assert "Interrupted" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    until(lambda: not alive(started), seconds=10)


def test_impossible_training_fails_and_registers_nothing(session, tmp_path):
    write(tmp_path / "in.parquet", customers(300))
    arguments = ["train", "probability", "in.parquet", "--name=model"]
    assert "can't be scheduled" in command(*arguments, "--workers=4096", code=2)["error"]
    assert "non-finite" in command(*arguments, "--workers=2", "--set=train.lr=1e30", code=1)["error"]
    assert session.registry.names() == []


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small filesystem")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk(session, tmp_path, small_disk):
    model = register(session, "danger")
    write(tmp_path / "in/a.parquet", clips(8))
    score(session, model, "in", "disk/out")
    import_(session, "danger", "in", "disk/cache")
    write(tmp_path / "in/b.parquet", clips(3000, first=8))
    commands = [("score", "model/1", "in", "--to=disk/out", "--summary"), ("import", "danger", "in", "--to=disk/cache")]
    for arguments in commands:
        assert "No space left to write" in command(*arguments, code=1)["error"]
    assert (names_in("disk/out"), len(pq.read_table("disk/out")), len(read("danger", "disk/cache")[0])) == (
        ["scores.parquet"],
        8,
        8,
    )
    subprocess.run(["mount", "-o", "remount,size=30m", small_disk], check=True)
    assert command(*commands[0])["rows_reused"] == 3008
    assert command(*commands[1])["rows_imported"] == 3000


def test_training_outlasts_mlflow_and_is_not_redone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.parquet", customers(300))
    port = processes.free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    arguments = ["train", "probability", "in.parquet", "--name=model", "--json"]
    with processes.mlflow(port, tmp_path):
        process = start(*arguments)
        until(lambda: family(process, "ray::TrainController"), while_running=process)
    assert "MLflow at" in finish(process, 1)["error"]
    with processes.mlflow(port, tmp_path):
        process = start(*arguments)
        out, said = process.communicate()
        assert (json.loads(out)["model_version"], "Starting Ray" in said) == (1, False)
        assert Session(at(".riskheads")).registry.aliases("model") == {"challenger": 1}
