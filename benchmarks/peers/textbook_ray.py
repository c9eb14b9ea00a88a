"""Ray Data and Ray Train as their guides use them, with resources set so that two cores don't deadlock."""

import os
from pathlib import Path

import pyarrow as pa

from benchmarks.peers.common import BATCH, EPOCHS, Job, values

job = Job.from_arguments()
key, feature, label = job.columns
cores = os.cpu_count() or 1
# A launcher config in the home folder keeps the head from asking cloud metadata servers where it is.
home = Path(job.out).with_name("home")
home.mkdir(parents=True, exist_ok=True)
(home / "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(HOME=str(home), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray  # noqa: E402 (it reads the settings above on import)
import ray.data  # noqa: E402


class Scorer:
    def __init__(self) -> None:
        self.head = job.head().eval()

    def __call__(self, batch: pa.Table) -> pa.Table:
        return pa.table({key: batch[key], "score": job.score(self.head, values(batch[feature]))})


def train() -> None:
    import ray.train.torch
    import torch

    head = ray.train.torch.prepare_model(job.head())
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4)
    for _ in range(EPOCHS):
        for batch in ray.train.get_dataset_shard("train").iter_batches(
            batch_size=BATCH // cores, batch_format="pyarrow"
        ):
            job.step(head, optimizer, values(batch[feature]), values(batch[label]))
        ray.train.report({})


ray.init("local", num_cpus=2 * cores, include_dashboard=False)  # spare logical cores, for the read tasks
rows = ray.data.read_parquet(job.data)
if job.action == "score":
    pool = ray.data.ActorPoolStrategy(size=cores)
    batch_size = 4096 if job.kind == "pooled" else BATCH
    rows.map_batches(Scorer, compute=pool, batch_size=batch_size, batch_format="pyarrow", num_cpus=1).write_parquet(
        job.out
    )
else:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling, run = ScalingConfig(num_workers=cores), RunConfig(storage_path=job.out)
    TorchTrainer(train, datasets={"train": rows}, scaling_config=scaling, run_config=run).fit()
