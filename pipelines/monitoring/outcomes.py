"""What some rows came to, from each one's chance of being positive: its score, or 0 or 1 once it has a label."""

import numpy as np

from heads.rows import Array
from pipelines.monitoring.results import Outcome


def outcome(scores: Array, flagged: Array, chances: Array) -> Outcome:
    chances = chances.astype(np.float64)
    positives, caught = float(chances.sum()), float(chances[flagged].sum())
    return Outcome(
        positives=positives,
        share=positives / len(chances),
        precision=caught / int(flagged.sum()) if flagged.any() else None,
        recall=caught / positives if positives else None,
        auroc=_auroc(scores, chances),
    )


def _auroc(scores: Array, chances: Array) -> float | None:
    """Each row is so much of a positive, and the rest of a negative."""
    _, level = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(level, chances), np.bincount(level, 1 - chances)
    negatives_below = negatives.cumsum() - negatives / 2
    pairs = positives.sum() * negatives.sum()
    return float(positives @ negatives_below / pairs) if pairs else None
