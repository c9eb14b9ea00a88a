"""The queue's reasons, and the other columns that only a second read of its rows can give."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from heads.rows import Array
from heads.rows.windows import FRAME_INDEX
from pipelines.features.files.file_kinds import is_tensor_file
from pipelines.features.reader import Reader
from pipelines.registry.bundle import Bundle
from pipelines.reviewing.worker import Found, Wanted
from pipelines.scoring.store import SavedScores
from pipelines.storage.shard import RowRange, Shard, read_errors

REASONS_SHOWN = 5
SAMPLED_SHARDS = 8
REASON = pa.struct({"position": pa.int64(), "effect": pa.float64(), "share": pa.float64(), "text": pa.string()})
REASON_COLUMNS = pa.schema({"reasons": pa.list_(REASON), "typical_score": pa.float64(), "other_effects": pa.float64()})


def typical_vector(bundle: Bundle, reader: Reader, shards: Sequence[Shard]) -> Tensor:
    """The training rows' mean. A model that was not trained here takes that of a few batches of the data."""
    if stored := bundle.scaling or bundle.linear:
        return stored.mean
    spec, vectors = reader.spec, []
    for shard in shards[:: -(-len(shards) // SAMPLED_SHARDS)]:
        with closing(reader.rows(shard)) as batches:
            rows = next(rows for rows in batches if len(rows.table))
        arrays = spec.inputs.arrays(rows.table) | ({FRAME_INDEX: rows.windows.index()} if rows.windows else {})
        vectors.append(
            spec.inputs.mean_vector(rows.features, {name: torch.from_numpy(a) for name, a in arrays.items()})
        )
    return torch.cat(vectors).double().mean(0).float()


def where_to_read(
    saved: SavedScores, rows: Array, wanted: Sequence[Wanted], are_cut: bool
) -> dict[Shard, list[Wanted]]:
    """`rows` are counted through all the saved scores. Files that `are_cut` into windows are read whole."""
    shards, ends = list(saved.shards), np.cumsum([summary.scored for summary in saved.shards.values()])
    by_shard = defaultdict(list)
    for place, index in enumerate(ends.searchsorted(rows, "right")):
        by_shard[index].append(place)
    reads: dict[Shard, list[Wanted]] = defaultdict(list)
    for index, places in by_shard.items():
        shard, summary = shards[index], saved.shards[shards[index]]
        within = rows[places] - (ends[index] - summary.scored) + shard.first_row
        span = RowRange(int(within.min()), int(within.max()) + summary.rejected + 1)
        narrowed = _narrowed(shard, span) if shard.cached or not (are_cut or is_tensor_file(shard.file)) else shard
        reads[narrowed] += [wanted[place] for place in places]
    return dict(reads)


def _narrowed(shard: Shard, span: RowRange) -> Shard:
    if shard.cached:
        return replace(shard, rows=span)
    with read_errors(shard.file), shard.file.open() as content:
        metadata = pq.read_metadata(content)
    edges = np.cumsum([0, *(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))])
    return replace(shard, rows=RowRange(int(edges[edges <= span.start].max()), int(edges[edges >= span.stop].min())))


def reason_columns(found: Sequence[Found | None]) -> pa.Table:
    return pa.Table.from_pylist([_reasons_of(one) for one in found], REASON_COLUMNS)


def _reasons_of(found: Found | None) -> dict[str, object]:
    if not (found and (explained := found.explanation)):
        return {"reasons": []}
    effects, change = explained.effects, explained.score - explained.typical_score
    largest = [int(at) for at in np.argsort(-np.abs(effects), kind="stable")[:REASONS_SHOWN] if effects[at]]
    reasons = [
        {
            "position": found.first_position + at,
            "effect": effects[at],
            "share": effects[at] / change if change else None,
            "text": str(found.words[at]) if at < len(found.words) and found.words[at] is not None else None,
        }
        for at in largest
    ]
    return {
        "reasons": reasons,
        "typical_score": explained.typical_score,
        "other_effects": np.delete(effects, largest).sum(),
    }
