"""Whether a night's quality really fell: by more than chance explains, and by enough to matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from pipelines.drift.counts import BEYOND_CHANCE
from pipelines.monitoring.results import NightFigures
from pipelines.registry.records import VersionSummary

EARLIER_NIGHTS = 28
DEVIATIONS, SMALLEST_AUROC_FALL, SMALLEST_RATIO = 2.6, 0.02, 1.5
ENOUGH_LABELS = 0.8  # of the usual share. The first labels to come are seldom like the rest
INTERVAL_WIDTH = 3.92  # of a 95% interval, in standard errors


@dataclass(frozen=True)
class _Judged:
    night: NightFigures
    auroc: float
    error: float
    positives: float
    expected: float


def _judged(night: NightFigures) -> _Judged | None:
    """None if it has too few labels for an interval, or if its model had seen most of its rows."""
    auroc, actual, expected = night.details.get("auroc"), night.actual, night.expected_on_labelled
    if not (auroc and actual and expected) or auroc.value is None or auroc.low is None or auroc.high is None:
        return None
    if 2 * night.rows_seen > night.rows_labelled:
        return None
    return _Judged(night, auroc.value, (auroc.high - auroc.low) / INTERVAL_WIDTH, actual.positives, expected.positives)


def falls(nights: Sequence[NightFigures], versions: dict[str, VersionSummary]) -> dict[str, str | None]:
    """By date, for each night that can be judged."""
    found: dict[str, str | None] = {}
    before: list[_Judged] = []
    for one in filter(None, map(_judged, nights)):
        usual = [earlier for earlier in before[-EARLIER_NIGHTS:] if not found[earlier.night.date]]
        usual_share = median(earlier.night.share_labelled for earlier in usual) if usual else 0
        if one.night.share_labelled < ENOUGH_LABELS * usual_share:
            continue
        of_its_model = [earlier for earlier in usual if earlier.night.model == one.night.model]
        ranking = _against_nights(one, usual) if usual else _against_validation(one, versions.get(one.night.model))
        found[one.night.date] = "; ".join(filter(None, [ranking, _calibration(one, of_its_model)])) or None
        before.append(one)
    return found


def _against_nights(one: _Judged, usual: list[_Judged]) -> str | None:
    values = [earlier.auroc for earlier in usual]
    own_error = max(one.error, stdev(values) if len(values) > 2 else 0)
    usual_error = fmean(earlier.error for earlier in usual) / math.sqrt(len(usual))
    if not _has_fallen(one.auroc, median(values), math.hypot(own_error, usual_error)):
        return None
    ends = dict.fromkeys(f"{end:.3f}" for end in (min(values), max(values)))
    return f"AUROC {one.auroc:.3f}, usually {' to '.join(ends)}"


def _against_validation(one: _Judged, version: VersionSummary | None) -> str | None:
    if not (version and version.val_auroc and version.rows_val) or one.night.share_labelled < ENOUGH_LABELS:
        return None
    error = one.error * math.sqrt(1 + one.night.rows_labelled / version.rows_val)
    has_fallen = _has_fallen(one.auroc, version.val_auroc, error)
    return f"AUROC {one.auroc:.3f}, against {version.val_auroc:.3f} in validation" if has_fallen else None


def _has_fallen(value: float, usual: float, error: float) -> bool:
    return usual - value > max(SMALLEST_AUROC_FALL, DEVIATIONS * error)


def _calibration(one: _Judged, usual: list[_Judged]) -> str | None:
    """A model may rank as well as ever, while its scores are half of what they should be."""
    if not usual or not min(judged.expected for judged in (one, *usual)):
        return None
    ratios = [math.log(earlier.positives / earlier.expected) for earlier in usual]
    ratio, usual_ratio = math.log(one.positives / one.expected), median(ratios)
    by_chance = math.sqrt(1 / one.positives + 1 / sum(earlier.positives for earlier in usual))
    error = max(by_chance, stdev(ratios) if len(ratios) > 2 else 0)
    if abs(ratio) - abs(usual_ratio) <= max(math.log(SMALLEST_RATIO), BEYOND_CHANCE * error):
        return None
    return f"{one.positives:,.0f} positives, where the scores expected {one.expected:,.0f}"
