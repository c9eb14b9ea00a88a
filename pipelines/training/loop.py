"""The one training loop, as every rank runs it. It starts from the run's checkpoint, if there is one."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.compute.precision import Compute
from pipelines.base.errors import RiskheadsError
from pipelines.drift.feature_stats import feature_stats
from pipelines.registry.model_history import Epoch
from pipelines.training import checkpoint, epoch_plan
from pipelines.training.checkpoint import BEST, SAMPLE, STATS, VAL, TrainState
from pipelines.training.epoch_plan import Batches
from pipelines.training.feature_reads import RowGroupRead
from pipelines.training.feed import Feed, Split, Stream
from pipelines.training.job import TrainJob
from pipelines.training.learner import Learner
from pipelines.training.progress_file import ProgressFile
from pipelines.training.ranks import ROW, Ranks

CPU_MEMORY_GB = 2.0
GPU_MEMORY_SHARE = 0.6
VAL_BATCH_BYTES, VAL_BATCH_ROWS = 32 << 20, 4096
SAMPLE_ROWS = 5000
# A checkpoint waits until this many times the last one's cost has gone into training.
WORK_PER_CHECKPOINT = 30


@dataclass(frozen=True)
class Validation:
    loss: float  # over all ranks
    logits: list[dict[str, Tensor]]  # this rank's, by batch


class TrainLoop:
    """The feeds hold no weights, and the learner knows nothing of where its batches come from."""

    def __init__(self, job: TrainJob, device: torch.device, stream: Stream, least_ranks: int = 1) -> None:
        self.job, self.ranks = job, Ranks()
        self.compute = Compute.choose(job.spec, job.settings.precision, device)
        self.learner = Learner(job.spec, job.settings, self.compute, self.ranks.count)
        watched = partial(self._with_heartbeat, stream)
        self.train_feed = Feed(job.train, job.spec, self.compute, watched, self.ranks.rank, self.ranks.count)
        self.val_feed = Feed(job.val, job.spec, self.compute, watched, self.ranks.rank, self.ranks.count)
        self.feature_bytes = job.feature_values * self.compute.dtype.itemsize
        self.state = TrainState(chunks=self._chunks_needed(least_ranks))
        self.best: checkpoint.Sections = {}  # BEST and VAL
        if saved := self.ranks.together(lambda: checkpoint.load(job.folder.checkpoint)):
            self.state = saved.state
            self.best = {name: saved.sections[name] for name in (BEST, VAL) if name in saved.sections}
            self.learner.restore(saved.sections)
        self._progress = ProgressFile(job.folder.progress)
        self._done = len(self.state.history) / job.epochs
        self._next_checkpoint = 0.0

    def run(self) -> None:
        if self.state.chunks == 1:
            self.ranks.together(self._hold_all_features, retry_io=True)
        while not self._is_finished():
            self._train_epoch()
            self._finish_epoch()
            self._checkpoint_if_due()
        result = self.best | {SAMPLE: self._sample_for_drift()}
        self.ranks.on_the_first(lambda: checkpoint.save(self.job.folder.result, self.state, result))

    def _is_finished(self) -> bool:
        epochs = len(self.state.history)
        return epochs >= self.job.epochs or epochs - self.state.best_epoch >= self.job.settings.patience

    def _train_epoch(self) -> None:
        job, state = self.job, self.state
        epoch = len(state.history)
        rng = np.random.default_rng([job.settings.seed, epoch])
        chunks = epoch_plan.chunks(job.train.row_group_of, state.chunks, rng)
        plan = [Batches.of(rows, job.batch_size, rng) for rows in chunks]
        epoch_steps = sum(len(batches.rows) for batches in plan)
        steps_taken = sum(len(batches.rows) for batches in plan[: state.next_chunk])
        self.learner.head.train()
        started = time.monotonic()
        for chunk in self.ranks.in_step(self.train_feed.chunks(plan[state.next_chunk :])):
            # Dropout depends on where we are, not on how we got here, so a resumed run repeats exactly.
            entropy = np.random.SeedSequence([job.settings.seed, epoch, state.next_chunk, self.ranks.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            sums = torch.zeros_like(chunk.global_counts[0])
            for step in range(chunk.steps):
                steps_taken += 1
                self._done = (epoch + steps_taken / epoch_steps) / job.epochs
                sums += self.learner.step(chunk.batch(step), chunk.global_counts[step], self._done)
                self._report_from_first_rank()
            state.loss_sums = (self._total(sums, "training") + (state.loss_sums or 0)).tolist()
            state.next_chunk += 1
            state.seconds += time.monotonic() - started
            started = time.monotonic()
            if state.next_chunk < len(plan):
                self._checkpoint_if_due()

    def _finish_epoch(self) -> None:
        job, state = self.job, self.state
        epoch = Epoch(train_loss=self._mean(state.loss_sums, job.train), rows_per_second=len(job.train) / state.seconds)
        validation = self.validate() if len(job.val) else None
        if validation:
            epoch = epoch.updated(val_loss=validation.loss)
        lowest_so_far = state.best.val_loss if state.history else None
        state.history.append(epoch)
        state.next_chunk, state.loss_sums, state.seconds = 0, [], 0.0
        if not validation or lowest_so_far is None or validation.loss < lowest_so_far:
            state.best_epoch = len(state.history)
            logits = self.ranks.gather_rows(validation.logits) if validation else {}
            self.best = {BEST: self.learner.weights(), VAL: logits}

    @torch.no_grad()
    def validate(self) -> Validation:
        task, by_batch = self.job.spec.task, []
        bulky = (task.summary_output, task.frame_output)
        sums = torch.zeros(len(task.loss_weights), device=self.compute.device)
        self.learner.head.eval()
        for chunk in self.ranks.in_step(self.val_feed.chunks(self._val_plan)):
            for batch in chunk.micro_batches(chunk.steps):
                logits = self.learner.losses.logits(batch)
                sums += batch.weights @ task.loss_sums(logits, batch.targets)
                kept = {name: values for name, values in logits.items() if name not in bulky}
                by_batch.append(kept | {ROW: torch.from_numpy(batch.rows.copy())})
                self._report_from_first_rank()
        return Validation(self._mean(self._total(sums, "validation").tolist(), self.job.val), by_batch)

    def _sample_for_drift(self) -> dict[str, Tensor]:
        job, by_batch = self.job, []
        rows = epoch_plan.chunks(job.train.row_group_of, self.state.chunks, np.random.default_rng(0))[0]
        plan = [Batches.of(rows, job.batch_size, np.random.default_rng(0))]
        for chunk in self.ranks.in_step(self.train_feed.chunks(plan)):
            for batch in chunk.micro_batches(min(chunk.steps, math.ceil(SAMPLE_ROWS / job.batch_size))):
                stats = feature_stats(job.spec, batch.features, batch.targets)
                by_batch.append({STATS: stats, ROW: torch.from_numpy(batch.rows.copy())})
        return self.ranks.gather_rows(by_batch)

    def _chunks_needed(self, least_ranks: int) -> int:
        """Counted for the fewest ranks that the run may shrink to, so that the plan survives a resize."""
        budget = CPU_MEMORY_GB * 2**30
        if self.job.settings.memory_gb:
            budget = self.job.settings.memory_gb * 2**30
        elif self.compute.device.type == "cuda":
            _, total_bytes = torch.cuda.mem_get_info(self.compute.device)
            budget = min(self.ranks.gather(total_bytes)) * GPU_MEMORY_SHARE
        return math.ceil(self.feature_bytes / (budget * least_ranks))

    def _hold_all_features(self) -> None:
        """Shuffling moves no row from one rank to another, so each rank keeps its share."""
        only_chunks = {self.train_feed: Batches.of(np.arange(len(self.job.train)), self.job.batch_size, None)}
        if self._val_plan:
            only_chunks[self.val_feed] = self._val_plan[0]
        Feed.hold(only_chunks)

    @cached_property
    def _val_plan(self) -> list[Batches]:
        count = len(self.job.val)
        if not count:
            return []
        row_bytes = self.feature_bytes // (len(self.job.train) + count)
        rows_a_rank = max(1, min(VAL_BATCH_BYTES // row_bytes, VAL_BATCH_ROWS))
        chunks = np.array_split(np.arange(count), min(self.state.chunks, count))
        return [Batches.of(rows, rows_a_rank * self.ranks.count, None) for rows in chunks]

    def _total(self, sums: Tensor, phase: str) -> np.ndarray:
        total: np.ndarray = np.sum(self.ranks.gather(sums.tolist()), axis=0)
        if not np.isfinite(total).all():
            raise RiskheadsError(
                f"The {phase} loss became non-finite in epoch {len(self.state.history) + 1}.",
                "Nothing was registered. Lower train.lr, or check the features for huge values.",
            )
        return total

    def _mean(self, sums: list[float], split: Split) -> float:
        counts = split.counts.sum(0, dtype=np.float64)
        means = np.array(sums) / np.where(counts > 0, counts, 1)
        return float(np.dot(self.job.spec.task.loss_weights, means))

    def _with_heartbeat(self, stream: Stream, reads: Sequence[RowGroupRead]) -> Iterator[pa.Table]:
        """A long load is progress too, and any rank may be the last to finish its own."""
        for table in stream(reads):
            self._progress.write(self._done, self.state.history, every_seconds=self.ranks.count)
            yield table

    def _report_from_first_rank(self) -> None:
        if self.ranks.rank == 0:
            self._progress.write(self._done, self.state.history, every_seconds=1)

    def _checkpoint_if_due(self) -> None:
        def save_if_due() -> None:
            started = time.monotonic()
            if started >= self._next_checkpoint:
                checkpoint.save(self.job.folder.checkpoint, self.state, self.learner.state() | self.best)
                self._next_checkpoint = time.monotonic() + WORK_PER_CHECKPOINT * (time.monotonic() - started)

        self.ranks.on_the_first(save_if_due)
