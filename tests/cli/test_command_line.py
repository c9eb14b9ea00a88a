import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.processes import free_port, until
from tests.support import ROOT, command, customers, finish, read, register, start, write


def test_help_imports_neither_torch_nor_ray():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipelines", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "nightly" in run.stdout
    assert not imported & {"torch", "ray", "mlflow"}


def test_exit_codes_and_messages(session, tmp_path):
    write(tmp_path / "my data.parquet", customers())
    write(tmp_path / "narrow.parquet", customers(width=4))
    register(session, "probability")
    cases = {
        ("score", "model", "my data.parquet", "--to", "out"): (2, "no champion yet"),
        ("score", "model/1", "narrow.parquet", "--to", "out"): (3, "4 wide; expected 16"),
        ("submit", "--address=nowhere", "--json", "--", "evaluate", "a", "/b", "--top-k=0"): (2, "--top-k"),
        ("score", "model"): (2, "Missing argument"),
        ("models", "--workspace", "narrow.parquet"): (2, "is not a writable folder"),
        ("promote", "model", "--on", "my data.parquet", "--unseen"): (4, "not better than the trivial baseline"),
    }
    running = {start(*arguments, "--json"): outcome for arguments, outcome in cases.items()}
    for process, (code, message) in running.items():
        assert message in finish(process, code)["error"]


def test_the_work_outlasts_the_reader_of_its_output(session, tmp_path):
    process = start("import", "probability", write(tmp_path / "a.parquet", customers()), "--to", "cache")
    process.stdout.close()
    process.stderr.close()
    assert process.wait(100) == 0
    assert len(read("probability", "cache")[0]) == 60


@pytest.mark.ray
def test_a_dead_mlflow_is_reported_at_once_and_its_password_nowhere(session, tmp_path):
    started, env = time.monotonic(), {"MLFLOW_TRACKING_URI": f"http://me:hunter2@127.0.0.1:{free_port()}"}
    result = command("score", "model", "data", "--to", "out", code=1, env=env)
    assert "does not answer" in result["error"]
    assert time.monotonic() - started < 60  # MLflow's own retries take minutes
    assert "hunter2" not in str(result) + "".join(log.read_text() for log in tmp_path.rglob("*.log"))


def test_a_mistaken_argument_is_quoted_without_its_secret_or_its_escapes(tmp_path):
    process = start("models", "a", "http://me@corp:hunter2@host/\x1b[2J", cwd=tmp_path)
    said = process.communicate()[1]
    assert (process.returncode, r"http://***@host/\x1b[2J" in said) == (2, True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_while_the_command_line_loads_is_quiet(tmp_path, stop):
    process = start("models", cwd=tmp_path)
    mapped = psutil.Process(process.pid).memory_maps
    until(lambda: any("pyarrow" in area.path for area in mapped()), while_running=process)
    process.send_signal(stop)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (130, False)


def test_a_worker_reads_a_cache_without_polars():
    imports = "import sys, pipelines.scoring.worker, pipelines.training.loop; print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", imports], text=True, cwd=ROOT) == "False\n"
