"""A few numbers for each row's features, from which drift is judged. Stored models depend on this recipe."""

from functools import cache

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import Tensor

from heads.rows import Array
from pipelines.quality.scaling import Scaling

DIRECTIONS, FOLDS = 7, 10
SIZE, DISTANCE = "feature_scale", "standardised_scale"


@cache
def _directions(width: int) -> Tensor:
    """Fixed unit vectors of random signs. From a hash, because generators change between releases."""
    bits = np.array([xxhash.xxh3_64_intdigest(str(index).encode()) & 0xFF for index in range(width)])
    signs = (bits[:, None] >> np.arange(DIRECTIONS) & 1) * 2.0 - 1
    return torch.from_numpy(signs.T / width**0.5).float().contiguous()


def feature_stats(vectors: Tensor, scaling: Scaling | None) -> pa.Table:
    """Of typical vectors [B, D]: their root mean square, and their length along each direction.

    Those lengths are taken after standardising, or one huge channel would be all that they showed. Models from
    before format version 4 have no `scaling`.
    """
    stats, prefix = {SIZE: _root_mean_square(vectors)}, "feature"
    if scaling:
        vectors, prefix = scaling.to(vectors.device).apply(vectors), "standardised"
        stats[DISTANCE] = _root_mean_square(vectors)
    lengths = _directions(vectors.shape[1]).to(vectors.device) @ vectors.T
    stats |= {f"{prefix}_direction_{number}": values for number, values in enumerate(lengths, 1)}
    return pa.table(list(torch.stack(list(stats.values())).cpu().numpy()), list(stats))


def reference_stats(vectors: Tensor, groups: Array, scaling: Scaling) -> pa.Table:
    """Of the rows that `scaling` was fitted to. They lie nearer to their mean than new rows will.

    So each one's distance is from the mean of the other videos or customers.
    """
    stats = feature_stats(vectors, scaling)
    fold_of = np.unique(groups, return_inverse=True)[1] % FOLDS
    if not fold_of.any():
        return stats
    distances = torch.empty(len(vectors), dtype=torch.float32)
    for fold in np.unique(fold_of):
        inside = torch.from_numpy(fold_of == fold)
        distances[inside] = _root_mean_square(Scaling.fit(vectors[~inside]).apply(vectors[inside]))
    return stats.set_column(stats.column_names.index(DISTANCE), DISTANCE, [distances.numpy()])


def _root_mean_square(vectors: Tensor) -> Tensor:
    size: Tensor = torch.linalg.vector_norm(vectors, dim=1) / vectors.shape[1] ** 0.5
    return size
