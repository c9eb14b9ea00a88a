"""One machine's workers against the plain loop and the ceilings: `python -m benchmarks.gpu`.

It first checks the device's results against the CPU's, and needs neither Ray nor MLflow.
Without a GPU it measures the same on the CPU.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import pyarrow.dataset
import torch

from benchmarks import inputs
from benchmarks.peers.common import BATCH, ROW_SHAPES, Job, values
from heads.compute.guard import WORST_ERROR
from heads.compute.precision import Compute, has_bf16
from heads.model import Model
from heads.rows import Problems
from heads.rows.sequences import tensor_to_lists
from heads.scorer import Scorer
from pipelines.features.cache.data_file import CacheFile
from pipelines.features.discovery import discover
from pipelines.features.specs import make_spec
from pipelines.quality.scaling import Scaling
from pipelines.registry.model_history import Epoch
from pipelines.runtime.device import local_device
from pipelines.runtime.pool import on_threads
from pipelines.scoring.worker import ScoreOptions, ScoreWorker, ShardScorer
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard
from pipelines.training.checkpoint import RunFolder
from pipelines.training.feature_reads import RowGroup, fetch
from pipelines.training.feed import Split
from pipelines.training.job import TrainJob, Trial
from pipelines.training.loop import TrainLoop
from pipelines.training.settings import TrainSettings

FRAMES, WIDTH = ROW_SHAPES["danger"]
SPEC = make_spec("danger", {"in_dim": WIDTH})
CPU = torch.device("cpu")
LARGE_BATCH = 1024  # the default from about 46,000 clips on
RUNS = 3


def rate(rows: int, action: Callable[[], object], repeats: int = 1) -> float:
    """Rows a second: the median of a few runs, after one to warm up."""
    seconds = []
    for _ in range(1 + RUNS):
        started = time.perf_counter()
        for _ in range(repeats):
            action()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return rows * repeats / median(seconds[1:])


def ceilings(compute: Compute) -> dict[str, float]:
    host = torch.randn(LARGE_BATCH * FRAMES, WIDTH, dtype=compute.dtype, pin_memory=compute.on_gpu)
    frames = host.to(compute.device, copy=True)
    weights = torch.randn(2 * SPEC.options.hidden, WIDTH, dtype=compute.dtype, device=compute.device)
    repeats = 20 if compute.on_gpu else 1
    products = rate(LARGE_BATCH, lambda: frames @ weights.T, repeats)
    return {
        "ceiling: copy to the device": rate(LARGE_BATCH, lambda: frames.copy_(host, non_blocking=True), repeats),
        "ceiling: wide products, scoring": products,
        "ceiling: wide products, training": products / 2,
    }


def plain_loop(action: str, rows: int, device: torch.device, held: bool = False) -> float:
    """`held` keeps the rows on the device, as we do for training."""
    job = Job(action, "danger", "bf16" if has_bf16(device) else "fp32", "", "")
    head = job.head().to(device).train(action == "train")
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4)
    dataset = pyarrow.dataset.dataset(inputs.parquet("danger", rows))

    def read():
        for batch in dataset.to_batches(batch_size=BATCH):
            yield [torch.as_tensor(values(batch[name])).to(device) for name in job.columns[1:]]

    batches = list(read()) if held else None

    def epoch() -> None:
        for features, labels in batches or read():
            job.step(head, optimizer, features, labels) if action == "train" else job.score(head, features)

    return rate(rows, epoch)


def our_scoring(model: Model, shards: list[Shard], rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        scorer = ScoreWorker([ShardScorer(model, "", ScoreOptions(), Location(folder))])
        return rate(rows, lambda: list(on_threads(scorer, [[shard] for shard in shards], wants_gpu=True)))


def split_of(shards: list[Shard]) -> Split:
    groups, sizes = [], []
    for shard in shards:
        with CacheFile(shard.file) as file:
            for index, _, size in file.groups(shard):
                groups.append(RowGroup(shard.file, index, file.encoding))
                sizes.append(size)
    rows = sum(sizes)
    lengths, danger = np.full(rows, FRAMES), np.resize(inputs.block("danger")[1], (rows, FRAMES))
    labels = {"valid_frames": np.ones((rows, FRAMES), bool), "danger": danger}
    table = pyarrow.table({name: tensor_to_lists(values) for name, values in labels.items()})
    targets = SPEC.labels.targets(table, Problems(rows))
    places = np.repeat(np.arange(len(groups)), sizes), np.concatenate([np.arange(size) for size in sizes])
    counts, zeros = SPEC.task.loss_counts(targets), np.zeros(rows, int)
    return Split(groups, *places, lengths, zeros, targets, zeros, counts, np.arange(rows))


def our_training(train: Split, device: torch.device, batch_size: int, dropout: float = 0.2) -> list[Epoch]:
    none, spec = np.empty(0, int), SPEC.updated(dropout=dropout)
    nothing = Split([], none, none, none, none, train.targets.take(none), none, train.counts[:0], none)
    trial = Trial({}, spec, TrainSettings(), 1 + RUNS, batch_size, np.ones(2, np.float32), ("standardised",))
    scaling = Scaling(torch.zeros(WIDTH), torch.ones(WIDTH))
    with tempfile.TemporaryDirectory() as folder:
        job = TrainJob(spec, trial.settings, [trial], train, nothing, RunFolder(Location(folder)), 1, scaling)
        loop = TrainLoop(job, device, fetch)
        loop.run()
    return loop.state.trials[0].history


def check(model: Model, device: torch.device) -> None:
    features = inputs.block("danger")[0]
    found, expected = (
        scorer.score_columns(belief_content=features)["danger"].to_numpy()
        for scorer in (Scorer(model, device=device), Scorer(model, "fp32"))
    )
    np.testing.assert_allclose(found, expected, atol=WORST_ERROR)
    train = split_of(discover([Location.of(inputs.cached("danger", BATCH))]).shards)
    losses = ([epoch.train_loss for epoch in our_training(train, where, 64, dropout=0)] for where in (device, CPU))
    np.testing.assert_allclose(*losses, rtol=0.01)
    print(f"Scores are within {np.abs(found - expected).max():.1e} of the CPU's in fp32, and losses within 1%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384, help=f"a multiple of {LARGE_BATCH}")
    rows = parser.parse_args().rows
    inputs.WORK.mkdir(exist_ok=True)
    device, model = local_device(gpu=True), Model(SPEC, SPEC.task.build().state_dict())
    compute = Compute.choose(SPEC, device=device)
    check(model, device)
    shards = discover([Location.of(inputs.cached("danger", rows))]).shards
    figures = ceilings(compute) | {
        "score: plain loop": plain_loop("score", rows, device),
        "score: riskheads": our_scoring(model, shards, rows),
        "train: plain loop": plain_loop("train", rows, device),
        "train: plain loop, rows held on the device": plain_loop("train", rows, device, held=True),
    }
    for batch_size in (BATCH, LARGE_BATCH):
        epochs = our_training(split_of(shards), device, batch_size)[1:]
        figures[f"train: riskheads, batches of {batch_size}"] = median(epoch.rows_per_second for epoch in epochs)
    print(f"| {torch.cuda.get_device_name() if compute.on_gpu else 'CPU'} | rows/s |\n|---|--:|")
    print("\n".join(f"| {name} | {figure:,.0f} |" for name, figure in figures.items()))


if __name__ == "__main__":
    main()
