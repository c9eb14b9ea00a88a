"""How much each position of a row moved its score, by integrated gradients (Sundararajan et al. 2017).

The path runs from a row whose positions are all typical to the row itself. Shapes: S steps, T positions, D width.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from heads.model import Model
from heads.rows import Array
from heads.spec import HeadSpec, Tensors

STEPS = (32, 128, 512)  # each is tried until the effects nearly add up
NEARLY = 0.005
MOST_VALUES = 1 << 24  # in one batch of steps


@dataclass(frozen=True)
class Explanation:
    typical_score: float
    score: float
    effects: Array  # one a position. They add up to the difference of those two


def can_explain(spec: HeadSpec) -> bool:
    return bool(spec.task.input_layers) and spec.bands.has_smooth_score


class Explainer:
    """It changes its own copy of the head, so a thread needs its own."""

    def __init__(self, model: Model, typical: Tensor) -> None:
        self._spec, self._typical = model.spec, typical.float()
        self._head = replace(model, centre=typical).centred_head()
        self._weights: dict[nn.Module, Tensor] = {}
        for name in model.spec.task.input_layers:
            layer = self._head.get_submodule(name)
            self._weights[layer] = layer.get_parameter("weight")

    def explain(self, positions: Tensor, inputs: Tensors) -> Explanation:
        """`positions` [T, D] are a clip's frames, or the vectors whose mean the head takes."""
        count = len(positions)
        self._take_shares_of(positions.float() - self._typical)
        start, end = self._scores(
            torch.tensor([0.0, 1.0], dtype=torch.float32)[:, None].expand(2, count), inputs
        ).tolist()
        for steps in STEPS:
            effects = self._integrated(steps, count, inputs)
            missing, size = end - start - effects.sum(), np.abs(effects).sum()
            if abs(missing) <= NEARLY * size:
                break
        return Explanation(start, end, effects + missing * np.abs(effects) / size if size else effects)

    def _take_shares_of(self, differences: Tensor) -> None:
        """The wide layers run once, here. From now on the head takes, for each position, a share of its difference."""
        for layer, weight in self._weights.items():
            layer.weight = nn.Parameter(weight @ differences.T, requires_grad=False)

    def _scores(self, shares: Tensor, inputs: Tensors) -> Tensor:
        """From [S, T]."""
        spec = self._spec
        features = shares.diag_embed() if spec.columns.rows_have_frames else shares / shares.shape[1]
        repeated = {name: values.expand(len(shares), *values.shape[1:]) for name, values in inputs.items()}
        return spec.bands.smooth_score(spec.task.logits(self._head, features, repeated))

    @torch.enable_grad()
    def _integrated(self, steps: int, count: int, inputs: Tensors) -> Array:
        nodes, weights = np.polynomial.legendre.leggauss(steps)
        gradients = []
        for some in torch.from_numpy((nodes + 1) / 2).float().split(max(1, MOST_VALUES // count**2)):
            shares = some[:, None].repeat(1, count).requires_grad_()
            gradients += torch.autograd.grad(self._scores(shares, inputs).sum(), shares)
        effects: Array = weights / 2 @ torch.cat(gradients).double().numpy()
        return effects
