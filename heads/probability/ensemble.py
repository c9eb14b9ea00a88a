"""The probability head's members. MLPs whose logits are averaged are one wider MLP, so they share its hidden units.

Shapes: B customers, M members, U hidden units of one, C classes.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heads.dropout import Dropout
from heads.probability.settings import ProbabilityOptions
from heads.rows.targets import Targets
from heads.spec.ensemble import FOLD, Ensemble
from heads.spec.task import FIRST_OUTPUT_SCALE, Tensors

FEWEST_UNITS = 16


def log_shares(targets: Targets, classes: int) -> Tensor:
    """The logits of the best constant."""
    counts = np.bincount(targets["label"], minlength=classes) + 0.5
    return torch.from_numpy(np.log(counts / counts.sum())).float()


class ProbabilityEnsemble(Ensemble):
    """In a head too narrow to share, each is as wide as the head, and one more, trained on every row, is kept."""

    def __init__(self, options: ProbabilityOptions, members: int, targets: Targets) -> None:
        nn.Module.__init__(self)
        self._classes, self._head_units = len(options.class_list), options.mlp_hidden
        units = (self._head_units - 2 * self._classes) // members  # a linear logit takes two
        self.has_room_for_linear = units >= FEWEST_UNITS
        if not self.has_room_for_linear:
            members, units = members + 1, self._head_units
        self.hidden = nn.Linear(options.width or 0, members * units)
        self.dropout = Dropout(options.dropout)
        self._gain = self._head_units / units  # so that a member learns as fast as the whole head would
        limit = FIRST_OUTPUT_SCALE / self._head_units**0.5
        self.out_weight = nn.Parameter(torch.empty(members, units, self._classes).uniform_(-limit, limit))
        self.out_bias = nn.Parameter(log_shares(targets, self._classes).repeat(members))

    def forward(self, pooled: Tensor) -> Tensor:
        """Logits [M, B, C]."""
        members = len(self.out_weight)
        hidden = self.dropout(self.hidden(pooled).relu()).view(len(pooled), members, -1)
        bias = self.out_bias.view(members, 1, -1)
        return torch.baddbmm(bias, hidden.transpose(0, 1), self.out_weight, alpha=self._gain)

    def loss_sums(self, features: Tensor, targets: Tensors) -> Tensor:
        logits = self(features)
        members = len(logits)
        losses = F.cross_entropy(logits.flatten(0, 1), targets["label"].repeat(members), reduction="none")
        learns = torch.arange(members, device=logits.device)[:, None] != targets[FOLD]
        return (losses.view(members, -1) * learns).sum(0)[:, None] / (members - 1)

    def out_of_fold(self, features: Tensor, targets: Tensors) -> dict[str, Tensor]:
        return {"logits": self(features)[targets[FOLD], torch.arange(len(features), device=features.device)]}

    @torch.no_grad()
    def merged(self) -> dict[str, Tensor]:
        members, units, _ = self.out_weight.shape
        first = 0 if self.has_room_for_linear else members - 1
        kept_units = slice(first * units, None)
        spare = self._head_units - (members - first) * units
        out_weight = self.out_weight[first:].flatten(0, 1).T * self._gain / (members - first)
        return {
            "mlp.0.weight": F.pad(self.hidden.weight[kept_units], (0, 0, 0, spare)),
            "mlp.0.bias": F.pad(self.hidden.bias[kept_units], (0, spare)),
            "mlp.3.weight": F.pad(out_weight, (0, spare)),
            "mlp.3.bias": self.out_bias.view(members, -1)[first:].mean(0),
        }

    def mixed_logits(self, logits: Tensors, linear: Tensor, share: float) -> dict[str, Tensor]:
        return {"logits": torch.lerp(logits["logits"], linear, share)}

    def mixed_weights(self, merged: Tensors, weight: Tensor, bias: Tensor, share: float) -> dict[str, Tensor]:
        """A linear logit z goes through the spare units as relu(z) - relu(-z)."""
        mixed = {name: values.clone() for name, values in merged.items()}
        spare, identity = slice(-2 * self._classes, None), torch.eye(self._classes)
        mixed["mlp.0.weight"][spare] = torch.cat([weight, -weight])
        mixed["mlp.0.bias"][spare] = torch.cat([bias, -bias])
        mixed["mlp.3.weight"] *= 1 - share
        mixed["mlp.3.weight"][:, spare] = share * torch.cat([identity, -identity], dim=1)
        mixed["mlp.3.bias"] *= 1 - share
        return mixed
