"""A head's network and its loss."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from torch import Tensor, nn

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec.part import Part
from heads.spec.settings import SettingValues

if TYPE_CHECKING:
    from heads.spec.ensemble import Ensemble

Tensors = Mapping[str, Tensor]
Conditioning = Literal["standardised", "whitened", "guided"]
# Of an output layer's usual first weights, so that training starts near the best constant and not from noise.
FIRST_OUTPUT_SCALE = 0.1


class Task(Part):
    learning_rate: ClassVar[float] = 1e-3
    loss_weights: ClassVar[tuple[float, ...]] = (1.0,)
    allows_bf16: ClassVar[bool] = False
    summary_output: ClassVar[str | None] = None  # a bulky entry of `logits`, published on request
    frame_output: ClassVar[str | None] = None  # an entry of `logits` that has a value a frame
    input_layers: ClassVar[
        tuple[str, ...]
    ] = ()  # the Linear layers that alone see features. Conditioning folds into them
    conditionings: ClassVar[tuple[Conditioning, ...]] = ("standardised", "whitened")  # for validation to choose from
    ensemble: ClassVar[type["Ensemble"] | None] = None

    @abstractmethod
    def build(self) -> nn.Module: ...

    def initialise(self, network: Any, targets: Targets) -> None:
        """Adjust a new `network` for training on `targets`."""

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
