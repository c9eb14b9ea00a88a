"""Standardising features: for training to learn from, and for drift checks to weigh every channel alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Weights = dict[str, Tensor]
# A channel is constant if it varies by no more than rounding does, or by next to nothing.
ROUNDING, NOTHING = 2e-7, 1e-20
# A model gets a centre if its features lie this many deviations from zero.
FAR_FOR_BF16, FAR_FOR_FP32 = 1, 30


@dataclass(frozen=True)
class Scaling:
    """To (features - mean) * scale. A constant channel has the scale 0, so no later value of it can upset a score."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, vectors: Tensor) -> Self:
        deviation, mean = torch.std_mean(vectors.double(), dim=0, correction=0)
        varies = deviation > ROUNDING * mean.abs() + NOTHING
        return cls(mean.float(), torch.where(varies, 1 / deviation, 0).float())

    def invertible(self) -> "Scaling":
        return Scaling(self.mean, torch.where(self.scale > 0, self.scale, 1))

    def to(self, device: torch.device) -> "Scaling":
        return Scaling(self.mean.to(device), self.scale.to(device))

    def apply(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean).mul_(self.scale)

    def folded_into(self, weights: Mapping[str, Tensor], layers: Sequence[str]) -> Weights:
        """From weights that take standardised features, those that take them as given."""
        folded = dict(weights)
        for layer in layers:
            weight = weights[f"{layer}.weight"] * self.scale
            folded[f"{layer}.weight"] = weight
            folded[f"{layer}.bias"] = (weights[f"{layer}.bias"] - weight.double() @ self.mean.double()).float()
        return folded

    def taken_out_of(self, weights: Mapping[str, Tensor], layers: Sequence[str]) -> Weights:
        """The inverse of `folded_into`."""
        unfolded = dict(weights)
        for layer in layers:
            weight = weights[f"{layer}.weight"]
            unfolded[f"{layer}.weight"] = weight / self.scale
            unfolded[f"{layer}.bias"] = (weights[f"{layer}.bias"] + weight.double() @ self.mean.double()).float()
        return unfolded

    def centre(self, for_bf16: bool) -> Tensor | None:
        """In bf16 where that is near enough, since bf16 features then stay bf16 throughout."""
        distance = (self.mean * self.scale).square().mean().sqrt()
        if distance < (FAR_FOR_BF16 if for_bf16 else FAR_FOR_FP32):
            return None
        rounded = self.mean.bfloat16()
        is_near = ((rounded - self.mean) * self.scale).abs().max() < 1
        return rounded if for_bf16 and is_near else self.mean
