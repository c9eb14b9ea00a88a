"""What a fleet would get from the alerts: events caught, how early, and false alerts an hour."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa

from heads.alerts import Alerts
from heads.danger.loss import HORIZON_SECONDS
from heads.metrics.bootstrap import Chart, Guide, Metric, Resamples, ratio
from heads.rows import Array
from heads.rows.targets import Targets

HOUR = 3600
CURVE_POINTS = 25  # from the events' scores, and as many from the calm ones
WORST_SHOWN, SECONDS_SHOWN = 3, 15


def is_calm(targets: Targets) -> Array:
    """No event is under way, or within the horizon on either side."""
    calm: Array = (targets["last_tta"] > HORIZON_SECONDS) & (targets["since_event"] > HORIZON_SECONDS)
    return calm


@dataclass(frozen=True)
class _Events:
    rows: Array  # those within the horizon of an event's start
    event_of: Array  # for each of them
    a_row: Array  # for each event

    def highest(self, values: Array) -> Array:
        """For each event, of `values` for every row."""
        highest = np.full(len(self.a_row), -np.inf)
        np.maximum.at(highest, self.event_of, values[self.rows])
        return highest


class AlertQuality:
    def __init__(self, scores: Array, alerting: Array, targets: Targets, resamples: Resamples, cooldown: float) -> None:
        self._scores, self._alerting, self._targets, self._resamples = scores, alerting, targets, resamples
        self._videos, self._times, self._cooldown = resamples.group_of, targets["time"], cooldown
        self._is_timed = np.isfinite(self._times)
        self._calm = is_calm(targets) & self._is_timed

    @cached_property
    def _events(self) -> _Events:
        rows = np.flatnonzero(np.abs(self._targets["to_event"]) <= HORIZON_SECONDS)
        keys = np.stack([self._videos[rows], self._targets["event"][rows]], axis=1)
        _, firsts, event_of = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return _Events(rows, event_of, rows[firsts])

    @cached_property
    def _calm_hours(self) -> Array:
        """A row stands for the time since the one before; after a break in the recording, for the usual time."""
        timed = np.flatnonzero(self._is_timed)
        order = timed[np.lexsort((self._times[timed], self._videos[timed]))]
        gaps, follows = np.diff(self._times[order], prepend=0), np.diff(self._videos[order], prepend=-1) == 0
        usual = np.median(gaps[follows & (gaps > 0)]) if (follows & (gaps > 0)).any() else 0
        hours = np.zeros(len(self._times))
        hours[order] = np.where(follows & (gaps <= max(HORIZON_SECONDS, 2 * usual)), gaps, usual) / HOUR
        return np.where(self._calm, hours, 0)

    def _false_alerts(self, alerting: Array) -> Alerts:
        """Those that begin in a calm stretch."""
        rows = np.flatnonzero(alerting & self._is_timed)
        alerts = Alerts.of(self._videos[rows], self._times[rows], self._scores[rows], self._cooldown)
        false = self._calm[rows[alerts.first]]
        return Alerts(rows[alerts.first[false]], rows[alerts.last[false]], rows[alerts.peak[false]])

    def metrics(self) -> dict[str, Metric]:
        events, resamples = self._events, self._resamples
        lead = events.highest(np.where(self._alerting, self._targets["to_event"], -np.inf))
        caught = np.isfinite(lead)
        recall_title, lead_title = f"Events caught, of {len(lead):,}", "Lead time (s) of those caught"
        recall = Metric(recall_title, undefined=f"no clip is within {HORIZON_SECONDS:g} s of an event")
        lead_time = Metric(lead_title, undefined="no event was caught")
        if len(lead):
            rarer = min(self._videos_of(events.a_row[caught]), self._videos_of(events.a_row[~caught]))
            recall = Metric(recall_title, resamples.mean(caught, events.a_row), 0.0, rests_on=rarer)
        if caught.any():
            rows = events.a_row[caught]
            lead_time = Metric(lead_title, resamples.mean(lead[caught], rows), 0.0, rests_on=self._videos_of(rows))
        return {"event_recall": recall, "false_alerts_per_hour": self._false_alert_rate(), "lead_time": lead_time}

    def _videos_of(self, rows: Array) -> int:
        return len(np.unique(self._videos[rows]))

    def _false_alert_rate(self) -> Metric:
        hours = self._calm_hours
        if not hours.any():
            why = "needs calm stretches of videos, with video_id and frame_time"
            return Metric("False alerts an hour", undefined=why, higher_is_better=False)
        firsts = self._false_alerts(self._alerting).first
        rates = ratio(self._resamples.total(np.ones(len(firsts)), firsts), self._resamples.total(hours))
        title = f"False alerts an hour, from {timedelta(seconds=round(hours.sum() * HOUR))} of calm"
        return Metric(title, rates, higher_is_better=False, rests_on=self._videos_of(firsts))

    def curve(self) -> list[Chart]:
        hours, peaks = self._calm_hours.sum(), self._events.highest(self._scores)
        if not (hours and len(peaks)):
            return []
        top_heavy = 1 - np.geomspace(1, 1 / self._calm.sum(), CURVE_POINTS)
        of_calm = np.quantile(self._scores[self._calm], top_heavy, method="higher")
        of_events = np.quantile(peaks, np.linspace(0, 1, CURVE_POINTS), method="lower")
        cut_offs = np.unique([*of_calm, *of_events, np.inf])[::-1]
        counts = np.array([len(self._false_alerts(self._scores >= cut_off).first) for cut_off in cut_offs])
        # Under a low cut-off alerts run together, which must not pass for having fewer.
        rates, recalls = np.maximum.accumulate(counts) / hours, (peaks >= cut_offs[:, None]).mean(1)
        own_rate = len(self._false_alerts(self._alerting).first) / hours
        own_recall = self._events.highest(self._alerting.astype(float)).mean()
        series = {"any cut-off": (rates, recalls), "its own": (np.array([own_rate]), np.array([own_recall]))}
        return [Chart("Events caught against false alerts", "false alerts an hour", "share of events", series)]

    def worst(self, names: pa.Array, cut_off: float) -> list[Chart]:
        """The risk curves of the events that were missed by most, and of the highest false alerts."""
        events, charts = self._events, []
        is_missed = (events.highest(self._alerting.astype(float)) == 0) & self._is_timed[events.a_row]
        missed = events.a_row[is_missed][events.highest(self._scores)[is_missed].argsort(kind="stable")]
        for row in missed[:WORST_SHOWN]:
            start = self._times[row] + self._targets["to_event"][row]
            charts.append(self._risk_curve(f"Missed: video {names[row]} at {start:.1f} s", row, start, cut_off))
        peaks = self._false_alerts(self._alerting).peak
        for row in peaks[(-self._scores[peaks]).argsort(kind="stable")][:WORST_SHOWN]:
            time = self._times[row]
            charts.append(self._risk_curve(f"False alert: video {names[row]} at {time:.1f} s", row, time, cut_off))
        return charts

    def _risk_curve(self, title: str, row: int, around: float, cut_off: float) -> Chart:
        rows = np.flatnonzero((self._videos == self._videos[row]) & (np.abs(self._times - around) <= SECONDS_SHOWN))
        rows = rows[self._times[rows].argsort()]
        times = self._times[rows]
        series = {"model": (times, self._scores[rows]), "alert from": (times[[0, -1]], np.full(2, cut_off))}
        return Chart(title, "seconds", "danger", series, Guide("target", times, self._targets["clip_danger"][rows]))
