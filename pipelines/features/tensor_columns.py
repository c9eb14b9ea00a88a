"""The tensor columns of Arrow, Ray and Spark, as lists of vectors."""

import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import ColumnError
from heads.rows.ragged import edges_of
from heads.rows.sequences import is_list
from pipelines.features.arrow_types import is_spark_vector, plain


def as_lists_of_vectors(column: pa.Array, field: pa.Field) -> pa.Array:
    """Tensor columns, which store each row flat, as lists of vectors. Other columns as they are."""
    has_shape_per_row = pa.types.is_struct(column.type) and {"data", "shape"} <= set(column.type.names)
    if has_shape_per_row:
        shapes = pc.struct_field(column, "shape").to_pylist()
        widths = [shape[-1] if shape else 1 for shape in shapes]
        return _cut(pc.struct_field(column, "data"), np.array(widths))
    item = getattr(column.type, "value_type", column.type)
    if is_spark_vector(item) or "list_view" in str(column.type) or isinstance(item, pa.BaseExtensionType):
        return plain(column)
    shape = _tensor_shape(field)
    if not shape or len(shape) < 2 or is_list(column.type.value_type):
        return column
    if len(shape) > 2:
        raise ColumnError(f"{field.name} has rows of shape {shape}; a row has at most two axes")
    if getattr(field.type, "permutation", None) == [1, 0]:
        column = _transposed(column, shape)
        shape = shape[::-1]
    return _cut(column, np.full(len(column), shape[-1]))


def _tensor_shape(field: pa.Field) -> list[int] | None:
    """Ray's tensor type is registered only in a process that has imported Ray Data."""
    if hasattr(field.type, "shape"):
        return list(field.type.shape)
    described = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    return list(json.loads(described)) if re.fullmatch(rb"\[[\d, ]+\]", described) else None


def _transposed(flat: pa.Array, shape: list[int]) -> pa.Array:
    row_size = math.prod(shape)
    positions = np.arange(len(flat) * row_size).reshape(-1, *shape)
    values = flat.flatten().take(positions.mT.ravel())
    return pa.FixedSizeListArray.from_arrays(values, row_size)


def _cut(flat: pa.Array, widths: np.ndarray) -> pa.Array:
    """Each row into vectors of its own width."""
    row_sizes = pc.list_value_length(flat).fill_null(0).to_numpy()
    vector_counts = row_sizes // widths.clip(min=1)
    vectors = pa.LargeListArray.from_arrays(edges_of(np.repeat(widths, vector_counts)), flat.flatten())
    return pa.LargeListArray.from_arrays(edges_of(vector_counts), vectors)
