"""Affine maps of the features that make them easy to learn from, whatever their units, and that fold into the weights.

Every feature is standardised (`quality/scaling.py`). A `Mixing` may then stretch or shrink a few directions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pipelines.quality.scaling import NOTHING, Weights

WHITENED_DIRECTIONS = 64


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
