"""The linear baseline, as a model stores it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LinearModel:
    mean: Tensor  # [D]
    weight: Tensor  # [classes, D]
    bias: Tensor

    def logits(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) @ self.weight.T + self.bias
