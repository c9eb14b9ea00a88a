"""What is asked of a file of features, and what it gives, whatever its format."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from heads.rows.sequences import Sequences

BATCH_VALUES = 8 << 20


@dataclass(frozen=True)
class BatchRequest:
    """What to read, under the file's own names."""

    feature: str
    others: list[str]
    axes: int  # of one row's features
    width: int | None
    flat: bool  # plain vectors are to be cut into frames of `width`
    numbered: Collection[str]
    zone: str | None


class FileBatch(NamedTuple):
    others: pa.Table
    features: Sequences
