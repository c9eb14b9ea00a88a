"""A few numbers for each row's features, from which drift is judged. Stored models depend on this recipe."""

from functools import cache

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import Tensor

from heads.spec import HeadSpec, Tensors

DIRECTIONS = 7
NAMES = ("feature_scale", *(f"feature_direction_{index + 1}" for index in range(DIRECTIONS)))


@cache
def _directions(width: int) -> Tensor:
    """Fixed unit vectors of random signs. From a hash, because generators change between releases."""
    bits = np.array([xxhash.xxh3_64_intdigest(str(index).encode()) & 0xFF for index in range(width)])
    signs = (bits[:, None] >> np.arange(DIRECTIONS) & 1) * 2.0 - 1
    return torch.from_numpy(signs.T / width**0.5).float().contiguous()


def feature_stats(spec: HeadSpec, features: Tensor, inputs: Tensors) -> Tensor:
    """[B, len(NAMES)]: a typical vector's root mean square, and its length along each direction."""
    return stats_of_vectors(spec.inputs.typical_vector(features, inputs))


def stats_of_vectors(vectors: Tensor) -> Tensor:
    width = vectors.shape[1]
    scale = torch.linalg.vector_norm(vectors, dim=1, keepdim=True) / width**0.5
    return torch.cat([scale, (_directions(width).to(vectors.device) @ vectors.T).T], dim=1)


def stats_table(stats: Tensor) -> pa.Table:
    return pa.table(list(stats.cpu().numpy().T), NAMES)
