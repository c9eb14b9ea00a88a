"""Counts that are judged by ratio: a band that goes from 1% to 3% of the rows triples somebody's work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from heads.spec import HeadSpec
from pipelines.drift.results import Measure
from pipelines.registry.model_history import Distribution

USUAL, BEYOND_CHANCE = 2.0, 3.3  # standard deviations
SMALLEST_RATIO = 2.0  # to the training rows' share. A large sample can prove a smaller one


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)

    def widened(self, ratio: float) -> "Range":
        return Range(self.low / ratio, self.high * ratio)

    def around(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def __str__(self) -> str:
        low, high = round(self.low), round(self.high)
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def counted(words: str, found: int, usual: Range, allowed: Range) -> Measure:
    """How many times above the usual range, or below it. One is added to each count, so that none is zero."""
    if found < usual.low:
        distance, limit = (usual.low + 1) / (found + 1), (usual.low + 1) / (allowed.low + 1)
    else:
        distance, limit = max(1, (found + 1) / (usual.high + 1)), (allowed.high + 1) / (usual.high + 1)
    return Measure(distance=distance, limit=limit, words=f"{words}, usually {usual}")


def by_chance(share: float, rows: float, reference_rows: float, deviations: float) -> Range:
    """The shares of so many independent `rows` that chance allows. The square root's arcsine has a steady spread."""

    def angle(of_share: float) -> float:
        return math.asin(math.sqrt(min(1, max(0, of_share))))

    spread = deviations / 2 * math.sqrt(1 / rows + 1 / reference_rows)
    low = math.sin(max(0, angle(share) - spread)) ** 2 - 1 / rows  # counts are whole, which matters for small ones
    high = math.sin(min(math.pi / 2, angle(share + 1 / reference_rows) + spread)) ** 2
    return Range(max(0, low), high)


def watched_bands(spec: HeadSpec, shares: Mapping[str, float]) -> list[str]:
    """The headline band, and then all but the commonest, which only mirrors the others."""
    commonest = max(shares, key=lambda band: shares[band], default=None)
    others = [band for band in reversed(spec.band_classes()) if band != commonest]
    return list(dict.fromkeys([spec.headline_band(), *others]))


def band_in_words(spec: HeadSpec, band: str, count: int) -> str:
    return f"flagged {count:,}" if band == spec.headline_band() else f"{count:,} in the {band} band"


def against_training(
    spec: HeadSpec, stored: Distribution, bands: Mapping[str, int], independent_share: float
) -> dict[str, Measure]:
    total, shares, measures = sum(bands.values()), stored.shares or {}, {}
    for band in watched_bands(spec, shares):
        share, count = shares.get(band, 0), bands.get(band, 0)
        usual, possible = (
            by_chance(share, total * independent_share, stored.rows, deviations)
            for deviations in (USUAL, BEYOND_CHANCE)
        )
        allowed = possible.around(Range(share, share).widened(SMALLEST_RATIO))
        measure = counted(band_in_words(spec, band, count), count, usual.times(total), allowed.times(total))
        measures[f"band_{band}"] = measure.updated(words=f"{measure.words} on rows like the training rows")
    return measures
