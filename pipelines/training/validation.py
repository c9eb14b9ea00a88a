"""A learner's loss and logits on the validation rows, and when to look."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.quality.baselines import ranking_figures
from pipelines.quality.results import Figures
from pipelines.training.epoch_plan import Batches
from pipelines.training.feed import Chunk, Feed, Split
from pipelines.training.learner import Learner
from pipelines.training.ranks import ROW, Ranks

CPU_BATCH_BYTES, GPU_BATCH_BYTES, BATCH_ROWS = 32 << 20, 256 << 20, 4096
MOST_RANKED = 100_000
FIRST_CHECK = 8
CHEAP_WORK = 2e10  # multiply-adds: about a quarter of a second on two cores


def early_checks(epoch_steps: int, val_steps: int, val_work: float) -> list[int]:
    """The steps to validate after, besides each epoch's last. They spread out, until epochs come as often.

    `val_steps` of training would take as many rows as validation has.
    """
    step, growth = (FIRST_CHECK, 1.5) if val_work <= CHEAP_WORK else (max(FIRST_CHECK, val_steps), 2)
    steps = []
    while step * (growth - 1) < epoch_steps / 2:
        steps.append(step)
        step = round(step * growth)
    return steps


def mean_loss(spec: HeadSpec, sums: Array, split: Split, class_weights: Array) -> float:
    counts = class_weights[split.classes].astype(np.float64) @ split.counts
    return float(np.dot(spec.task.loss_weights, sums / np.where(counts > 0, counts, 1)))


@dataclass(frozen=True)
class Validation:
    loss: float  # over all ranks
    unweighted_loss: float
    logits: list[dict[str, Tensor]]  # this rank's, by batch


class Validator:
    def __init__(self, spec: HeadSpec, feed: Feed, chunks: int, ranks: Ranks, heartbeat: Callable[[], None]) -> None:
        self._spec, self._feed, self._ranks, self._heartbeat = spec, feed, ranks, heartbeat
        split = feed.split
        row_bytes = split.lengths.mean() * (spec.width or 0) * feed.compute.dtype.itemsize
        batch_bytes = GPU_BATCH_BYTES if feed.compute.on_gpu else CPU_BATCH_BYTES
        batch_rows = ranks.count * int(np.clip(batch_bytes // row_bytes, 1, BATCH_ROWS))
        self.plan = [
            Batches.of(rows, batch_rows, None)
            for rows in np.array_split(np.arange(len(split)), min(chunks, len(split)))
        ]

    @torch.no_grad()
    def validate(self, learners: Sequence[Learner]) -> dict[Learner, Validation]:
        """Their averaged weights, in one reading of the rows."""
        task, split, device = self._spec.task, self._feed.split, self._feed.compute.device
        bulky = (task.summary_output, task.frame_output)
        sums = {learner: torch.zeros(2, len(task.loss_weights), device=device) for learner in learners}
        by_batch: dict[Learner, list[dict[str, Tensor]]] = {learner: [] for learner in learners}
        loads = self._ranks.in_step(self._feed.load([[batches] for batches in self.plan]))
        for loaded, batches in zip(loads, self.plan, strict=True):
            for learner in learners:
                for batch in Chunk(self._feed, batches, loaded, learner.class_weights).micro_batches():
                    logits = learner.averaged.logits(batch)
                    with_and_without_weights = torch.stack([batch.weights, batch.weights.sign()])
                    sums[learner] += with_and_without_weights @ task.loss_sums(logits, batch.targets)
                    kept = {name: values for name, values in logits.items() if name not in bulky}
                    by_batch[learner].append(kept | {ROW: torch.from_numpy(batch.rows.copy())})
                    self._heartbeat()
        found = {}
        for learner in learners:
            weighted, unweighted = self._ranks.total(sums[learner])
            found[learner] = Validation(
                loss=mean_loss(self._spec, weighted, split, learner.class_weights),
                unweighted_loss=mean_loss(self._spec, unweighted, split, np.ones_like(learner.class_weights)),
                logits=by_batch[learner],
            )
        return found

    def ranking(self, logits: dict[str, Tensor]) -> Figures:
        """From all ranks' logits."""
        spec, split = self._spec, self._feed.split
        rows = np.arange(0, len(split), math.ceil(len(split) / MOST_RANKED))
        scores = spec.bands.score_and_band({name: values[rows].float() for name, values in logits.items()})
        return ranking_figures(scores[spec.bands.score_column].to_numpy(), spec.labels.is_positive(split.targets)[rows])
