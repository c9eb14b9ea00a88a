"""Columns of any Arrow type, in the plain types that all of Arrow's functions take."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import ColumnError
from heads.rows.ragged import edges_of
from heads.rows.sequences import column_of, is_list

MAX_SPARSE_VALUES = 1 << 30


def plain_table(table: pa.Table) -> pa.Table:
    if all(_plain_type(kind) == kind for kind in table.schema.types):
        return table
    return pa.table([plain(table[name].combine_chunks()) for name in table.column_names], table.column_names)


def plain(column: pa.Array) -> pa.Array:
    """Without views, dictionaries, fixed-size lists or extension types, but for UUID."""
    wanted = _plain_type(column.type)
    if column.type == wanted:
        return column
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if is_spark_vector(column.type):
        return _spark_vectors(column)
    if is_list(column.type) or _is_list_view(column.type):
        return relisted(column, plain(column.flatten())).cast(wanted)
    if pa.types.is_struct(column.type):
        fields = [plain(field) for field in column.flatten()]
        return pa.StructArray.from_arrays(fields, fields=list(wanted), mask=column.is_null())
    return column.cast(wanted)


def relisted(lists: pa.Array, values: pa.Array) -> pa.Array:
    """`lists`, with `values` in place of their own."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.LargeListArray.from_arrays(edges_of(lengths), values, mask=lists.is_null())


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if is_spark_vector(kind):
        return pa.large_list(pa.float64())
    if is_list(kind) or _is_list_view(kind):
        item = kind.value_field.with_type(_plain_type(kind.value_type))
        return pa.large_list(item) if pa.types.is_large_list(kind) else pa.list_(item)
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_plain_type(field.type)) for field in kind)
    return kind


def _is_list_view(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind))


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.names == ["type", "size", "indices", "values"])


def _spark_vectors(column: pa.StructArray) -> pa.Array:
    """Spark ML's vectors, each dense (type 1) or sparse (type 0), as lists."""
    fields = pa.Table.from_arrays(column.flatten(), column.type.names)
    values = column_of(fields, "values").cast(pa.large_list(pa.float64()))
    is_sparse = pc.equal(fields["type"], 0).fill_null(False).combine_chunks()
    if not is_sparse.true_count:
        return values
    sparse = fields.filter(is_sparse)
    sizes = sparse["size"].fill_null(0).to_numpy().astype(np.int64)
    indices = column_of(sparse, "indices")
    row_of = pc.list_parent_indices(indices).to_numpy()
    places = indices.flatten().to_numpy(zero_copy_only=False)
    numbers = values.filter(is_sparse).flatten().to_numpy(zero_copy_only=False)
    if sizes.sum() > MAX_SPARSE_VALUES:
        raise ColumnError("its sparse vectors are too wide to fill in; write them dense")
    if len(numbers) != len(places) or not ((places >= 0) & (places < sizes[row_of])).all():
        raise ColumnError("a sparse vector's indices don't fit its size and values")
    edges = edges_of(sizes)
    filled = np.zeros(edges[-1])
    filled[edges[row_of] + places] = numbers
    flags = is_sparse.to_numpy(zero_copy_only=False)
    both = pa.concat_arrays([values, pa.LargeListArray.from_arrays(edges, filled)])
    place_if_dense = np.arange(len(values))
    place_if_sparse = len(values) + flags.cumsum() - 1
    return both.take(np.where(flags, place_if_sparse, place_if_dense))
