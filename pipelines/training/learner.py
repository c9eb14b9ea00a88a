"""A head with its optimiser: one gradient step, one prediction, and the state between them."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from heads.compute.precision import Compute
from heads.spec import HeadSpec
from pipelines.training.checkpoint import Sections
from pipelines.training.feed import MicroBatch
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


class _Losses(nn.Module):
    """DDP watches a module's `forward`, so the way from features to loss has to be one."""

    def __init__(self, spec: HeadSpec, head: nn.Module, compute: Compute) -> None:
        super().__init__()
        self.spec, self.head, self.compute = spec, head, compute

    def logits(self, rows: MicroBatch) -> dict[str, Tensor]:
        with self.compute.autocast():
            return self.spec.task.logits(self.head, rows.features, rows.targets)

    def forward(self, batch: list[MicroBatch]) -> Tensor:
        """The weighted sum of each term of the loss."""
        sums = [rows.weights @ self.spec.task.loss_sums(self.logits(rows), rows.targets) for rows in batch]
        return sum(sums[1:], sums[0])


class Learner:
    def __init__(self, spec: HeadSpec, settings: TrainSettings, compute: Compute, ranks: int) -> None:
        torch.manual_seed(settings.seed)
        self.head = compute.place(spec.task.build())
        self.losses = _Losses(spec, self.head, compute)
        self._synced = DistributedDataParallel(self.losses, gradient_as_bucket_view=True) if ranks > 1 else self.losses
        self._settings, self._parameters = settings, list(self.head.parameters())
        self._lr = peak_lr(spec, settings)
        # DDP averages over ranks, whereas dividing by global counts calls for their sum.
        self._term_weights = torch.tensor(spec.task.loss_weights, device=compute.device) * ranks
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(groups, fused=True)

    def step(self, batch: list[MicroBatch], global_counts: Tensor, done: float) -> Tensor:
        """Learn from this rank's part of a global batch. Returns its loss sums, without a device sync."""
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
        return sums.detach()

    def weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.head.state_dict().items()}

    def state(self) -> Sections:
        moments = self._optimizer.state_dict()["state"]
        flat = {f"{index}/{name}": value for index, values in moments.items() for name, value in values.items()}
        return {"weights": self.head.state_dict(), "optimizer": flat}

    def restore(self, sections: Sections) -> None:
        self.head.load_state_dict(sections["weights"])
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in sections["optimizer"].items():
            index, _, name = key.partition("/")
            moments[int(index)][name] = value.clone()
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
