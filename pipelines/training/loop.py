"""The one training loop, as every rank runs it. It starts from the run's checkpoint, if there is one.

It loads each chunk of rows once, and every trial that is still going then learns from it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from heads.compute.precision import Compute
from pipelines.base.errors import RiskheadsError
from pipelines.training import checkpoint, epoch_plan
from pipelines.training.checkpoint import TrainState, TrialState
from pipelines.training.epoch_plan import Batches
from pipelines.training.feature_reads import RowGroupRead
from pipelines.training.feed import Chunk, Feed, Stream
from pipelines.training.job import TrainJob
from pipelines.training.progress_file import ProgressFile
from pipelines.training.ranks import Ranks
from pipelines.training.trial_run import TrialRun, within
from pipelines.training.validation import Validator

CPU_MEMORY_GB = 2.0
GPU_MEMORY_SHARE = 0.6
# Beside streamed training rows, validation rows may take this much of the budget again. If they fit, they stay.
VAL_MEMORY_SHARE = 0.25
# A checkpoint waits until this many times the last one's cost has gone into training.
WORK_PER_CHECKPOINT = 30


class TrainLoop:
    def __init__(self, job: TrainJob, device: torch.device, stream: Stream, least_ranks: int = 1) -> None:
        self.job, self.ranks = job, Ranks()
        self.compute = Compute.choose(job.spec, job.settings.precision, device)
        saved = self.ranks.together(lambda: checkpoint.load(job.folder.checkpoint))
        self.state = saved.state if saved else self._first_state(least_ranks)
        watched = partial(self._with_heartbeat, stream)
        self._feed = self._val_feed = Feed(job.train, job.spec, job.scaling, self.compute, watched, self.ranks)
        if job.val is not job.train:
            self._val_feed = Feed(job.val, job.spec, job.scaling, self.compute, watched, self.ranks)
        self.validator = None
        if len(job.val):
            self.validator = Validator(job.spec, self._val_feed, self._val_chunks(), self.ranks, self._report)
        self.trials = [
            TrialRun(job, trial, state, self.compute, self.ranks, self.validator)
            for trial, state in zip(job.trials, self.state.trials, strict=True)
        ]
        if saved:
            for index, trial in enumerate(self.trials):
                trial.restore(within(str(index), saved.sections))
        self._progress = ProgressFile(job.folder.progress)
        self._next_checkpoint = 0.0

    def run(self) -> None:
        self.ranks.together(self._hold_what_fits, retry_io=True)
        while going := [trial for trial in self.trials if not trial.is_finished]:
            self._train_epoch(going)
            learners = [learner for trial in going for learner in trial.learners.values()]
            validations = self.validator.validate(learners) if self.validator and learners else {}
            for trial in going:
                if not trial.state.error:
                    trial.finish_epoch(validations)
            self.state.epoch, self.state.next_chunk = self.state.epoch + 1, 0
            self._checkpoint_if_due()
        self.state.winner = self._winner()
        best = self.trials[self.state.winner].best
        self.ranks.on_the_first(lambda: checkpoint.save(self.job.folder.result, self.state, best))

    def _train_epoch(self, going: list[TrialRun]) -> None:
        state = self.state
        # No trial's seed deals the chunks, since all share them.
        chunks = epoch_plan.chunks(self.job.train.row_group_of, state.chunks, np.random.default_rng(state.epoch))
        plans = {trial: trial.batches(chunks, state.epoch) for trial in going}
        to_load = [[plan[index] for plan in plans.values()] for index in range(state.next_chunk, len(chunks))]
        started = time.monotonic()
        for loaded in self.ranks.in_step(self._feed.load(to_load)):
            waited = time.monotonic() - started
            for trial, plan in plans.items():
                if trial.state.error:
                    continue
                steps = [len(batches.rows) for batches in plan]
                chunk = Chunk(self._feed, plan[state.next_chunk], loaded, trial.trial.class_weights)
                trial.train(chunk, sum(steps[: state.next_chunk]), sum(steps), self._report)
                trial.state.seconds += waited
            state.next_chunk += 1
            if state.next_chunk < len(chunks):
                self._checkpoint_if_due()
            started = time.monotonic()

    def _winner(self) -> int:
        trials = self.state.trials
        losses = {
            index: one.best.unweighted_loss or 0 for index, one in enumerate(trials) if one.best and not one.error
        }
        if not losses:
            remedy = "Nothing was registered. Lower train.lr, or check the features for huge values."
            raise RiskheadsError(str(trials[0].error), remedy)
        return min(losses, key=losses.__getitem__)

    def _first_state(self, least_ranks: int) -> TrainState:
        """Chunks are counted for the fewest ranks that the run may shrink to, so that the plan survives a resize."""
        budget = CPU_MEMORY_GB * 2**30
        if self.job.settings.memory_gb:
            budget = self.job.settings.memory_gb * 2**30
        elif self.compute.on_gpu:
            torch.cuda.empty_cache()
            free_bytes, _ = torch.cuda.mem_get_info(self.compute.device)
            budget = min(self.ranks.gather(free_bytes)) * GPU_MEMORY_SHARE
        feature_bytes = self.job.feature_values * self.compute.dtype.itemsize
        trials = [TrialState(loss_sums={name: [] for name in trial.conditionings}) for trial in self.job.trials]
        return TrainState(chunks=math.ceil(feature_bytes / (budget * least_ranks)), trials=trials)

    def _val_chunks(self) -> int:
        if self.state.chunks == 1:
            return 1
        val_values = int(self.job.val.new_vectors().sum()) * (self.job.spec.width or 0)
        return math.ceil(self.state.chunks * val_values / self.job.feature_values / VAL_MEMORY_SHARE)

    def _hold_what_fits(self) -> None:
        """Shuffling moves no row from one rank to another, so each rank keeps its share."""
        plans: dict[Feed, list[Batches]] = defaultdict(list)
        if self.state.chunks == 1:
            every_row = np.arange(len(self.job.train))
            for batch_size in {trial.batch_size for trial in self.job.trials}:
                plans[self._feed].append(Batches.of(every_row, batch_size, None))
        if self.validator and self._val_chunks() == 1:
            plans[self._val_feed] += self.validator.plan
        if plans:
            Feed.hold({feed: feed.rows_needed(some) for feed, some in plans.items()})

    def _with_heartbeat(self, stream: Stream, reads: Sequence[RowGroupRead]) -> Iterator[pa.Table]:
        """A long load is progress too, and any rank may be the last to finish its own."""
        for table in stream(reads):
            self._write_progress(every_seconds=self.ranks.count)
            yield table

    def _report(self) -> None:
        if self.ranks.rank == 0:
            self._write_progress(every_seconds=1)

    def _write_progress(self, every_seconds: float) -> None:
        if self._progress.is_due():
            done = sum(trial.done for trial in self.trials) / len(self.trials)
            longest = max((trial.history for trial in self.state.trials), key=len)
            self._progress.write(done, longest, every_seconds)

    def _checkpoint_if_due(self) -> None:
        def save_if_due() -> None:
            started = time.monotonic()
            if started < self._next_checkpoint:
                return
            sections: checkpoint.Sections = {}
            for index, trial in enumerate(self.trials):
                sections |= {f"{index}.{name}": values for name, values in trial.sections().items()}
            checkpoint.save(self.job.folder.checkpoint, self.state, sections)
            self._next_checkpoint = time.monotonic() + WORK_PER_CHECKPOINT * (time.monotonic() - started)

        self.ranks.on_the_first(save_if_due)
