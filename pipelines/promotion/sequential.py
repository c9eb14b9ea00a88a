"""A confidence that may be looked at every night. An ordinary one would, sooner or later, pass any model by luck.

It comes from Robbins's normal mixture (1970): if the challenger is no better, the chance that the mixture ever
reaches 1/p is at most p, half of it on each side. `python -m benchmarks.shadow` measures that.
"""

import math

import numpy as np

from heads.rows import Array

PRIOR_NIGHTS = 0.5  # the test is keenest after about eight times this many nights


def sureness(gains: Array, nights: float, groups: int) -> float:
    """From 0 (surely worse) through 0.5 to 1 (surely better).

    `gains` has the sample's and then each resample's, from so many `nights`' worth of labelled rows. `groups` is how
    many videos or customers the rarer class has.
    """
    from scipy import stats

    spread = float(np.nanstd(gains[1:])) if np.isfinite(gains[1:]).any() else 0.0
    if groups < 2 or not np.isfinite(gains[0]) or not spread:
        return 0.5
    tail = stats.t.sf(abs(gains[0]) / spread, groups - 1)  # few groups measure their own spread badly
    deviations, known = stats.norm.isf(max(tail, 1e-100)), nights / (nights + PRIOR_NIGHTS)
    mixture = math.sqrt(1 - known) * math.exp(known * deviations**2 / 2)
    return 0.5 + math.copysign(0.5 - 0.5 / max(mixture, 1), gains[0])


def halved(confidence: float) -> float:
    """The gate's one look at a challenger and its nights in the shadow share the risk of a wrong promotion."""
    return (1 + confidence) / 2
