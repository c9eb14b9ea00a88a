"""Arithmetic on rows of different lengths that lie end to end in one array."""

from collections.abc import Iterator

import numpy as np

from heads.rows import Array

# A batch may be padded to twice its real size, and by this many frames more.
FREE_PADDING_FRAMES = 512


def starts_of(lengths: Array) -> Array:
    starts: Array = lengths.cumsum() - lengths
    return starts


def edges_of(lengths: Array) -> Array:
    """Where each row starts, and then where the last one stops."""
    edges: Array = np.r_[0, lengths.cumsum()]
    return edges


def positions(starts: Array, lengths: Array) -> Array:
    """Every position of the rows that begin at `starts`."""
    every: Array = np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
    return every


def is_uniform(lengths: Array) -> bool:
    return bool(len(lengths) and lengths[0] and (lengths == lengths[0]).all())


def real_frames(lengths: Array, padded_length: int) -> Array:
    """[N, T], false after each row's end."""
    return np.arange(padded_length) < lengths[:, None]


def padded(values: Array, lengths: Array) -> Array:
    """[N, T], with zeros after each row's end."""
    if is_uniform(lengths):
        return values.reshape(len(lengths), -1)
    inside = real_frames(lengths, max(lengths.max(initial=0), 1))
    out = np.zeros(inside.shape, values.dtype)
    out[inside] = values
    return out


def by_row(reduction: np.ufunc, values: Array, lengths: Array, empty: float) -> Array:
    """Each row reduced to one value, which is `empty` for a row without any."""
    out = np.full(len(lengths), empty, values.dtype)
    out[lengths > 0] = reduction.reduceat(values, starts_of(lengths)[lengths > 0])
    return out


def any_by_row(flags: Array, lengths: Array) -> Array:
    return by_row(np.logical_or, flags, lengths, False)


def count_by_row(flags: Array, lengths: Array) -> Array:
    return by_row(np.add, flags.astype(np.int64), lengths, 0)


def runs_of_like_length(lengths: Array) -> Iterator[slice]:
    """Cut rows into runs that can be padded to their longest with little waste."""

    def is_cheap(rows: int, longest: int, frames: int) -> bool:
        return rows * longest <= 2 * frames + FREE_PADDING_FRAMES

    start = longest = frames = 0
    if not is_cheap(len(lengths), lengths.max(initial=0), lengths.sum()):
        for row, length in enumerate(lengths.tolist()):
            if not is_cheap(row + 1 - start, max(longest, length), frames + length):
                yield slice(start, row)
                start = row
                longest = frames = 0
            longest = max(longest, length)
            frames += length
    yield slice(start, len(lengths))


def sort_keys(rows: Array, values: Array) -> Array:
    """For one search in many rows at once: complex numbers sort by their real part first."""
    keys = rows.astype(np.complex128)
    keys.imag = values
    return keys
