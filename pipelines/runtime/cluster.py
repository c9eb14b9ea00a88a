"""The Ray to work on: the one at RAY_ADDRESS, or a private one that starts on first use."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from pipelines.base.errors import UsageError
from pipelines.base.progress import status, warn
from pipelines.base.redaction import redact_file
from pipelines.runtime import environments
from pipelines.runtime.capacity import Capacity, Node
from pipelines.runtime.child import ChildProcess
from pipelines.runtime.scratch_folder import ScratchFolder
from pipelines.storage.location import Location
from pipelines.storage.log import Log

T = TypeVar("T")
NODES = "pipelines.runtime.ray_nodes"


class Cluster:
    def __init__(self, log: Log, address: str | None) -> None:
        self._log, self._address = log, address or "local"
        self.is_private = self._address == "local"
        self._child: ChildProcess | None = None
        self._is_connected = False

    def warm_up(self, module: str) -> None:
        """Have the child import `module` on another core, if Ray is likely to be needed. Ray doesn't start yet."""
        self._running_child().begin("pipelines.runtime.child_main:load", module)

    def connected(self) -> ChildProcess:
        """The child process, which is Ray's driver by the time that it answers."""
        self.connect()
        return self._running_child()

    def connect(self) -> None:
        """Returns at once. A failure shows at the child's next call."""
        child = self._running_child()
        if self._is_connected:
            return
        if self.is_private:
            status("Starting Ray on this machine")
            child.begin(f"{NODES}:start_private", str(Path.home()))
        elif self._address.startswith(("http://", "https://", "ray://")):
            raise UsageError(
                f"RAY_ADDRESS is {self._address}, but a command has to run on a node of the cluster.",
                "From elsewhere, use: riskheads submit --address http://HEAD:8265 -- COMMAND",
            )
        else:
            child.begin(f"{NODES}:join", self._address)
        self._is_connected = True

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _running_child(self) -> ChildProcess:
        if not self._child or self._child.has_ended:
            folder = ScratchFolder()
            env = environments.for_a_private_ray(folder.path) if self.is_private else environments.for_a_cluster()
            self._child = ChildProcess(env, folder, self._log, on_crash=partial(self._keep_logs, folder.path))
            self._is_connected = False
        return self._child

    def _keep_logs(self, folder: Path) -> None:
        kept = self._log.folder / f"ray-{secrets.token_hex(16)}"
        with suppress(OSError):  # a cluster keeps its own
            shutil.copytree(folder / "ray/session_latest/logs", kept.path, copy_function=_copy_redacted)

    def nodes(self) -> list[Node]:
        nodes: list[Node] = self.connected().call(f"{NODES}:alive_nodes")
        return nodes

    def _ask(self, nodes: list[Node], question: Callable[[], T]) -> dict[Node, T]:
        answers: dict[Node, T] = self.connected().call(f"{NODES}:ask", nodes, question) if nodes else {}
        return answers

    def capacity(self, wants_gpu: bool = True) -> Capacity:
        """Work that wants a GPU is told of none, if any node has one that torch can't use."""
        # Ray has no public way to ask what an autoscaler could add, so the cluster's config tells us.
        on_demand = 0 if self.is_private else int(os.environ.get("RISKHEADS_MAX_GPUS", 0))
        capacity = Capacity.of(self.nodes(), on_demand)
        if wants_gpu and capacity.gpus and not self._gpus_work:
            return replace(capacity, gpus=0)
        return capacity

    @cached_property
    def _gpus_work(self) -> bool:
        """On the nodes that are up. Workers check again, for those that join later."""
        from pipelines.runtime.device import GPU_REMEDY, gpu_problem

        if self.is_private:
            problem = gpu_problem()
        else:
            answers = self._ask([node for node in self.nodes() if node.gpus], gpu_problem)
            problem = next(filter(None, answers.values()), None)
        if problem:
            warn(f"Working on CPUs, since {problem} {GPU_REMEDY}")
        return not problem

    def spans_machines(self) -> bool:
        """Whether a file on this machine's disk is out of other nodes' reach, or may vanish with the node."""
        if self.is_private:
            return False
        addresses = {node.address for node in self.nodes()}
        return len(addresses) > 1 or self.capacity(wants_gpu=False).may_grow

    def require_shared(self, locations: Iterable[Location]) -> None:
        """Refuse local paths, which must exist here, if another node can't see them."""
        paths = sorted({location.path for location in locations if location.is_local})
        if self.is_private or not paths:
            return
        others = [node for node in self.nodes() if not node.is_here]
        for node, missing in self._ask(others, partial(missing_paths, paths)).items():
            if missing:
                raise not_shared(missing[0], node.address)


def missing_paths(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def not_shared(path: str, node: str) -> UsageError:
    return UsageError(
        f"The node {node} can't see {path}.",
        "On a cluster, give data and --workspace as s3:// or gs:// URIs, or on a filesystem that every node mounts.",
    )


def _copy_redacted(source: str, copy: str) -> None:
    shutil.copyfile(source, copy)
    redact_file(Path(copy))
