"""The Ray to work on: the one at RAY_ADDRESS, or a private one that starts on first use."""

import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit

import psutil

from pipelines.base.errors import RiskheadsError, UsageError
from pipelines.base.progress import note, warn
from pipelines.base.redaction import redact_file
from pipelines.runtime import scratch_folder
from pipelines.storage.location import Location

T = TypeVar("T")
CODE = [str(Path(__file__).parents[2] / package) for package in ("heads", "pipelines")]
# Where the storage is, but never the keys to it: a runtime environment shows in Ray's dashboard.
STORAGE_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",  # prestarted workers lack our environment and would go unused
    "RAY_idle_worker_killing_time_threshold_ms": "120000",  # a reader takes two seconds to start again
    "RAY_enable_metrics_collection": "0",
}
OBJECT_STORE_BYTES = 1 << 30
SWEEPER = str(Path(__file__).with_name("ray_sweeper.py"))


def wait_seconds() -> float:
    return float(os.environ.get("RISKHEADS_WAIT_SECONDS", 1200))


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@dataclass(frozen=True)
class Capacity:
    cpus_by_node: list[int]
    gpus: int
    cpus_per_gpu: int
    may_grow: bool  # an autoscaler can add nodes, so what is there now is no limit

    @property
    def cpus(self) -> int:
        return sum(self.cpus_by_node)


