"""Several batches as one, where each would cost more to start than to compute."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import torch

from heads.compute.precision import Compute
from heads.rows import Rows
from heads.rows.windows import Windows
from pipelines.storage.shard import Shard

GPU_BATCH_BYTES = 160 << 20


def row_type(rows: Rows) -> Hashable:
    """Equal for batches that can be joined."""
    features = rows.features.dtype, rows.features.shape[1:], rows.windows and rows.windows.length
    return rows.table.schema, features, frozenset(rows.inputs_given.items())


def joined(alike: Sequence[Rows]) -> Rows:
    """Their accepted rows."""
    table = pa.concat_tables(rows.table for rows in alike).combine_chunks()
    windows = Windows.joined([rows.windows for rows in alike if rows.windows]) if alike[0].windows else None
    lengths = None if alike[0].lengths is None else np.concatenate([rows.lengths for rows in alike])
    return Rows(table, torch.cat([rows.features for rows in alike]), None, lengths, alike[0].inputs_given, windows)


def gathered(batches: Iterable[tuple[Shard, Rows]], compute: Compute) -> Iterator[tuple[Shard, Rows]]:
    """Each batch is copied to the GPU while the next is read, and they are joined there."""
    for (shard, _), alike in groupby(batches, lambda batch: (batch[0], row_type(batch[1]))):
        waiting: list[Rows] = []
        for _, rows in alike:
            if rows.rejected:
                yield shard, Rows(rows.table[:0], rows.features[:0], rows.rejected)
            waiting.append(replace(rows, features=compute.upload(rows.features)))
            if sum(map(_bytes_as_clips, waiting)) >= GPU_BATCH_BYTES:
                yield shard, joined(waiting)
                waiting = []
        if waiting:
            yield shard, joined(waiting)


def _bytes_as_clips(rows: Rows) -> int:
    """Windows share their frames, but not the work on them."""
    if not rows.windows:
        return rows.features.nbytes
    return len(rows.table) * rows.windows.length * rows.features[:1].nbytes
