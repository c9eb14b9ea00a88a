"""A night against the nights before it: its volume, its bands, and whether its rows are new."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import date

from heads.spec import HeadSpec
from pipelines.drift import counts
from pipelines.drift.counts import Range
from pipelines.drift.results import RECENT, Measure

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
class Tonight:
    model: str
    bands: Mapping[str, int]
    new_rows: int | None
    origins: Set[str]
    independent_share: float = 1.0  # of its rows, counting those of one video or customer as one

    @property
    def rows(self) -> int:
        return sum(self.bands.values())


@dataclass(frozen=True)
class RecentNights:
    tonight: date
    nights: Sequence[PastNight]  # oldest first

    def new_rows(self, rows_from: Sequence[tuple[set[str], int]]) -> int | None:
        """Given the origins and the size of each shard. None if no night's origins are known."""
        known = frozenset[str]().union(*(night.origins for night in self.nights))
        return sum(rows for origins, rows in rows_from if known.isdisjoint(origins)) if known else None

    def measures(self, spec: HeadSpec, night: Tonight) -> dict[str, Measure]:
        found = {}
        if usual := self._usual("volume", self.nights):
            found["volume"] = _volume("rows", night.rows, [one.rows for one in usual], night)
        if night.new_rows is not None:
            found |= self._new_rows(night, night.new_rows) if night.new_rows else self._repeated(night)
        own = [one for one in self.nights if one.model == night.model and one.rows]
        for band in counts.watched_bands(spec, own[-1].bands) if own else ():
            if usual := self._usual(f"{RECENT}band_{band}", own):
                found[f"{RECENT}band_{band}"] = _band(spec, band, night, usual)
        return found

    def _usual(self, measure: str, nights: Sequence[PastNight]) -> list[PastNight]:
        """A night that stood out counts only once that is the rule, or came on this weekday twice."""
        ordinary = [night for night in nights if measure not in night.drifted]
        if len(nights) >= WEEK and 2 * len(ordinary) < len(nights):
            return list(nights)
        weekdays = [night for night in nights if (self.tonight - night.date).days % WEEK == 0]
        is_weekly = sum(measure in night.drifted for night in weekdays) >= 2
        return [*ordinary, *weekdays] if is_weekly else ordinary

    def _new_rows(self, night: Tonight, new_rows: int) -> dict[str, Measure]:
        """For an input that grows, whose old rows would hide a thin night."""
        known = [one for one in self.nights if one.new_rows]
        usual = [one.new_rows or 0 for one in self._usual("new_rows", known)]
        grows = new_rows < night.rows or any(one.new_rows != one.rows for one in known)
        return {"new_rows": _volume("new rows", new_rows, usual, night)} if usual and grows else {}

    def _repeated(self, night: Tonight) -> dict[str, Measure]:
        if any(one.new_rows == 0 and "repeated" not in one.drifted for one in self.nights):
            return {}  # the user has accepted nights without new rows
        earlier = max(self.nights, key=lambda one: len(one.origins & night.origins))
        words = f"no row is new: they are those of {earlier.date} again"
        return {"repeated": Measure(distance=1, limit=0, words=words)}


def _ratio(usual_ratio: float, nights: int) -> float:
    return usual_ratio if nights >= ENOUGH_NIGHTS else 2 * usual_ratio


def _volume(what: str, rows: int, earlier: list[int], night: Tonight) -> Measure:
    usual = Range(min(earlier), max(earlier))
    margin = counts.BEYOND_CHANCE / (2 * night.independent_share) ** 0.5  # the root of a count has a steady spread
    by_chance = Range(max(0, usual.low**0.5 - margin) ** 2, (usual.high**0.5 + margin) ** 2)
    allowed = usual.widened(_ratio(VOLUME_RATIO, len(earlier))).around(by_chance)
    return counts.counted(f"{rows:,} {what}", rows, usual, allowed)


def _band(spec: HeadSpec, band: str, night: Tonight, earlier: list[PastNight]) -> Measure:
    """By its share, so that a larger night is not found out twice."""
    shares, count = [one.bands.get(band, 0) / one.rows for one in earlier], night.bands.get(band, 0)
    usual, sizes = Range(min(shares), max(shares)), (night.rows, sum(one.rows for one in earlier))
    independent, independent_before = (rows * night.independent_share for rows in sizes)
    allowed = usual.widened(_ratio(BAND_RATIO, len(earlier)))
    for share in (usual.low, usual.high):
        allowed = allowed.around(counts.by_chance(share, independent, independent_before, counts.BEYOND_CHANCE))
    words = counts.band_in_words(spec, band, count)
    return counts.counted(words, count, usual.times(night.rows), allowed.times(night.rows))
