"""The few features that the driver reads: for conditioning, the linear baseline and the drift reference."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from heads.rows import Array
from heads.rows.ragged import positions
from heads.rows.sequences import Sequences
from heads.spec import HeadSpec
from pipelines.features.reader import as_vectors
from pipelines.storage.threads import in_threads
from pipelines.training.feature_reads import RowGroupRead, contents, fetch
from pipelines.training.feed import Split

MOST_VALUES, MOST_ROWS = 16 << 20, 100_000
FEWEST_ROW_GROUPS = 32  # so that sorted input gives a cross-section
READS_AHEAD = 4


@dataclass(frozen=True)
class Sample:
    """All the rows of a small split."""

    rows: Array  # in the split, ascending
    typical: Tensor  # [rows, D]
    mean: Tensor  # [rows, D]


def draw(spec: HeadSpec, split: Split) -> Sample:
    rows = _choose(split, most=min(MOST_ROWS, MOST_VALUES // (spec.width or 1)))
    _, firsts = np.unique(split.row_group_of[rows], return_index=True)
    by_row_group = in_threads(partial(_read, spec, split), np.split(rows, firsts[1:]), READS_AHEAD)
    pieces = [piece for some in by_row_group for piece in some]
    typical = torch.cat([piece.typical for piece in pieces])
    mean = torch.cat([piece.mean for piece in pieces]) if spec.columns.rows_have_frames else typical
    return Sample(rows, typical, mean)


def _choose(split: Split, most: int) -> Array:
    """From as few row groups as will do, since each is read whole."""
    rng = np.random.default_rng(0)
    groups, sizes = np.unique(split.row_group_of, return_counts=True)
    order = rng.permutation(len(groups))
    needed = max(FEWEST_ROW_GROUPS, int(sizes[order].cumsum().searchsorted(most)) + 1)
    candidates = np.flatnonzero(np.isin(split.row_group_of, groups[order[:needed]]))
    return np.sort(rng.choice(candidates, min(most, len(candidates)), replace=False))


def _read(spec: HeadSpec, split: Split, rows: Array) -> list[Sample]:
    group, lengths = split.row_groups[split.row_group_of[rows[0]]], split.lengths[rows]
    new = split.new_vectors(rows)
    [content] = contents(fetch([RowGroupRead(group, split.row_in_group[rows], new)]))
    vectors, pieces = as_vectors(content, group.encoding), []
    if group.encoding.window:
        vectors = vectors[positions(new.cumsum() - lengths, lengths).clip(min=0)]
    for run, sequences in Sequences(vectors, lengths).runs():
        features = sequences.padded() if spec.columns.rows_have_frames else sequences.values
        inputs = {name: torch.from_numpy(values) for name, values in split.targets.take(rows[run]).as_batch().items()}
        typical, mean = spec.inputs.typical_vector(features, inputs), spec.inputs.mean_vector(features, inputs)
        pieces.append(Sample(rows[run], typical, mean))
    return pieces
