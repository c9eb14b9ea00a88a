"""Real servers on loopback, each a process of this test run."""

import uuid

import pytest

from tests import processes


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    port = processes.free_port()
    with processes.server(["moto.server", "-H", "127.0.0.1", "-p", port], port, tmp_path_factory.mktemp("s3")):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def bucket(s3_server, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    name = f"test-{uuid.uuid4().hex[:8]}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    port = processes.free_port()
    with processes.mlflow(port, tmp_path_factory.mktemp("mlflow")):
        yield f"http://127.0.0.1:{port}"
