"""In the child process: connecting to Ray, and asking its nodes things."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import psutil
import ray

from pipelines.base.errors import RiskheadsError
from pipelines.runtime.capacity import Node
from pipelines.runtime.environments import CODE, STORAGE_SETTINGS, in_ray_job

T = TypeVar("T")
OBJECT_STORE_BYTES, CORES_PER_OBJECT_STORE = 1 << 30, 8
ANSWER_SECONDS = 60


def start_private(users_home: str) -> None:
    # A head that finds no launcher config in its home folder asks the clouds' metadata servers where
    # it is. So it has a home of its own; workers keep the user's, with its credentials.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    store_bytes = OBJECT_STORE_BYTES * max(1, (os.cpu_count() or 1) // CORES_PER_OBJECT_STORE)
    ray.init(
        "local",
        include_dashboard=False,
        object_store_memory=min(store_bytes, psutil.virtual_memory().total // 8),
        runtime_env={"env_vars": {"HOME": users_home}},
        logging_level=logging.WARNING,
    )


def join(address: str) -> None:
    settings = {name: os.environ[name] for name in STORAGE_SETTINGS if name in os.environ}
    try:
        if address != "auto":  # Ray would keep trying for minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 6379), timeout=5).close()
        ray.init(address, runtime_env=None if in_ray_job() else {"py_modules": CODE, "env_vars": settings})
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise RiskheadsError(
            f"Can't join the Ray cluster at {address}: {error}", "Check RAY_ADDRESS and RAY_AUTH_TOKEN."
        ) from error


def alive_nodes() -> list[Node]:
    here = ray.get_runtime_context().get_node_id()
    return [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            is_here=node["NodeID"] == here,
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def ask(nodes: list[Node], question: Callable[[], T]) -> dict[Node, T]:
    """A node that is silent, or has just gone, is left out."""
    # It claims nothing, so a busy node answers too. A cluster may be set to hide the GPUs from such a task.
    sees_gpus = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    task = ray.remote(num_cpus=0, max_calls=1, runtime_env=sees_gpus)(lambda: question())
    asked = {task.options(label_selector={"ray.io/node-id": node.id}).remote(): node for node in nodes}
    ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=ANSWER_SECONDS)
    answers = {}
    for answer in ready:
        with suppress(ray.exceptions.RayError):
            answers[asked[answer]] = ray.get(answer)
    return answers
