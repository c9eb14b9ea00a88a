"""Ray Train: place the ranks, join them in a process group, and restart them when one is lost."""

import os
import socket
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from threading import Thread
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from pipelines.base.errors import RiskheadsError
from pipelines.runtime.cluster import Cluster, Watchdog, not_shared, wait_seconds
from pipelines.runtime.device import claim_device, gpu_problem, unusable_gpu
from pipelines.runtime.ray_pool import stream_features
from pipelines.training.layout import TrainLayout
from pipelines.training.loop import TrainJob, TrainLoop

MAX_FAILURES = 8
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# We keep nothing in Ray Train's own folder, and making it in a bucket takes rights on the whole bucket.
UNUSED_STORAGE = "fsspec+memory://ray-train"


@dataclass
class _OwnProcessGroup(TorchConfig):  # type: ignore[misc]
    """Ray's backend has torch's store listen on every interface; `_join_process_group` is choosier."""

    @property
    def backend_cls(self) -> Any:
        return Backend


def _meeting_point(rank: int, ranks: int, address: str, folder: str | None) -> "dist.Store":
    """A file on one machine, since torch's TCP store asks DNS about every client, even on loopback."""
    if folder:
        return dist.FileStore(broadcast_from_rank_zero(f"{folder}/store-{uuid.uuid4().hex}"), ranks)
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, ranks, timeout=COLLECTIVE_TIMEOUT)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2])
    return dist.TCPStore(host, port, ranks, True, COLLECTIVE_TIMEOUT, master_listen_fd=listener.detach())


def _require_every_gpu(store: "dist.Store", rank: int, ranks: int) -> None:
    """All ranks fail if one has no GPU to use, or the rest would wait for it in NCCL."""
    store.set(f"gpu-{rank}", gpu_problem() or "")
    problems = [store.get(f"gpu-{peer}").decode() for peer in range(ranks)]
    barrier()  # the store may end with rank 0
    if any(problems):
        raise unusable_gpu(next(filter(None, problems)))


def _join_process_group(gpu: bool, meeting_folder: str | None) -> None:
    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    store = dist.HashStore() if ranks == 1 else _meeting_point(rank, ranks, address, meeting_folder)
    if gpu:
        _require_every_gpu(store, rank, ranks)
        torch.cuda.set_device(get_device())
    if ranks == 1:
        return
    # Left alone, gloo goes by the host name, which may resolve to an interface that peers can't reach.
    for interface, bound in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in bound):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT)


def _run_rank(config: dict[str, Any]) -> RiskheadsError | None:
    """An expected error is returned, not raised, because Ray Train retries whatever is raised."""
    job: TrainJob = ray.get(config["job"])
    layout: TrainLayout = config["layout"]
    stream = partial(stream_features, readers=layout.readers)

    def require_folder() -> None:
        if not job.folder.root.exists():
            raise not_shared(str(job.folder.root), socket.gethostname())

    try:
        _join_process_group(layout.gpu, config["meeting_folder"])
        loop = TrainLoop(job, claim_device(layout.threads, layout.gpu), stream, layout.workers.least)
        loop.peers.together(require_folder)
        loop.run()
    except RiskheadsError as error:
        return error
    return None


def fit(cluster: Cluster, job: TrainJob, layout: TrainLayout, watch: Callable[[], bool]) -> None:
    """Train to the end, calling `watch`, which says whether the run has advanced, twice a second."""
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
    # A restart may ask for a node that is dead but not yet known to be, and waits this long to ask again.
    start_timeout = float(os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20"))
    os.environ.setdefault("RAY_TRAIN_METRICS_ENABLED", "0")
    if cluster.is_private:  # nothing preempts this machine, and the watcher takes a second to start
        os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    meeting_folder = cluster.private_folder
    least, most = layout.workers.least, layout.workers.most
    trainer = TorchTrainer(
        _run_rank,
        train_loop_config={"job": ray.put(job), "layout": layout, "meeting_folder": meeting_folder},
        torch_config=_OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=least if least == most else (least, most),
            use_gpu=layout.gpu,
            resources_per_worker={"GPU": 1} if layout.gpu else {"CPU": layout.threads},
            elastic_resize_monitor_interval_s=30,
        ),
        run_config=ray.train.RunConfig(
            # A new name each time: resuming goes by our checkpoint, which knows the config and the data.
            name=f"ray-{uuid.uuid4().hex}",
            storage_path=UNUSED_STORAGE,
            # The limit in `claim_device` comes too late for a process that has as many threads as Ray's.
            worker_runtime_env={"env_vars": {"MALLOC_ARENA_MAX": "1"}},
            failure_config=ray.train.FailureConfig(
                MAX_FAILURES, controller_failure_limit=int(wait_seconds() // start_timeout) + 1
            ),
        ),
    )
    # On a thread, because on the main one Ray Train takes over Ctrl-C and exits with success.
    fitted: Future[Any] = Future()
    Thread(target=_settle, args=(fitted, trainer.fit), daemon=True).start()
    watchdog = Watchdog(f"{least} training workers")
    while not wait([fitted], timeout=0.5).done:
        if watch():
            watchdog.feed()
        watchdog.check()
    try:
        failure = fitted.result().return_value
    except ray.train.TrainingFailedError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise RiskheadsError(
            f"Training workers kept failing: {last_line}", "The same command continues from the last checkpoint."
        ) from error
    if failure:
        raise failure


def _settle(future: Future[Any], action: Callable[[], Any]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)
