"""Arrow list and tensor columns as torch tensors, with no copy when the rows are regular."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heads.rows import Array, ColumnError, Problems
from heads.rows.ragged import any_by_row, edges_of, is_uniform, positions, real_frames, runs_of_like_length, starts_of


@dataclass(frozen=True)
class Sequences:
    """N rows of D-wide vectors, end to end in `values` [sum(lengths), D]. A malformed row is empty."""

    values: Tensor
    lengths: Array

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Sequences":
        """From [N, T, D], or [N, D] for one vector a row."""
        if not tensor.is_floating_point():
            raise ColumnError(f"the features are {tensor.dtype}, not floating point")
        if not tensor.shape[-1]:
            raise ColumnError("the features have no width")
        if tensor.dtype.itemsize == 1:  # few operations take fp8, and bf16 holds it exactly
            tensor = tensor.bfloat16()
        length = tensor.shape[1] if tensor.ndim == 3 else 1
        return cls(tensor.detach().cpu().flatten(0, -2), np.full(len(tensor), length))

    @classmethod
    def from_arrow(cls, column: pa.Array, width: int | None = None, flat: bool = False) -> "Sequences":
        """From lists of vectors. With `flat`, plain lists are cut into vectors of `width`.

        Without a `width`, the commonest one is taken.
        """
        if pa.types.is_null(column.type):
            column = column.cast(pa.list_(pa.float32()))
        lengths = list_lengths(column)
        values = column.flatten()
        nested = is_list(values.type)
        if nested:
            # A null vector is fine as padding, and is NaN anywhere else.
            if values.null_count and width and width in list_lengths(values):
                nan_vector = pa.array([np.full(width, np.nan)]).cast(values.type)[0]
                values = values.fill_null(nan_vector)
            widths = list_lengths(values)
            values = values.flatten()
        else:
            widths = lengths
            lengths = np.ones_like(lengths)
        if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
            values = values.cast(pa.float32())
        if not pa.types.is_floating(values.type):
            raise ColumnError(f"the features are {column.type}, not floating-point lists or tensors")
        width = width or _commonest_width(widths)
        if flat and not nested:
            good = widths % width == 0
            sizes = widths
            lengths = widths // width
        else:
            row_of = np.repeat(np.arange(len(lengths)), lengths)
            wrong_vectors = np.bincount(row_of, weights=widths != width, minlength=len(lengths))
            good = wrong_vectors == 0
            sizes = np.bincount(row_of, weights=widths, minlength=len(lengths)).astype(np.int64)
        numbers = values.to_numpy(zero_copy_only=False)
        if not good.all():
            numbers = numbers[np.repeat(good, sizes)]
        vectors = torch.from_numpy(numbers).view(-1, width) if len(numbers) else torch.empty(0, width)
        return cls(vectors, np.where(good, lengths, 0))

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def only_of_length(self, length: int) -> "Sequences":
        fits = self.lengths == length
        if fits.all():
            return self
        return Sequences(self.values[np.repeat(fits, self.lengths)], np.where(fits, self.lengths, 0))

    def filter(self, keep: Array) -> "Sequences":
        return self if keep.all() else Sequences(self.values[np.repeat(keep, self.lengths)], self.lengths[keep])

    def first(self, counts: Array) -> "Sequences":
        """Up to `counts` leading vectors of each row."""
        counts = np.minimum(counts, self.lengths)
        if (counts == self.lengths).all():
            return self
        return Sequences(self.values[positions(starts_of(self.lengths), counts)], counts)

    def padded(self) -> Tensor:
        """[N, T, D], zero-padded."""
        rows = len(self.lengths)
        if is_uniform(self.lengths):
            return self.values.view(rows, -1, self.width)
        out = self.values.new_zeros(rows, max(self.lengths.max(initial=0), 1), self.width)
        out[torch.from_numpy(real_frames(self.lengths, out.shape[1]))] = self.values
        return out

    def runs(self) -> Iterator[tuple[slice, "Sequences"]]:
        """The rows in order, in runs that cost little to pad."""
        edges = edges_of(self.lengths)
        for rows in runs_of_like_length(self.lengths):
            yield rows, Sequences(self.values[edges[rows.start] : edges[rows.stop]], self.lengths[rows])


def _commonest_width(widths: Array) -> int:
    """1 if every vector is empty."""
    counts = np.bincount(widths[widths > 0])
    return int(counts.argmax()) if len(counts) else 1


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def list_lengths(column: pa.Array, name: str = "the feature column") -> Array:
    if not is_list(column.type):
        raise ColumnError(f"{name} holds {column.type}; expected a list for each row")
    lengths: Array = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def column_of(table: pa.Table, name: str) -> pa.Array:
    """One plain array: not chunked, not a dictionary, not an extension."""
    column = table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_missing(column: pa.Array) -> Array:
    """Null, NaN or blank text."""
    missing = pc.is_null(column, nan_is_null=True)
    if is_text(column.type):
        missing = pc.or_kleene(missing, pc.equal(pc.utf8_trim_whitespace(column), ""))
    result: Array = missing.to_numpy(zero_copy_only=False)
    return result


def value_counts(column: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    """Commonest first, without nulls."""
    entries = sorted(column.drop_null().value_counts().to_pylist(), key=lambda entry: -entry["counts"])
    return {str(entry["values"]): entry["counts"] for entry in entries}


def per_frame(table: pa.Table, name: str, lengths: Array, problems: Problems) -> tuple[Array, Array]:
    """A column of one number a frame as floats end to end, NaN where absent, and which rows have a list."""
    column = column_of(table, name)
    out = np.full(lengths.sum(), np.nan)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    if not present.any():
        return out, present
    try:
        fits = list_lengths(column) == lengths
        values = column.filter(fits).flatten().cast(pa.float64())
    except (ColumnError, pa.ArrowException) as error:
        raise ColumnError(f"{name} holds {column.type}; expected a list with one number a frame") from error
    problems.add(present & ~fits, f"wrong shape: {name} does not have one value for each frame")
    out[np.repeat(fits, lengths)] = values.to_numpy(zero_copy_only=False)
    return out, present


def frame_mask(table: pa.Table, name: str, lengths: Array, problems: Problems) -> Array:
    """Which frames are valid, end to end. Without a mask, all are."""
    valid = np.ones(lengths.sum(), bool)
    if name in table.column_names:
        mask, present = per_frame(table, name, lengths, problems)
        given = np.repeat(present, lengths)
        problems.add(any_by_row(given & (mask != 0) & (mask != 1), lengths), f"{name} is not all true or false")
        valid = ~given | (mask == 1)
    problems.add(~any_by_row(valid, lengths), "no valid frame")
    return valid


def masked(frames: Tensor, valid: Array, dtype: torch.dtype | None) -> Tensor:
    """In `dtype`, and zero where not `valid`."""
    frames = frames.to(dtype or frames.dtype, copy=not valid.all())
    if not valid.all():
        frames[torch.from_numpy(~valid)] = 0
    return frames


def to_lists(values: Array, lengths: Array, valid: Array | None = None) -> pa.Array:
    """Values that lie end to end as a list a row, null where not `valid`."""
    flat = pa.array(values, mask=None if valid is None else ~valid)
    return pa.ListArray.from_arrays(edges_of(lengths).astype(np.int32), flat)


def tensor_to_lists(values: Array) -> pa.Array:
    """[N, ...] as nested lists, which every Parquet reader opens."""
    column = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        edges = np.arange(math.prod(values.shape[:axis]) + 1, dtype=np.int32) * values.shape[axis]
        column = pa.ListArray.from_arrays(edges, column)
    return column


def finite_vectors(features: Tensor) -> Array:
    """Whether each vector along the last axis is finite. A sum is 70 times as fast as `isfinite`."""
    finite = features.sum(-1).isfinite()
    if not finite.all():
        finite[~finite] = features[~finite].isfinite().all(-1)  # the sum may merely have overflowed
    return finite.numpy()
