"""The risk heads, and all that is needed to score with one. Knows nothing of Ray or MLflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heads.danger import DangerHead, danger_loss, danger_targets
    from heads.probability import ProbabilityHead, ProbabilityHeadConfig

__all__ = ["DangerHead", "ProbabilityHead", "ProbabilityHeadConfig", "danger_loss", "danger_targets"]


def __getattr__(name: str) -> Any:
    # On demand, so that what needs only our checksums doesn't wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("heads.probability" if name.startswith("Probability") else "heads.danger"), name)
