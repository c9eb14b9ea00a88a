"""A batch of checked rows, and the reasons why some were turned away."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from heads.rows.sequences import Sequences
    from heads.rows.windows import Windows

Array = NDArray[Any]
Arrays = dict[str, Array]
REASON = "reason"
LABELLED = "labelled"


class ColumnError(ValueError):
    """A whole column can't be used, as opposed to some of its rows."""


class Problems:
    """The first thing found wrong with each row of a batch."""

    def __init__(self, rows: int) -> None:
        self._codes = np.zeros(rows, dtype=np.int32)
        self._reasons: list[str | None] = [None]

    def add(self, where: Array | np.bool, reason: str) -> None:
        fresh = where & self.ok
        if fresh.any():
            self._codes[fresh] = len(self._reasons)
            self._reasons.append(reason)

    @property
    def ok(self) -> Array:
        ok: Array = self._codes == 0
        return ok

    def reason_of(self, row: int) -> str | None:
        return self._reasons[int(self._codes[row])]

    def reasons(self) -> pa.Array:
        """One reason for each row that is not ok."""
        return pa.array(self._reasons, pa.string()).take(self._codes[~self.ok])


@dataclass(frozen=True)
class Rows:
    """`features` [N, ...] and `table`, which has the other columns, hold the same accepted rows."""

    table: pa.Table
    features: Tensor
    rejected: pa.Table | None = None
    lengths: Array | None = None  # of rows that are sequences, before they were padded
    inputs_given: Mapping[str, bool] = field(default_factory=dict)  # each optional input that bears on the features
    windows: "Windows | None" = None  # then `features` are the frames [F, D] that the rows share, and no others
    unpooled: "Sequences | None" = None  # the vectors that `features` were pooled from, if they were asked for


@dataclass(frozen=True)
class RowSummary:
    """What a model must remember of a batch of its training rows."""

    inputs_given: Mapping[str, bool]
    lengths: frozenset[int] = frozenset()  # with padding
    most_valid_frames: int = 0
