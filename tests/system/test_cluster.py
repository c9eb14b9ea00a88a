"""A head and worker nodes as separate Ray processes, with S3 and MLflow servers, driven through `submit`."""

import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack
from itertools import count

import pyarrow.parquet as pq
import pytest

from pipelines.features.rejects import to_parquet
from pipelines.session import Session
from pipelines.storage.records import read_derived
from pipelines.storage.threads import in_threads
from pipelines.training.checkpoint import FORMAT_VERSION
from tests import processes
from tests.processes import family, free_port, kill_family, until
from tests.support import as_table, at, command, customers, finish, start

pytestmark = pytest.mark.ray
FILES = 900  # several tasks, so that a node can be lost between them
NIGHT = """
workspace: {bucket}/workspace
models:
  - name: nightly
    head: probability
    sources: {bucket}/labelled
    cache: {bucket}/cache
    data: {bucket}/tonight
    to: {bucket}/scores
    retrain:
      workers: 1:2
      train: {{epochs: 30, patience: 30}}
"""


class Nodes:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup, self._port, dashboard = folder, cleanup, free_port(), free_port()
        self._hosts = count(2)  # Ray would swap 127.0.0.1 for an address that others can reach
        self._temp = tempfile.mkdtemp(prefix="rh", dir="/tmp")
        cleanup.callback(shutil.rmtree, self._temp, ignore_errors=True)
        self.env = processes.private_ray(folder / "home") | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        self.address = f"http://127.0.0.1:{dashboard}"
        options = ["--head", "--port", self._port, "--dashboard-port", dashboard, "--num-cpus=0"]
        self.head = self._start(options, dashboard)

    def _start(self, options, port):
        ports = ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
        line = ["ray.scripts.scripts", "start", "--block", "--object-store-memory=200000000", *ports, *options]
        host = next(self._hosts)
        line += [f"--node-ip-address=127.0.0.{host}", f"--temp-dir={self._temp}/{host}"]
        quick = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "99",  # no such device, even on a machine that has some
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "5",
        }
        return self._cleanup.enter_context(
            processes.server(
                line, port, self._folder, self.env | quick | {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "8"}
            )
        )

    def add(self):
        """Its GPU is only a label: Ray would grant it, and torch can't use it."""
        node = self._start([f"--address=127.0.0.2:{self._port}", "--num-cpus=1", "--num-gpus=1"], None)
        until(lambda: family(node, "ray::RuntimeEnvAgent"), while_running=node)
        return node

    def submit(self, *arguments, **env):
        return start("submit", "--address", self.address, "--json", "--", *arguments, env=self.env | env)


@pytest.mark.timeout(600)
def test_a_submitted_night_loses_two_nodes_and_publishes_what_a_local_run_does(
    bucket, mlflow_server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    files = {"labelled/a.parquet": customers(3000)} | {
        f"tonight/{n:03d}.parquet": customers(2, n, first=2 * n) for n in range(FILES)
    }
    list(in_threads(lambda name: at(f"{bucket}/{name}").write(to_parquet(as_table(files[name]))), files))
    (tmp_path / "night.yaml").write_text(NIGHT.format(bucket=bucket))
    (tmp_path / "private.txt").write_text("not for the cluster")
    workspace = at(f"{bucket}/workspace")

    def epochs():
        found = (workspace.at(folder.path) / "progress.json" for folder in (workspace / "training").entries())
        return sum(len((read_derived(file, FORMAT_VERSION) or {"history": []})["history"]) for file in found)

    with ExitStack() as cleanup:
        cluster = Nodes(tmp_path, cleanup)
        nodes = [cluster.add(), cluster.add()]
        assert "did not accept the token" in finish(cluster.submit("models", RAY_AUTH_TOKEN="wrong"), 2)["error"]
        assert "can't see data" in finish(cluster.submit("inspect", "data"), 2)["error"]

        night = cluster.submit("nightly", "night.yaml")
        until(lambda: epochs() >= 2, 300, while_running=night)
        assert [len(family(node, "ray::RayTrainWorker")) for node in nodes] == [1, 1]
        kill_family(nodes.pop())
        until(lambda: (workspace / "scores").exists(), 300, while_running=night)  # training went on alone
        nodes.append(cluster.add())
        until(lambda: len((workspace / "scores/nightly/files").files()) > 1, 300, while_running=night)
        kill_family(next(node for node in nodes if family(node, "ray::MapWorker")))
        assert not at(f"{bucket}/scores").exists()
        result = finish(night)

        again = finish(cluster.submit("nightly", "night.yaml"))
        assert (again["job_id"], again["submitted"]) == (result["job_id"], False)
        assert finish(cluster.submit("rollback", "nobody", "--workspace", workspace), 2)["error"].startswith("The job")
        uploaded = {name for _, _, names in os.walk(cluster._temp) for name in names}
        assert ("config.yaml" in uploaded, "private.txt" in uploaded) == (True, False)

    store = Session(workspace)._store
    [training] = store.client.search_runs([store.experiment.experiment_id], "run_name = 'train nightly'")
    assert training.data.tags["riskheads.layout"] == "1 to 2 x 1 CPU"
    published = at(result["models"][0]["score"]["scores"])
    command("score", "nightly", f"{bucket}/tonight", "--to=local")
    found, expected = pq.read_table(published.open()), pq.read_table("local")
    assert found["customer_id"].to_pylist() == list(range(2 * FILES))
    assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-6)


def test_a_wrong_address_is_reported(tmp_path):
    error = finish(
        start("submit", "--address", f"http://127.0.0.1:{free_port()}", "--json", "--", "models", cwd=tmp_path), 2
    )
    assert "No Ray dashboard answers" in error["error"]
