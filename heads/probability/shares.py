"""Bands that hold given shares of the rows.

The bands take rows in turn, the headline band first. Each takes, of the rows that are left, those whose probability of
its class, among the classes that are left, reaches its cut-off. The last band has no cut-off, and takes the rest.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from heads.rows import Array

NEVER = 2.0


def _claims(chances: Array, order: Sequence[int]) -> Iterator[Array]:
    """Each band's claim on every row. The first band's is its class's probability as it stands."""
    left = np.ones(len(chances))
    for index in order:
        own = chances[:, index].astype(np.float64)
        yield np.minimum(own / left.clip(min=1e-12), 1)
        left -= own


def assign(chances: Array, cut_offs: Mapping[int, float]) -> Array:
    """Each row's band, as an index into the classes."""
    last = min(set(range(chances.shape[1])) - cut_offs.keys())
    bands, is_free = np.full(len(chances), last), np.ones(len(chances), bool)
    for (index, cut_off), claim in zip(cut_offs.items(), _claims(chances, list(cut_offs)), strict=True):
        taken = is_free & (claim >= cut_off)
        bands[taken] = index
        is_free &= ~taken
    return bands


def fit_cut_offs(chances: Array, shares: Mapping[int, float]) -> dict[int, float]:
    """`shares` has every band but the last, in turn."""
    cut_offs, is_free = {}, np.ones(len(chances), bool)
    for (index, share), claim in zip(shares.items(), _claims(chances, list(shares)), strict=True):
        wanted = max(1, round(share * len(chances))) if share else 0
        cut_offs[index] = _cut_off(claim[is_free], wanted)
        is_free &= claim < cut_offs[index]
    return cut_offs


def _cut_off(claims: Array, wanted: int) -> float:
    """Halfway between two claims, so that rounding moves no row; and as near to `wanted` rows as ties allow."""
    negated, counts = np.unique(-claims, return_counts=True)
    descending, rows_taken = -negated, np.r_[0, counts.cumsum()]
    values_taken = int(np.abs(rows_taken - wanted).argmin())
    if not values_taken:
        return NEVER
    if values_taken == len(descending):
        return 0.0
    return float(descending[values_taken - 1 : values_taken + 1].mean())
