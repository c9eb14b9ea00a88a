"""The reads that bring training features from cache files. Free of torch, so that read tasks start quickly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.base.errors import DataError
from pipelines.features.cache.data_file import CacheFile, Encoding
from pipelines.storage.location import Location


@dataclass(frozen=True, slots=True)
class RowGroup:
    file: Location
    index: int
    encoding: Encoding


@dataclass(frozen=True)
class RowGroupRead:
    group: RowGroup
    rows: np.ndarray[Any, Any]
    lengths: np.ndarray[Any, Any]


def fetch(reads: Sequence[RowGroupRead]) -> Iterator[pa.Table]:
    """A one-row table for each read, with the wanted rows' bytes.

    Bad data is reported in a table too: raised, it would be retried as a failing network is.
    """
    try:
        for location, of_file in groupby(reads, lambda read: read.group.file):
            with CacheFile(location) as file:
                for read in of_file:
                    raw = file.features(read.group.index, read.rows, read.lengths)
                    buffers = [None, pa.py_buffer(np.array([0, raw.size])), pa.py_buffer(raw)]
                    yield _table(pa.Array.from_buffers(pa.large_binary(), 1, buffers), None)
    except DataError as error:
        yield _table(pa.nulls(1, pa.large_binary()), str(error))


def contents(fetched: Iterable[pa.Table]) -> Iterator[np.ndarray[Any, Any]]:
    """The bytes of each read, from what `fetch` gave."""
    for table in fetched:
        for content, error in zip(table["bytes"], table["error"], strict=True):
            if error.is_valid:
                raise DataError(error.as_py())
            yield np.frombuffer(content.as_buffer(), np.uint8)


def _table(content: pa.Array, error: str | None) -> pa.Table:
    return pa.table({"bytes": content, "error": pa.array([error], pa.string())})
