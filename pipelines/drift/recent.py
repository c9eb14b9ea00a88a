"""A night against the nights before it: its volume, its bands, and whether its rows are new."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from heads.spec import HeadSpec
from pipelines.drift import counts
from pipelines.drift.counts import Range
from pipelines.drift.results import Measure

NIGHTS = 14
ENOUGH_NIGHTS = 3  # with fewer, limits are twice as wide
VOLUME_RATIO, BAND_RATIO = 2.0, 1.5
WEEK = 7


@dataclass(frozen=True)
class PastNight:
    date: date
    model: str
    rows: int
    new_rows: int | None  # unknown for a first night
    bands: Mapping[str, int]
    drifted: Collection[str]  # the measures that it failed, unless that was accepted
    origins: frozenset[str]


@dataclass(frozen=True)
class RecentNights:
    tonight: date
    nights: Sequence[PastNight]  # oldest first

    def new_rows(self, rows_from: Sequence[tuple[set[str], int]]) -> int | None:
        """Given the origins and the size of each shard. None if no night's origins are known."""
        known = frozenset[str]().union(*(night.origins for night in self.nights))
        return sum(rows for origins, rows in rows_from if known.isdisjoint(origins)) if known else None

    def measures(
        self, spec: HeadSpec, model: str, bands: Mapping[str, int], new_rows: int | None, origins: set[str]
    ) -> dict[str, Measure]:
        rows, found = sum(bands.values()), {}
        if usual := self._usual("volume", self.nights):
            found["volume"] = _volume(f"{rows:,} rows", rows, [night.rows for night in usual])
        if new_rows is not None:
            found |= self._newness(rows, new_rows, origins)
        own = [night for night in self.nights if night.model == model and night.rows]
        for band in counts.watched_bands(spec, own[-1].bands) if own else ():
            if usual := self._usual(f"recent_band_{band}", own):
                found[f"recent_band_{band}"] = _band(spec, band, bands.get(band, 0), rows, usual)
        return found

    def _usual(self, measure: str, nights: Sequence[PastNight]) -> list[PastNight]:
        """A night that stood out counts only once that is the rule, or came on this weekday twice."""
        ordinary = [night for night in nights if measure not in night.drifted]
        if len(nights) >= WEEK and 2 * len(ordinary) < len(nights):
            return list(nights)
        weekdays = [night for night in nights if (self.tonight - night.date).days % WEEK == 0]
        is_weekly = sum(measure in night.drifted for night in weekdays) >= 2
        return [*ordinary, *weekdays] if is_weekly else ordinary

    def _newness(self, rows: int, new_rows: int, origins: set[str]) -> dict[str, Measure]:
        known = [night for night in self.nights if night.new_rows is not None]
        if new_rows:
            usual = [night.new_rows or 0 for night in self._usual("new_rows", known) if "repeated" not in night.drifted]
            grows = new_rows < rows or any(night.new_rows != night.rows for night in known)
            return {"new_rows": _volume(f"{new_rows:,} new rows", new_rows, usual)} if usual and grows else {}
        if any(night.new_rows == 0 and "repeated" not in night.drifted for night in known):
            return {}  # the user has accepted nights without new rows
        earlier = max(self.nights, key=lambda night: len(night.origins & origins))
        words = f"no row is new: they are those of {earlier.date} again"
        return {"repeated": Measure(distance=1, limit=0, words=words)}


def _ratio(usual_ratio: float, nights: int) -> float:
    return usual_ratio if nights >= ENOUGH_NIGHTS else 2 * usual_ratio


def _volume(words: str, rows: int, earlier: list[int]) -> Measure:
    usual, margin = Range(min(earlier), max(earlier)), counts.BEYOND_CHANCE
    by_chance = Range(max(0, usual.low - margin * (2 * usual.low) ** 0.5), (usual.high**0.5 + margin) ** 2)
    return counts.counted(words, rows, usual, usual.widened(_ratio(VOLUME_RATIO, len(earlier))).around(by_chance))


def _band(spec: HeadSpec, band: str, count: int, rows: int, nights: list[PastNight]) -> Measure:
    """By its share, so that a larger night is not found out twice."""
    shares = [night.bands.get(band, 0) / night.rows for night in nights]
    usual, earlier_rows = Range(min(shares), max(shares)), sum(night.rows for night in nights)
    allowed = usual.widened(_ratio(BAND_RATIO, len(nights)))
    for share in (usual.low, usual.high):
        allowed = allowed.around(counts.by_chance(share, rows, earlier_rows, counts.BEYOND_CHANCE))
    return counts.counted(counts.band_in_words(spec, band, count), count, usual.times(rows), allowed.times(rows))