class Cluster:
    def __init__(self, logs: Location, address: str | None) -> None:
        self.address = address or "local"
        self._logs = logs
        self.private_folder: str | None = None
        self._children_before_ray: list[int] = []

    @property
    def is_private(self) -> bool:
        return self.address == "local"

    def connect(self) -> None:
        if self.is_private and "ray" not in sys.modules:
            os.environ.update(PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))  # Ray reads these on import
        import ray

        if ray.is_initialized():
            return
        on_terminate = signal.getsignal(signal.SIGTERM)
        if self.is_private:
            self._start_private()
        else:
            self._join()
        if signal.getsignal(signal.SIGTERM) != on_terminate:  # Ray's own handler exits without a word
            signal.signal(signal.SIGTERM, on_terminate)

    def _start_private(self) -> None:
        import ray

        note("Starting Ray on this machine")
        self._children_before_ray = [child.pid for child in psutil.Process().children()]
        scratch_folder.clear_abandoned()
        folder = scratch_folder.claim()
        self.private_folder = str(folder)
        # A head that finds no launcher config in its home folder asks the clouds' metadata servers where
        # it is. So it gets a home of its own; workers keep the user's, with its credentials.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        worker_env = {"HOME": str(Path.home())}
        user_packages = site.getuserbase()  # where `pip install --user` put Ray, which Python finds through HOME
        with _environment(HOME=str(folder), RAY_TMPDIR=str(folder), PYTHONUSERBASE=user_packages):
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=min(
                    OBJECT_STORE_BYTES * max(1, (os.cpu_count() or 1) // 8), psutil.virtual_memory().total // 8
                ),
                runtime_env={"env_vars": worker_env},
                logging_level=logging.WARNING,
            )

    def _join(self) -> None:
        import ray

        if self.address.startswith(("http://", "https://", "ray://")):
            raise UsageError(
                f"RAY_ADDRESS is {self.address}, but a command has to run on a node of the cluster.",
                "From elsewhere, use: riskheads submit --address http://HEAD:8265 -- COMMAND",
            )
        settings = {name: os.environ[name] for name in STORAGE_SETTINGS if name in os.environ}
        try:
            if self.address != "auto":  # Ray would keep trying for minutes
                head = urlsplit(f"//{self.address}")
                socket.create_connection((head.hostname, head.port or 6379), timeout=5).close()
            ray.init(self.address, runtime_env=None if in_ray_job() else {"py_modules": CODE, "env_vars": settings})
        except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise RiskheadsError(
                f"Can't join the Ray cluster at {self.address}: {error}", "Check RAY_ADDRESS and RAY_AUTH_TOKEN."
            ) from error

    def keep_logs(self) -> None:
        if self.private_folder:
            kept = self._logs / f"ray-{secrets.token_hex(16)}"
            with suppress(OSError):
                shutil.copytree(f"{self.private_folder}/ray/session_latest/logs", kept.path, copy_function=_copy_log)

    def exit(self, code: int) -> NoReturn:
        """End this process, and a private Ray with it.

        If Ray stops while a thread waits on it, it ends the driver with 1. So a program without threads stops it.
        """
        if self.private_folder:
            spared = map(str, self._children_before_ray)
            os.execl(sys.executable, sys.executable, "-P", SWEEPER, self.private_folder, str(code), *spared)
        os._exit(code)

    def nodes(self) -> list[dict[str, Any]]:
        self.connect()
        import ray

        return [node for node in ray.nodes() if node["Alive"]]

    def capacity(self, wants_gpu: bool = True) -> Capacity:
        """Work that wants a GPU is told of none, if any node has one that torch can't use."""
        resources = [node["Resources"] for node in self.nodes()]
        cpus = [int(node["CPU"]) for node in resources if node.get("CPU", 0) >= 1]
        # Ray has no public way to ask what an autoscaler could add, so the cluster's config tells us.
        on_demand = 0 if self.is_private else int(os.environ.get("RISKHEADS_MAX_GPUS", 0))
        gpus = max(on_demand, int(sum(node.get("GPU", 0) for node in resources)))
        beside = min((int(node.get("CPU", 0) // node["GPU"]) for node in resources if node.get("GPU")), default=4)
        may_grow = bool(on_demand) or not (cpus or gpus)
        if wants_gpu and gpus and not self._gpus_work:
            gpus = 0
        return Capacity(cpus, gpus, beside, may_grow)

    @cached_property
    def _gpus_work(self) -> bool:
        """On the nodes that are up. Workers check again, for those that join later."""
        from pipelines.runtime.device import GPU_REMEDY, gpu_problem

        if self.is_private:
            problem = gpu_problem()
        else:
            with_gpus = [node for node in self.nodes() if node["Resources"].get("GPU")]
            problem = next((answer for _, answer in _ask(with_gpus, gpu_problem) if answer), None)
        if problem:
            warn(f"Working on CPUs, since {problem} {GPU_REMEDY}")
        return not problem

    def spans_machines(self) -> bool:
        """Whether a file on this machine's disk is out of other nodes' reach, or may vanish with the node."""
        if self.is_private:
            return False
        addresses = {node["NodeManagerAddress"] for node in self.nodes()}
        return len(addresses) > 1 or self.capacity(wants_gpu=False).may_grow

    def require_shared(self, locations: Iterable[Location]) -> None:
        """Refuse local paths, which must exist here, if another node can't see them."""
        paths = sorted({location.path for location in locations if location.is_local})
        if self.is_private or not paths:
            return
        nodes = self.nodes()
        import ray

        here = ray.get_runtime_context().get_node_id()
        others = [node for node in nodes if node["NodeID"] != here]
        for address, unseen in _ask(others, lambda: [path for path in paths if not Path(path).exists()]):
            if unseen:
                raise not_shared(unseen[0], address)


def _ask(nodes: list[dict[str, Any]], question: Callable[[], T]) -> list[tuple[str, T]]:
    """Each node's address and answer. A node that is silent, or has just gone, is left out."""
    import ray

    # It claims nothing, so a busy node answers too. A cluster may be set to hide the GPUs from such a task.
    sees_gpus = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    probe = ray.remote(num_cpus=0, max_calls=1, runtime_env=sees_gpus)(question)
    asked = {probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(): node for node in nodes}
    ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=60) if asked else ([], [])
    answers = []
    for answer in ready:
        with suppress(ray.exceptions.RayError):
            answers.append((asked[answer]["NodeManagerAddress"], ray.get(answer)))
    return answers


def _copy_log(source: str, copy: str) -> None:
    shutil.copyfile(source, copy)
    redact_file(Path(copy))


def not_shared(path: str, node: str) -> UsageError:
    return UsageError(
        f"The node {node} can't see {path}.",
        "On a cluster, give data and --workspace as s3:// or gs:// URIs, or on a filesystem that every node mounts.",
    )


class Watchdog:
    """Turns waiting for ever, for nodes or for a free core, into an error."""

    def __init__(self, waiting_for: str) -> None:
        self._waiting_for = waiting_for
        self.feed()

    def feed(self) -> None:
        self._deadline = time.monotonic() + wait_seconds()

    def check(self) -> None:
        if time.monotonic() > self._deadline:
            raise RiskheadsError(
                f"No progress in {wait_seconds():.0f} s while waiting for {self._waiting_for}.",
                "Check `ray status`; ask for fewer --workers, or raise RISKHEADS_WAIT_SECONDS.",
            )


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
