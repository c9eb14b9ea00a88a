"""The risk heads, and all that is needed to score with one. Knows nothing of Ray or MLflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heads.danger.loss import danger_loss, danger_targets
    from heads.danger.network import DangerHead
    from heads.probability.network import ProbabilityHead, ProbabilityHeadConfig

__all__ = ["DangerHead", "ProbabilityHead", "ProbabilityHeadConfig", "danger_loss", "danger_targets"]
_MODULE_OF = {
    "DangerHead": "danger.network",
    "danger_loss": "danger.loss",
    "danger_targets": "danger.loss",
    "ProbabilityHead": "probability.network",
    "ProbabilityHeadConfig": "probability.network",
}


def __getattr__(name: str) -> Any:
    # On demand, so that what needs only our checksums doesn't wait for torch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"heads.{_MODULE_OF[name]}"), name)
