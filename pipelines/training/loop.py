"""The one training loop, as every rank runs it. It starts from the run's checkpoint, if there is one."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.checksums import encode_record
from heads.compute.precision import Compute
from heads.spec import HeadSpec
from pipelines.base.errors import RiskheadsError
from pipelines.drift.feature_stats import feature_stats
from pipelines.training import checkpoint, epoch_plan
from pipelines.training.checkpoint import RunFolder, TrainState
from pipelines.training.epoch_plan import EMPTY, Batches
from pipelines.training.feature_reads import RowGroupRead
from pipelines.training.feed import Feed, Split, Stream, Window
from pipelines.training.learner import Learner
from pipelines.training.ranks import Ranks
from pipelines.training.settings import TrainSettings

CPU_MEMORY_GB = 2.0
GPU_MEMORY_SHARE = 0.6
VAL_BATCH_BYTES = 32 << 20
SIGNATURE_ROWS = 5000
# A checkpoint waits until this many times the last one's cost has gone into training.
WORK_PER_CHECKPOINT = 30


@dataclass(frozen=True)
class TrainJob:
    spec: HeadSpec
    settings: TrainSettings
    epochs: int
    batch_size: int
    train: Split
    val: Split
    folder: RunFolder

    @property
    def feature_values(self) -> int:
        return int(self.train.lengths.sum() + self.val.lengths.sum()) * (self.spec.width or 0)


class TrainLoop:
    def __init__(self, job: TrainJob, device: torch.device, stream: Stream, least_ranks: int = 1) -> None:
        self.job, self.peers = job, Ranks()
        self.compute = Compute.choose(job.spec, job.settings.precision, device)
        self.learner = Learner(job.spec, job.settings, self.compute, self.peers.count)
        self.train_feed, self.val_feed = (
            Feed(
                split, job.spec, self.compute, partial(self._with_heartbeat, stream), self.peers.rank, self.peers.count
            )
            for split in (job.train, job.val)
        )
        self.feature_bytes = job.feature_values * self.compute.dtype.itemsize
        self.position = TrainState(windows=self._windows_needed(least_ranks))
        self.best: checkpoint.Sections = {}  # the best epoch's weights, and its logits for the validation rows
        if saved := self.peers.together(lambda: checkpoint.load(job.folder.checkpoint)):
            self.position, self.best = saved[0], {name: saved[1][name] for name in saved[1].keys() & {"best", "val"}}
            self.learner.restore(saved[1])
        self._next_checkpoint = self._next_report = 0.0
        self._done = len(self.position.history) / job.epochs

    def _with_heartbeat(self, stream: Stream, reads: Sequence[RowGroupRead]) -> Iterator[pa.Table]:
        """A long load is progress too, and any rank may be the last to finish its own."""
        for table in stream(reads):
            self._report(every_seconds=self.peers.count)
            yield table

    def _windows_needed(self, least_ranks: int) -> int:
        """Counted for the fewest ranks that the run may shrink to, so that the plan survives a resize."""
        budget = CPU_MEMORY_GB * 2**30
        if self.job.settings.memory_gb:
            budget = self.job.settings.memory_gb * 2**30
        elif self.compute.device.type == "cuda":
            budget = min(self.peers.gather(torch.cuda.mem_get_info(self.compute.device)[1])) * GPU_MEMORY_SHARE
        return math.ceil(self.feature_bytes / (budget * least_ranks))

    def run(self) -> None:
        position, settings = self.position, self.job.settings
        if position.windows == 1:
            # Shuffling moves no row from one rank to another, so each rank keeps its share.
            train = (self.train_feed, Batches.of(np.arange(len(self.job.train)), self.job.batch_size, None))
            val = [(self.val_feed, batches) for batches in self._val_plan]
            self.peers.together(lambda: Feed.hold(train, *val), retry_io=True)
        while (
            len(position.history) < self.job.epochs and len(position.history) - position.best_epoch < settings.patience
        ):
            self._train_epoch()
            self._finish_epoch()
            self._checkpoint_if_due()
        self._save_result()

    def _train_epoch(self) -> None:
        job, position = self.job, self.position
        epoch = len(position.history)
        rng = np.random.default_rng([job.settings.seed, epoch])
        windows = epoch_plan.windows(job.train.row_group_of, position.windows, rng)
        plan = [Batches.of(rows, job.batch_size, rng) for rows in windows]
        steps = [len(batches.rows) for batches in plan]
        self.learner.head.train()
        started = time.monotonic()
        for window in self._loaded(self.train_feed, plan[position.window :]):
            # Dropout depends on where we are, not on how we got here, so a resumed run repeats exactly.
            entropy = np.random.SeedSequence([job.settings.seed, epoch, position.window, self.peers.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            sums, before = torch.zeros_like(window.global_counts[0]), sum(steps[: position.window])
            for step in range(window.steps):
                self._done = (epoch + (before + step + 1) / sum(steps)) / job.epochs
                sums += self.learner.step(window.batch(step), window.global_counts[step], self._done)
                self._report_from_first_rank()
            position.loss_sums = (self._total(sums, "training") + (position.loss_sums or 0)).tolist()
            position.window += 1
            position.seconds += time.monotonic() - started
            started = time.monotonic()
            if position.window < len(plan):
                self._checkpoint_if_due()

    def _finish_epoch(self) -> None:
        job, position = self.job, self.position
        entry = {
            "train_loss": self._mean(position.loss_sums, job.train),
            "rows_per_second": len(job.train) / position.seconds,
        }
        logits: list[dict[str, Tensor]] = []
        if len(job.val):
            entry["val_loss"], logits = self._validate()
        position.history.append(entry)
        position.window, position.loss_sums, position.seconds = 0, [], 0.0
        if not (self.best and logits) or entry["val_loss"] < position.history[position.best_epoch - 1]["val_loss"]:
            position.best_epoch = len(position.history)
            self.best = {"best": self.learner.weights(), "val": self._gathered(logits)}

    def _loaded(self, feed: Feed, plan: Sequence[Batches]) -> Iterator[Window]:
        windows = feed.windows(plan)
        while window := self.peers.together(partial(next, windows, None), retry_io=True):
            yield window

    def _total(self, sums: Tensor, phase: str) -> np.ndarray:
        total: np.ndarray = np.sum(self.peers.gather(sums.tolist()), axis=0)
        if not np.isfinite(total).all():
            raise RiskheadsError(
                f"The {phase} loss became non-finite in epoch {len(self.position.history) + 1}.",
                "Nothing was registered. Lower train.lr, or check the features for huge values.",
            )
        return total

    def _mean(self, sums: list[float], split: Split) -> float:
        counts = split.counts.sum(0, dtype=np.float64)
        return float(np.dot(self.job.spec.task.loss_weights, np.array(sums) / np.where(counts > 0, counts, 1)))

    @cached_property
    def _val_plan(self) -> list[Batches]:
        val = self.job.val
        windows = np.array_split(np.arange(len(val)), min(self.position.windows, len(val))) if len(val) else []
        row_bytes = self.feature_bytes // (len(self.job.train) + len(val))
        batch_size = max(1, min(VAL_BATCH_BYTES // row_bytes, 4096)) * self.peers.count
        return [Batches.of(rows, batch_size, None) for rows in windows]

    @torch.no_grad()
    def _validate(self) -> tuple[float, list[dict[str, Tensor]]]:
        """The loss over all ranks, and this rank's logits."""
        spec, pieces = self.job.spec, []
        sums = torch.zeros(len(spec.task.loss_weights), device=self.compute.device)
        self.learner.head.eval()
        for window in self._loaded(self.val_feed, self._val_plan):
            for rows in (rows for step in range(window.steps) for rows in window.batch(step)):
                logits = self.learner.losses.logits(rows)
                sums += rows.weights @ spec.task.loss_sums(logits, rows.targets)
                by_row = {
                    k: v for k, v in logits.items() if k not in (spec.task.summary_output, spec.task.frame_output)
                }
                pieces.append(by_row | {"row": torch.from_numpy(rows.rows.copy())})
                self._report_from_first_rank()
        return self._mean(self._total(sums, "validation").tolist(), self.job.val), pieces

    def _report_from_first_rank(self) -> None:
        if self.peers.rank == 0:
            self._report(every_seconds=1)

    def _report(self, every_seconds: float) -> None:
        if time.monotonic() >= self._next_report:
            state = {"done": self._done, "history": self.position.history, "time": time.time()}
            with suppress(OSError):  # only the display suffers; a checkpoint reports the cause
                self.job.folder.progress.write(encode_record(state, checkpoint.FORMAT_VERSION))
            self._next_report = time.monotonic() + every_seconds

    def _checkpoint_if_due(self) -> None:
        def save() -> None:
            if self.peers.rank == 0 and (started := time.monotonic()) >= self._next_checkpoint:
                checkpoint.save(self.job.folder.checkpoint, self.position, self.learner.state() | self.best)
                self._next_checkpoint = time.monotonic() + WORK_PER_CHECKPOINT * (time.monotonic() - started)

        self.peers.together(save)

    def _save_result(self) -> None:
        """The best weights, with what the driver needs to calibrate them and to notice drift later."""
        spec, pieces = self.job.spec, []
        rows = epoch_plan.windows(self.job.train.row_group_of, self.position.windows, np.random.default_rng(0))[0]
        plan = Batches.of(rows, self.job.batch_size, np.random.default_rng(0))
        for window in self._loaded(self.train_feed, [plan]):
            steps = min(window.steps, math.ceil(SIGNATURE_ROWS / self.job.batch_size))
            for some in (some for step in range(steps) for some in window.batch(step)):
                statistics = feature_stats(spec, some.features, some.targets)
                pieces.append({"signature": statistics, "row": torch.from_numpy(some.rows.copy())})
        sections = self.best | {"sample": self._gathered(pieces)}
        self.peers.together(
            lambda: None if self.peers.rank else checkpoint.save(self.job.folder.result, self.position, sections)
        )

    def _gathered(self, pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """All ranks' values in the order of "row", without the padding."""
        if not pieces:
            return {}
        joined = _joined(self.peers.gather(_joined(pieces)))
        order = joined["row"].argsort()[int((joined["row"] == EMPTY).sum()) :]
        return {name: values[order] for name, values in joined.items()}


def _joined(pieces: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([piece[name] for piece in pieces]).cpu() for name in pieces[0]}
