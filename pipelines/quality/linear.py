"""The linear baseline, as a model stores it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LinearModel:
    mean: Tensor  # [D]
    weight: Tensor  # [classes, D]
    bias: Tensor

    def logits(self, vectors: Tensor) -> Tensor:
        mean, weight, bias = (values.to(vectors.device) for values in (self.mean, self.weight, self.bias))
        return (vectors - mean) @ weight.T + bias
