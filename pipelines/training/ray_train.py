"""In the child process and the ranks: Ray Train places them, and restarts them when one is lost."""

import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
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
from pipelines.runtime.cluster import not_shared
from pipelines.runtime.device import claim_device, gpu_problem, unusable_gpu
from pipelines.runtime.watchdog import wait_seconds
from pipelines.training.job import TrainJob
from pipelines.training.layout import TrainLayout
from pipelines.training.loop import TrainLoop
from pipelines.training.ray_feed import stream_features

MAX_FAILURES = 8
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# We keep nothing in Ray Train's own folder, and making it in a bucket takes rights on the whole bucket.
UNUSED_STORAGE = "fsspec+memory://ray-train"


class _BareBackend(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # NCCL's peer access needs a rank to see its neighbours' GPUs


@dataclass
class _OwnProcessGroup(TorchConfig):  # type: ignore[misc]
    """Ray's backend has torch's store listen on every interface; `_join_process_group` is choosier."""

    @property
    def backend_cls(self) -> Any:
        return _BareBackend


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


@dataclass(frozen=True)
class _RankSetup:
    job: "ray.ObjectRef[TrainJob]"
    layout: TrainLayout
    meeting_folder: str | None


def _run_rank(config: dict[str, _RankSetup]) -> RiskheadsError | None:
    """An expected error is returned, not raised, because Ray Train retries whatever is raised."""
    setup = config["setup"]
    job, layout = ray.get(setup.job), setup.layout
    stream = partial(stream_features, readers=layout.readers)

    def require_folder() -> None:
        if not job.folder.root.exists():
            raise not_shared(str(job.folder.root), socket.gethostname())

    try:
        _join_process_group(layout.gpu, setup.meeting_folder)
        loop = TrainLoop(job, claim_device(layout.threads, layout.gpu), stream, layout.workers.least)
        loop.ranks.together(require_folder)
        loop.run()
    except RiskheadsError as error:
        return error
    return None


def fit(job: TrainJob, layout: TrainLayout, meeting_folder: str | None) -> RiskheadsError | None:
    """Train to the end. Ranks meet in `meeting_folder`, if they all are on this machine."""
    start_timeout = float(os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"])
    least, most = layout.workers.least, layout.workers.most
    trainer = TorchTrainer(
        _run_rank,
        train_loop_config={"setup": _RankSetup(ray.put(job), layout, meeting_folder)},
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
    try:
        failure: RiskheadsError | None = trainer.fit().return_value
    except ray.train.TrainingFailedError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise RiskheadsError(
            f"Training workers kept failing: {last_line}", "The same command continues from the last checkpoint."
        ) from error
    return failure
