"""Finding the rows whose key another row has."""

import numpy as np
import polars as pl
import pyarrow as pa

from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.keys.row_keys import key_text


def quick_hashes(text: pa.Array) -> Array:
    """They may change between Polars releases, so nothing stores them."""
    return pl.Series(text).hash().to_numpy()


def key_hashes(spec: HeadSpec, table: pa.Table, zone: str | None = None) -> Array:
    return quick_hashes(key_text(spec, table, zone))


def count_repeats(hashes: Array) -> int:
    ordered = np.sort(hashes)
    return int((ordered[1:] == ordered[:-1]).sum())


def count_distinct(hashes: Array) -> int:
    """Many times as fast as `np.unique`."""
    return len(hashes) - count_repeats(hashes)
