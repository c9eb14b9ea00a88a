"""One trial on one rank: a learner for each conditioning, their checks, and the best weights so far.

Nothing here depends on the other trials, so a trial ends as the same run alone would.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from heads.compute.precision import Compute
from heads.rows import Array
from pipelines.registry.model_history import Epoch
from pipelines.training.checkpoint import BEST, VAL, Check, Sections, TrialState
from pipelines.training.epoch_plan import Batches
from pipelines.training.feed import Chunk
from pipelines.training.job import TrainJob, Trial
from pipelines.training.learner import Learner
from pipelines.training.ranks import Ranks
from pipelines.training.validation import Validation, Validator, early_checks, mean_loss

# Once each conditioning has had this many steps and multiply-adds, only the leader goes on.
RACE_STEPS, RACE_WORK = 16, 2e11


class _Diverged(Exception):
    pass


class TrialRun:
    def __init__(
        self,
        job: TrainJob,
        trial: Trial,
        state: TrialState,
        compute: Compute,
        ranks: Ranks,
        validator: Validator | None,
    ) -> None:
        self.trial, self.state = trial, state
        self._job, self._ranks, self._validator = job, ranks, validator
        self.best: Sections = {}
        self.done = len(state.history) / trial.epochs
        self.learners: dict[str, Learner] = {}
        if self.is_finished:
            return
        self.learners = {name: Learner(job, trial, name, compute, ranks.count) for name in state.loss_sums}
        parameters = sum(values.numel() for values in next(iter(self.learners.values())).head.parameters())
        row_work = parameters * float(job.train.lengths.mean())
        self._step_work = row_work * trial.batch_size
        epoch_steps, val_steps = (math.ceil(len(split) / trial.batch_size) for split in (job.train, job.val))
        self._early_checks = early_checks(epoch_steps, val_steps, row_work * len(job.val)) if validator else []

    @property
    def is_finished(self) -> bool:
        epochs, best = len(self.state.history), self.state.best
        is_stale = best is not None and epochs - best.epoch >= self.trial.settings.patience
        return epochs >= self.trial.epochs or is_stale or self.state.error is not None

    def batches(self, chunks: list[Array], epoch: int) -> list[Batches]:
        rng = np.random.default_rng([self.trial.settings.seed, epoch])
        return [Batches.of(rows, self.trial.batch_size, rng) for rows in chunks]

    def train(self, chunk: Chunk, steps_before: int, epoch_steps: int, heartbeat: Callable[[], None]) -> None:
        """On a chunk that comes after `steps_before` of its epoch's steps."""
        state, epoch, first = self.state, len(self.state.history), self.state.steps
        checks = [step - first for step in self._early_checks if first < step <= first + chunk.steps]
        started, start = time.monotonic(), 0
        with self._ending_if_diverged():
            if not first and self._job.first_weights and self._validator:  # training may only make them worse
                self._check(self._validator)
            for stop in sorted({*checks, chunk.steps}):
                for name, learner in self.learners.items():
                    # Dropout depends on where we are, not on how we got here, so a resumed run repeats exactly.
                    entropy = np.random.SeedSequence([self.trial.settings.seed, state.steps, self._ranks.rank])
                    torch.manual_seed(int(entropy.generate_state(1)[0]))
                    sums = torch.zeros_like(chunk.global_counts[0])
                    for step in range(start, stop):
                        done = (epoch + (steps_before + step + 1) / epoch_steps) / self.trial.epochs
                        sums += learner.step(chunk.batch(step), chunk.global_counts[step], done, first + step + 1)
                        self.done = max(self.done, done)
                        heartbeat()
                    total = self._finite(self._ranks.total(sums), "training")
                    state.loss_sums[name] = (total + (state.loss_sums[name] or 0)).tolist()
                state.steps, start = first + stop, stop
                if self._validator and stop in checks and steps_before + stop < epoch_steps:
                    self._check(self._validator)
        state.seconds += time.monotonic() - started

    def finish_epoch(self, validations: Mapping[Learner, Validation]) -> None:
        with self._ending_if_diverged():
            if self._validator:
                self._judge(self._validator, validations)
            else:
                [(name, learner)] = self.learners.items()
                self.state.best = Check(epoch=len(self.state.history) + 1, step=self.state.steps, conditioning=name)
                self.best = {BEST: learner.weights()}
            self._record_epoch()
        if self.is_finished:
            self.learners, self.done = {}, 1

    def _check(self, validator: Validator) -> None:
        self._judge(validator, validator.validate(list(self.learners.values())))

    def _judge(self, validator: Validator, validations: Mapping[Learner, Validation]) -> None:
        state = self.state
        for name, learner in self.learners.items():
            found = validations[learner]
            self._finite(np.array(found.loss), "validation")
            if not _improves(found.loss, state.best_of_epoch):
                continue
            logits = self._ranks.gather_rows(found.logits)
            ranking = validator.ranking(logits)
            state.best_of_epoch = Check(
                epoch=len(state.history) + 1,
                step=state.steps,
                conditioning=name,
                loss=found.loss,
                unweighted_loss=found.unweighted_loss,
                auroc=ranking.auroc,
                average_precision=ranking.average_precision,
            )
            if _improves(found.loss, state.best):
                state.best, self.best = state.best_of_epoch, {BEST: learner.weights(), VAL: logits}
        if state.best and state.steps >= RACE_STEPS and state.steps * self._step_work >= RACE_WORK:
            leader = state.best.conditioning
            self.learners, state.loss_sums = {leader: self.learners[leader]}, {leader: state.loss_sums[leader]}

    def _record_epoch(self) -> None:
        state, train, check = self.state, self._job.train, self.state.best_of_epoch
        name = check.conditioning if check and check.conditioning in self.learners else next(iter(self.learners))
        train_loss = mean_loss(self.trial.spec, np.array(state.loss_sums[name]), train, self.trial.class_weights)
        epoch = Epoch(train_loss=train_loss, rows_per_second=len(train) / state.seconds)
        if check:
            epoch = epoch.updated(
                val_loss=check.loss, val_auroc=check.auroc, val_average_precision=check.average_precision
            )
        state.history.append(epoch)
        state.loss_sums = {name: [] for name in state.loss_sums}
        state.seconds, state.best_of_epoch = 0.0, None

    def _finite(self, values: Array, phase: str) -> Array:
        if not np.isfinite(values).all():
            raise _Diverged(f"The {phase} loss became non-finite in epoch {len(self.state.history) + 1}.")
        return values

    @contextmanager
    def _ending_if_diverged(self) -> Iterator[None]:
        """Every rank sees the same totals, so all end the trial together."""
        try:
            yield
        except _Diverged as divergence:
            self.state.error, self.learners, self.best, self.done = str(divergence), {}, {}, 1

    def sections(self) -> Sections:
        sections = dict(self.best)
        for name, learner in self.learners.items():
            sections |= {f"{name}.{part}": values for part, values in learner.state().items()}
        return sections

    def restore(self, sections: Sections) -> None:
        self.best = {name: sections[name] for name in (BEST, VAL) if name in sections}
        for name, learner in self.learners.items():
            learner.restore(within(name, sections))


def within(prefix: str, sections: Sections) -> Sections:
    return {
        name.removeprefix(f"{prefix}."): values for name, values in sections.items() if name.startswith(f"{prefix}.")
    }


def _improves(loss: float, so_far: Check | None) -> bool:
    return so_far is None or so_far.loss is None or loss < so_far.loss
