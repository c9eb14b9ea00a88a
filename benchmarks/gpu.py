"""The workers' own path against the plain loop and the ceilings: `python -m benchmarks.gpu`.

Needs neither Ray nor MLflow. Without a GPU it measures the same on the CPU.
"""

import argparse
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pyarrow.dataset
import torch

from benchmarks import inputs
from benchmarks.peers.common import BATCH, ROW_SHAPES, Job, values
from heads.compute.precision import Compute, has_bf16
from heads.model import Model
from heads.rows.targets import Targets
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.discovery import discover
from pipelines.features.specs import make_spec
from pipelines.runtime.device import claim_device
from pipelines.scoring.worker import ScoreOptions, ShardScorer
from pipelines.storage.location import Location
from pipelines.training.checkpoint import RunFolder
from pipelines.training.conditioning import Scaling
from pipelines.training.feature_reads import RowGroup, fetch
from pipelines.training.feed import Split
from pipelines.training.job import TrainJob, Trial
from pipelines.training.loop import TrainLoop
from pipelines.training.settings import TrainSettings

FRAMES, WIDTH = ROW_SHAPES["danger"]
SPEC = make_spec("danger", {"in_dim": WIDTH})


def rate(rows: int, action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Rows a second, after one run to warm up."""
    stamps = []
    for count in (1, repeats):
        for _ in range(count):
            action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        stamps.append(time.perf_counter())
    return rows * repeats / (stamps[1] - stamps[0])


def plain_loop(action: str, rows: int, device: torch.device) -> float:
    job = Job(action, "danger", "bf16" if has_bf16(device) else "fp32", "", "")
    head, dataset = (
        job.head().to(device).train(action == "train"),
        pyarrow.dataset.dataset(inputs.parquet("danger", rows)),
    )
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4)

    def epoch() -> None:
        for batch in dataset.to_batches(batch_size=BATCH, batch_readahead=2, fragment_readahead=2):
            features, labels = (torch.as_tensor(values(batch[name])).to(device) for name in job.columns[1:])
            job.step(head, optimizer, features, labels) if action == "train" else job.score(head, features)

    return rate(rows, epoch, device)


def our_training(cache: Location, rows: int, device: torch.device, scratch: Location) -> float:
    groups, sizes = [], []
    for shard in discover([cache]).shards:
        with CacheFile(shard.file) as file:
            for index, _, size in file.groups(shard):
                groups.append(RowGroup(shard.file, index, file.encoding))
                sizes.append(size)
    lengths = np.full(rows, FRAMES)
    frames = {"valid_frames": np.ones(rows * FRAMES, bool), "danger": np.zeros(rows * FRAMES, np.float32)}
    targets = Targets(
        {"hazard": np.full(rows, -1), "clip_danger": np.zeros(rows, np.float32)}, np.ones(rows, bool), frames, lengths
    )
    places = np.repeat(np.arange(len(groups)), sizes), np.concatenate([np.arange(size) for size in sizes])
    train = Split(
        groups, *places, lengths, targets, np.zeros(rows, int), SPEC.task.loss_counts(targets), np.arange(rows)
    )
    none = np.empty(0, int)
    nothing = Split([], none, none, none, targets.take(none), none, train.counts[:0], none)
    trial = Trial({}, SPEC, TrainSettings(), 3, BATCH, np.ones(2, np.float32), ("standardised",))
    scaling = Scaling(torch.zeros(WIDTH), torch.ones(WIDTH))
    loop = TrainLoop(
        TrainJob(SPEC, TrainSettings(), [trial], train, nothing, RunFolder(scratch), 1, scaling), device, fetch
    )
    loop.run()
    return loop.state.trials[0].history[-1].rows_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384, help="a multiple of 256")
    rows = parser.parse_args().rows
    inputs.WORK.mkdir(exist_ok=True)
    device, cache = claim_device(torch.get_num_threads(), gpu=True), Location.of(inputs.cached("danger", rows))
    compute = Compute.choose(SPEC, device=device)
    host = torch.randn(BATCH * FRAMES, WIDTH, dtype=compute.dtype, pin_memory=device.type == "cuda")
    frames, weights = host.to(device, copy=True), torch.randn(1024, WIDTH, dtype=compute.dtype, device=device)
    products = rate(BATCH, lambda: frames @ weights.T, device, 10)
    with tempfile.TemporaryDirectory() as folder:
        scorer = ShardScorer(Model(SPEC, SPEC.task.build().state_dict()), "", ScoreOptions(), Location(folder))
        figures = {
            "ceiling: copy to the device": rate(BATCH, lambda: frames.copy_(host, non_blocking=True), device, 10),
            "ceiling: wide products, scoring": products,
            "ceiling: wide products, training": products / 2,
            "score: plain loop": plain_loop("score", rows, device),
            "score: one riskheads worker": rate(rows, lambda: scorer.run(discover([cache]).shards, device), device),
            "train: plain loop": plain_loop("train", rows, device),
            "train: riskheads, third epoch": our_training(cache, rows, device, Location(folder)),
        }
    print(f"| {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'} | rows/s |\n|---|--:|")
    print("\n".join(f"| {name} | {figure:,.0f} |" for name, figure in figures.items()))


if __name__ == "__main__":
    main()
