"""Affine maps of the features that make them easy to learn from, whatever their units, and that fold into the weights.

Every feature is standardised. A `Mixing` may then stretch or shrink a few directions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

Weights = dict[str, Tensor]
WHITENED_DIRECTIONS = 64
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


@dataclass(frozen=True)
class Mixing:
    """To z + (z @ read) @ write, for standardised features z."""

    read: Tensor  # [D, directions]
    write: Tensor  # [directions, D]

    @classmethod
    def whitening(cls, standardised: Tensor) -> Self:
        """(covariance + I)^-1/2 along the largest directions, which would otherwise drown the rest."""
        from sklearn.utils.extmath import randomized_svd

        count = min(WHITENED_DIRECTIONS, *standardised.shape)
        _, lengths, directions = randomized_svd(standardised.numpy(), count, n_iter=2, random_state=0)
        shrunk = (lengths**2 / len(standardised) + 1) ** -0.5
        return cls(torch.from_numpy(directions.T * (shrunk - 1)), torch.from_numpy(directions))

    @classmethod
    def guiding(cls, standardised: Tensor, direction: Tensor) -> Self:
        """Adds a linear model's logit to every channel, so that it is the first thing that a network learns."""
        spread = (standardised @ direction).std(correction=0).clamp(min=NOTHING)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (1, len(direction)))
        return cls((direction / spread)[:, None], torch.from_numpy(signs))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Mixing":
        return Mixing(self.read.to(device, dtype), self.write.to(device, dtype))

    def apply(self, features: Tensor) -> Tensor:
        vectors = features.flatten(0, -2)
        return torch.addmm(vectors, vectors @ self.read, self.write).view_as(features)

    def folded_into(self, weights: Mapping[str, Tensor], layers: Sequence[str]) -> Weights:
        folded = dict(weights)
        for layer in layers:
            weight = weights[f"{layer}.weight"]
            folded[f"{layer}.weight"] = weight + (weight @ self.write.T) @ self.read.T
        return folded
