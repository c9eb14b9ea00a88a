"""A head's network and its loss."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec.part import Part
from heads.spec.settings import SettingValues

Tensors = Mapping[str, Tensor]


class Task(Part):
    learning_rate: ClassVar[float] = 1e-3
    loss_weights: ClassVar[tuple[float, ...]] = (1.0,)
    allows_bf16: ClassVar[bool] = False
    summary_output: ClassVar[str | None] = None  # a bulky entry of `logits`, published on request
    frame_output: ClassVar[str | None] = None  # an entry of `logits` that has a value a frame

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def logits(self, network: Any, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        """`network` is one that `build` made."""

    @abstractmethod
    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        """[B, terms]. A batch's loss is the sum over terms of weight * sum(loss_sums) / sum(loss_counts)."""

    def loss_counts(self, targets: Targets) -> Array:
        return np.ones((len(targets), 1), np.float32)

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> SettingValues:
        """The options that the shapes of a state dict settle. Raises KeyError for another head's weights."""
        return {}

    def assumed(self) -> SettingValues:
        """Settings that affect scores, that weights don't reveal, and that were left at their defaults."""
        return {name: value for name, value in self.options.of_cache().items() if name not in self.options.given()}
