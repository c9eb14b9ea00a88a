"""A job that is watched through a failing tunnel, and whose GPU turns out to be of no use."""

import socket
from contextlib import ExitStack, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest

from tests.processes import family, until
from tests.support import customers, finish, import_, start, write
from tests.system.test_cluster import Nodes

pytestmark = pytest.mark.ray


def relay(source, target):
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def failing_tunnel(address):
    """Yields its own address, and a list of what was asked about jobs. It cuts two in three of those requests."""
    asked = []

    class Handler(BaseRequestHandler):
        def handle(self):
            first = self.request.recv(1 << 16)
            if first.startswith(b"POST /api/jobs") or asked:
                asked.append(first.partition(b" HTTP")[0])
                if len(asked) % 3 != 1:
                    return
            with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as head:
                head.sendall(first)
                Thread(target=relay, args=(self.request, head), daemon=True).start()
                relay(head, self.request)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as tunnel:
        tunnel.daemon_threads = True
        Thread(target=tunnel.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{tunnel.server_address[1]}", asked
        finally:
            tunnel.shutdown()


def test_a_late_gpu_that_torch_cannot_use_is_reported_through_a_failing_tunnel(
    session, mlflow_server, tmp_path, monkeypatch
):
    import_(session, "probability", write(tmp_path / "in.parquet", customers(300)), "cache")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    monkeypatch.setenv("RISKHEADS_MAX_GPUS", "1")
    with ExitStack() as cleanup:
        cluster = Nodes(tmp_path, cleanup)
        address, asked = cleanup.enter_context(failing_tunnel(cluster.address))
        train = ["train", "probability", tmp_path / "cache", "--name=late", "--workspace", tmp_path / "workspace"]
        job = start("submit", "--address", address, "--json", "--", *train, env=cluster.env)
        cleanup.callback(job.kill)
        until(lambda: family(cluster.head, "ray::TrainController"), while_running=job)
        cluster.add()
        result = finish(job, 1)
    assert "Ray gave a worker a GPU, but torch" in result["error"]
    assert len(asked) > 6
