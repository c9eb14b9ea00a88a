"""The risk heads, and all that is needed to score with one. Knows nothing of Ray or MLflow."""

from heads.danger import DangerHead, danger_loss, danger_targets
from heads.probability import ProbabilityHead, ProbabilityHeadConfig

__all__ = ["DangerHead", "ProbabilityHead", "ProbabilityHeadConfig", "danger_loss", "danger_targets"]
