"""Whether a night's quality really fell: by more than chance explains, and by enough to matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from pipelines.drift.counts import BEYOND_CHANCE
from pipelines.monitoring.results import Figures, NightFigures
from pipelines.registry.records import VersionSummary

EARLIER_NIGHTS = 28
DEVIATIONS, SMALLEST_AUROC_FALL, SMALLEST_RATIO = 2.6, 0.02, 1.5
ENOUGH_LABELS = 0.8  # of the usual share. The first labels to come are seldom like the rest
INTERVAL_WIDTH = 3.92  # of a 95% interval, in standard errors


@dataclass(frozen=True)
class _Ranking:
    auroc: float
    error: float


@dataclass(frozen=True)
class _Judged:
    night: NightFigures
    rows: Figures
    ranking: _Ranking | None  # none without enough of each class
    positives: float
    expected: float

    @property
    def log_ratio(self) -> float:
        return math.log((self.positives + 0.5) / (self.expected + 0.5))


def _judged(night: NightFigures) -> _Judged | None:
    """None without labels, or if its model had seen most of the rows."""
    rows = night.new_rows or night
    if not (rows.actual and rows.expected_on_labelled) or 2 * rows.rows_seen > rows.rows_labelled:
        return None
    auroc, ranking = rows.details.get("auroc"), None
    if auroc and auroc.value is not None and auroc.low is not None and auroc.high is not None:
        ranking = _Ranking(auroc.value, (auroc.high - auroc.low) / INTERVAL_WIDTH)
    return _Judged(night, rows, ranking, rows.actual.positives, rows.expected_on_labelled.positives)


def falls(nights: Sequence[NightFigures], versions: dict[str, VersionSummary]) -> dict[str, str | None]:
    """By date, for each night that can be judged."""
    found: dict[str, str | None] = {}
    before: list[_Judged] = []
    for one in filter(None, map(_judged, nights)):
        usual = [earlier for earlier in before[-EARLIER_NIGHTS:] if not found[earlier.night.date]]
        if usual and one.rows.share_labelled < ENOUGH_LABELS * median(earlier.rows.share_labelled for earlier in usual):
            continue
        rankings = [earlier.ranking for earlier in usual if earlier.ranking]
        ranking = (
            _against_nights(one, rankings) if rankings else _against_validation(one, versions.get(one.night.model))
        )
        of_its_model = [earlier for earlier in usual if earlier.night.model == one.night.model]
        words = "; ".join(filter(None, [ranking, _calibration(one, of_its_model or usual)]))
        found[one.night.date] = f"among the new rows, {words}" if words and one.night.new_rows else words or None
        before.append(one)
    return found


def _against_nights(one: _Judged, usual: list[_Ranking]) -> str | None:
    if not one.ranking:
        return None
    values = [earlier.auroc for earlier in usual]
    own_error = max(one.ranking.error, stdev(values) if len(values) > 2 else 0)
    usual_error = fmean(earlier.error for earlier in usual) / math.sqrt(len(usual))
    if not _has_fallen(one.ranking.auroc, median(values), math.hypot(own_error, usual_error)):
        return None
    ends = dict.fromkeys(f"{end:.3f}" for end in (min(values), max(values)))
    return f"AUROC {one.ranking.auroc:.3f}, usually {' to '.join(ends)}"


def _against_validation(one: _Judged, version: VersionSummary | None) -> str | None:
    if not (one.ranking and version and version.val_auroc and version.rows_val):
        return None
    error = one.ranking.error * math.sqrt(1 + one.rows.rows_labelled / version.rows_val)
    if one.rows.share_labelled < ENOUGH_LABELS or not _has_fallen(one.ranking.auroc, version.val_auroc, error):
        return None
    return f"AUROC {one.ranking.auroc:.3f}, against {version.val_auroc:.3f} in validation"


def _has_fallen(value: float, usual: float, error: float) -> bool:
    return usual - value > max(SMALLEST_AUROC_FALL, DEVIATIONS * error)


def _calibration(one: _Judged, usual: list[_Judged]) -> str | None:
    """A model may rank as well as ever, while its scores are half of what they should be."""
    if not usual:
        return None
    ratios = [earlier.log_ratio for earlier in usual]
    between_nights = BEYOND_CHANCE * stdev(ratios) if len(ratios) > 2 else 0
    if abs(one.log_ratio) - abs(median(ratios)) <= max(math.log(SMALLEST_RATIO), between_nights):
        return None
    # The root of a count has a spread of a half, if the rows of one video or customer count as one.
    independent = one.rows.groups_labelled / one.rows.rows_labelled
    found, predicted = independent * one.positives, independent * one.expected * math.exp(median(ratios))
    error = math.sqrt(1 + one.expected / max(1, sum(earlier.expected for earlier in usual))) / 2
    if max(found**0.5 - predicted**0.5, predicted**0.5 - (found + 1) ** 0.5) <= BEYOND_CHANCE * error:
        return None
    return f"{one.positives:,.0f} positives, where the scores expected {one.expected:,.0f}"
