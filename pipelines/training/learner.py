"""A network with its optimiser: one gradient step, and the moving average of the weights that is judged and kept."""

import copy
import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from heads.compute.precision import Compute
from heads.spec import HeadSpec
from heads.spec.ensemble import Ensemble
from pipelines.training.checkpoint import Sections
from pipelines.training.conditioning import Mixing
from pipelines.training.feed import MicroBatch
from pipelines.training.job import TrainJob, Trial
from pipelines.training.settings import TrainSettings

FINAL_LR_SHARE = 0.02


def peak_lr(spec: HeadSpec, settings: TrainSettings) -> float:
    return spec.task.learning_rate if settings.lr is None else settings.lr


def lr_share(done: float, warmup: float) -> float:
    """Linear warm-up, then cosine decay, by the share of the whole run that is `done`."""
    if done < warmup:
        return done / warmup
    decay = (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2
    return FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * decay


def new_module(job: TrainJob, trial: Trial) -> nn.Module:
    """The head's network, or its members."""
    task = trial.spec.task
    if job.members > 1 and task.ensemble:
        return task.ensemble(trial.spec.options, job.members, job.train.targets)
    network = task.build()
    if job.first_weights:
        network.load_state_dict(job.first_weights)
    else:
        task.initialise(network, job.train.targets)
    return network


class Losses(nn.Module):
    """DDP watches a module's `forward`, so the way from features to loss has to be one."""

    def __init__(self, spec: HeadSpec, head: nn.Module, mixing: Mixing | None, compute: Compute) -> None:
        super().__init__()
        self.spec, self.head, self.compute = spec, head, compute
        self._mixing = mixing.to(compute.device, compute.dtype) if mixing else None

    def logits(self, rows: MicroBatch) -> dict[str, Tensor]:
        """Of members, each row's are those of the one that has not learnt from it."""
        with self.compute.autocast():
            if isinstance(self.head, Ensemble):
                return self.head.out_of_fold(self._features(rows), rows.targets)
            return self.spec.task.logits(self.head, self._features(rows), rows.targets)

    def forward(self, batch: list[MicroBatch]) -> Tensor:
        """The weighted sum of each term of the loss."""
        sums = [rows.weights @ self._loss_sums(rows) for rows in batch]
        return sum(sums[1:], sums[0])

    def _loss_sums(self, rows: MicroBatch) -> Tensor:
        if isinstance(self.head, Ensemble):
            return self.head.loss_sums(self._features(rows), rows.targets)
        return self.spec.task.loss_sums(self.logits(rows), rows.targets)

    def _features(self, rows: MicroBatch) -> Tensor:
        return self._mixing.apply(rows.features) if self._mixing else rows.features


class Learner:
    def __init__(self, job: TrainJob, trial: Trial, conditioning: str, compute: Compute, ranks: int) -> None:
        spec, settings, mixing = trial.spec, trial.settings, job.mixings.get(conditioning)
        torch.manual_seed(settings.seed)
        self.head = compute.place(new_module(job, trial))
        losses = Losses(spec, self.head, mixing, compute)
        self._synced = DistributedDataParallel(losses, gradient_as_bucket_view=True) if ranks > 1 else losses
        self.averaged = Losses(spec, copy.deepcopy(self.head).eval().requires_grad_(False), mixing, compute)
        self.class_weights = trial.class_weights
        self._settings, self._parameters = settings, list(self.head.parameters())
        self._lr = peak_lr(spec, settings)
        # DDP averages over ranks, whereas dividing by global counts calls for their sum.
        self._term_weights = torch.tensor(spec.task.loss_weights, device=compute.device) * ranks
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(groups, fused=True)

    def step(self, batch: list[MicroBatch], global_counts: Tensor, done: float, step: int) -> Tensor:
        """Learn from this rank's part of the `step`th batch. Returns its loss sums, without a device sync."""
        for group in self._optimizer.param_groups:
            group["lr"] = self._lr * lr_share(done, self._settings.warmup)
        self._optimizer.zero_grad()
        sums: Tensor = self._synced(batch)
        loss = sums @ torch.where(global_counts > 0, self._term_weights / global_counts, 0)
        loss.backward()
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None], foreach=True)
        if norm.is_cuda or norm > self._settings.max_grad_norm:  # asking a GPU would cost more than scaling by one
            nn.utils.clip_grads_with_norm_(self._parameters, self._settings.max_grad_norm, norm, foreach=True)
        self._optimizer.step()
        self._average(step)
        return sums.detach()

    @torch.no_grad()
    def _average(self, step: int) -> None:
        """At first it follows closely, or it would hold on to the untrained weights."""
        share = max(1 - self._settings.averaging, 3 / (step + 2))
        for averaged, parameter in zip(self.averaged.parameters(), self._parameters, strict=True):
            averaged.lerp_(parameter, share)

    def weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.averaged.head.state_dict().items()}

    def state(self) -> Sections:
        moments = self._optimizer.state_dict()["state"]
        flat = {f"{index}/{name}": value for index, values in moments.items() for name, value in values.items()}
        return {"weights": self.head.state_dict(), "averaged": self.averaged.head.state_dict(), "optimizer": flat}

    def restore(self, sections: Sections) -> None:
        self.head.load_state_dict(sections["weights"])
        self.averaged.head.load_state_dict(sections["averaged"])
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in sections.get("optimizer", {}).items():
            index, _, name = key.partition("/")
            moments[int(index)][name] = value.clone()
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
