"""Which rows train, which validate, and which are kept for testing."""

import numpy as np

from heads.rows import Array

TRAIN, VAL, TEST = range(3)


def sides(groups: Array, val_share: float, test_share: float) -> Array:
    """TRAIN, VAL or TEST from a group's hash alone, so that no seed and no other row can move it."""
    position = groups / 2.0**64
    side: Array = np.select([position < test_share, position >= 1 - val_share], [TEST, VAL], TRAIN)
    return side
