"""Whether bf16 is close enough to fp32, measured for one model on the rows that it scores."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from heads.rows import Array

# Half of the 0.02 that we promise, since the rows that are measured are not the worst ones.
WORST_ERROR = 0.01
MEAN_ERROR = 0.002
STEEPEST_SIGMOID = 0.25
FIRST_ROWS = 64
LATER_ROWS = 8
ROWS_BETWEEN = 1024
# Errors grow with the features, so rows this much larger than any measured so far are measured too.
LARGER = 1.25


class PrecisionGuard:
    def __init__(self) -> None:
        self.failed = False
        self._measured = self._unmeasured = 0
        self._largest = 0.0
        self._error_sums: dict[str, float] = defaultdict(float)

    def rows_to_measure(self, sizes: Array) -> Array:
        """Of a batch whose rows' features have these `sizes`: usually none, else the largest."""
        self._unmeasured += len(sizes)
        if self._measured < FIRST_ROWS:
            return np.sort(sizes.argsort()[-FIRST_ROWS:])
        if self._unmeasured >= ROWS_BETWEEN or sizes.max() > LARGER * self._largest:
            return np.sort(sizes.argsort()[-LATER_ROWS:])
        return np.empty(0, np.int64)

    def judge(self, narrow: Mapping[str, Tensor], exact: Mapping[str, Tensor], sizes: Array) -> None:
        """From the logits of the measured rows, in both precisions."""
        measured = self._measured + len(sizes)
        for name, logits in exact.items():
            rounded = narrow[name].float()
            # Taken at a cut-off, since a row that is measured near 0 or 1 hides what its like would lose there.
            worst = STEEPEST_SIGMOID * (rounded - logits).abs().max()
            batch_mean = float((rounded.sigmoid() - logits.sigmoid()).abs().mean())
            self._error_sums[name] += len(sizes) * batch_mean
            mean = self._error_sums[name] / measured
            if not (worst <= WORST_ERROR and mean <= MEAN_ERROR):  # so NaN fails too
                self.failed = True
        self._measured = measured
        self._unmeasured = 0
        self._largest = max(self._largest, float(sizes.max()))
