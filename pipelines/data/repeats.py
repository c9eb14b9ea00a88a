"""Counting the rows whose key an earlier row has."""

import numpy as np
import polars as pl
import pyarrow as pa

from heads.rows import Array


def quick_hashes(keys: pa.Table) -> Array:
    """They may change between Polars releases, so nothing stores them."""
    return pl.DataFrame(keys).hash_rows().to_numpy()


def count_repeats(hashes: Array) -> int:
    ordered = np.sort(hashes)
    return int((ordered[1:] == ordered[:-1]).sum())
