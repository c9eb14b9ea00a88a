"""Several members that train as one module, each without one fold of the rows, and then merge into one network."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from heads.rows.targets import Targets
from heads.spec.settings import Options
from heads.spec.task import Tensors

FOLD = "fold"  # among the targets: the member that does not learn from the row


class Ensemble(nn.Module, ABC):
    has_room_for_linear = False

    @abstractmethod
    def __init__(self, options: Options, members: int, targets: Targets) -> None:
        super().__init__()

    @abstractmethod
    def loss_sums(self, features: Tensor, targets: Tensors) -> Tensor:
        """As `Task.loss_sums`: for each row, the mean over the members that learn from it."""

    @abstractmethod
    def out_of_fold(self, features: Tensor, targets: Tensors) -> dict[str, Tensor]:
        """As `Task.logits`: for each row, those of the member that has not learnt from it."""

    @abstractmethod
    def merged(self) -> dict[str, Tensor]:
        """A state dict for the head's own network."""

    @abstractmethod
    def mixed_logits(self, logits: Tensors, linear: Tensor, share: float) -> dict[str, Tensor]:
        """With that `share` taken from a linear model's class logits."""

    @abstractmethod
    def mixed_weights(self, merged: Tensors, weight: Tensor, bias: Tensor, share: float) -> dict[str, Tensor]:
        """The state dict that gives `mixed_logits`."""
