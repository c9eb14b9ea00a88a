import os
import shutil

import pytest
import torch
from hypothesis import settings

from pipelines.session import Session
from pipelines.training import launch
from pipelines.training.feature_reads import fetch
from pipelines.training.loop import TrainLoop
from tests.nights import Team
from tests.support import at

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("thorough", deadline=None, max_examples=600, database=None)
settings.load_profile("seeded")

# No test may reach the developer's own servers or accounts, or a cloud's metadata service.
for name in list(os.environ):
    if name.startswith(("RAY_", "MLFLOW_", "RISKHEADS_", "AWS_")):
        del os.environ[name]
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def empty_workspace(tmp_path_factory):
    """Creating MLflow's database takes a second; copying it doesn't."""
    root = tmp_path_factory.mktemp("empty") / "workspace"
    assert Session(at(root)).registry.names() == []
    return root


@pytest.fixture
def session(tmp_path, empty_workspace, monkeypatch):
    """Its workspace is the default one for commands too, as the test runs in its own folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(empty_workspace, tmp_path / ".riskheads")
    return Session(at(".riskheads"))


@pytest.fixture
def training_without_ray(monkeypatch):
    """The real loop, in this process, for tests of what comes before and after it. System tests run it on Ray."""
    monkeypatch.setattr(launch, "fit", lambda _, __, job, *___: TrainLoop(job, torch.device("cpu"), fetch).run())


@pytest.fixture
def team(session, monkeypatch):
    return Team(monkeypatch)
