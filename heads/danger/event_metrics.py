"""What a fleet would get from the alerts: events caught, how early, and false alerts an hour."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa

from heads.alerts import Alerts
from heads.danger.events import DIGITS, HAIR
from heads.danger.loss import HORIZON_SECONDS
from heads.metrics.bootstrap import Chart, Guide, Metric, Resamples, ratio
from heads.rows import Array
from heads.rows.ragged import positions, sort_keys
from heads.rows.targets import Targets

HOUR = 3600
CURVE_POINTS = 25  # from the events' scores, and as many from the calm ones
WORST_SHOWN, SECONDS_SHOWN = 3, 15
LEAD = "event_lead"  # minus infinity for an event that was missed, and NaN for a row that stands for none
BEGINS_FALSE_ALERT, CALM_HOURS = "begins_false_alert", "calm_hours"


def is_calm(targets: Targets) -> Array:
    """No event is under way, or within the horizon on either side."""
    calm: Array = (targets["last_tta"] > HORIZON_SECONDS) & (targets["since_event"] > HORIZON_SECONDS)
    return calm


@dataclass(frozen=True)
class _Events:
    """Pairs of an event and a row that is within the horizon of its start."""

    rows: Array
    event_of: Array
    leads: Array  # seconds from the row to the start
    nearest_row: Array  # for each event

    def highest(self, values: Array) -> Array:
        """For each event, of `values` for each pair."""
        highest = np.full(len(self.nearest_row), -np.inf)
        np.maximum.at(highest, self.event_of, values)
        return highest

    def peak(self, of_rows: Array) -> Array:
        return self.highest(of_rows[self.rows].astype(float))


class AlertQuality:
    """`videos` are numbered from 0."""

    def __init__(self, scores: Array, alerting: Array, targets: Targets, videos: Array, cooldown: float) -> None:
        self._scores, self._alerting, self._targets = scores, alerting, targets
        self._videos, self._times, self._cooldown = videos, targets["time"], cooldown
        self._is_timed = np.isfinite(self._times)
        self._calm = is_calm(targets) & self._is_timed

    @cached_property
    def _in_order(self) -> Array:
        """The rows that have a time, by video and time."""
        timed = np.flatnonzero(self._is_timed)
        order: Array = timed[np.lexsort((self._times[timed], self._videos[timed]))]
        return order

    @cached_property
    def _events(self) -> _Events:
        to_event, starts = self._targets["to_event"], self._targets["event"]
        near = np.flatnonzero(np.abs(to_event) <= HORIZON_SECONDS)
        near = near[np.abs(to_event[near]).argsort(kind="stable")]
        keys = np.stack([self._videos[near], starts[near]], axis=1)
        _, firsts, event_of = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        nearest_row, by_tta = near[firsts], ~np.isfinite(starts[near])

        timed = np.flatnonzero(np.isfinite(starts[nearest_row]))  # a row may be near several of these
        videos, times, reach = self._videos[nearest_row[timed]], starts[nearest_row[timed]], HORIZON_SECONDS + HAIR
        places = sort_keys(self._videos[self._in_order], self._times[self._in_order])
        first = places.searchsorted(sort_keys(videos, times - reach))
        counts = places.searchsorted(sort_keys(videos, times + reach)) - first
        rows = self._in_order[positions(first, counts)]
        leads = (np.repeat(times, counts) - self._times[rows]).round(DIGITS)
        return _Events(
            rows=np.concatenate([near[by_tta], rows]),
            event_of=np.concatenate([event_of[by_tta], np.repeat(timed, counts)]),
            leads=np.concatenate([to_event[near[by_tta]], leads]),
            nearest_row=nearest_row,
        )

    @cached_property
    def _calm_hours(self) -> Array:
        """A row stands for the time since the one before; after a break in the recording, for the usual time."""
        order = self._in_order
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

    @cached_property
    def _own_false_alerts(self) -> Alerts:
        return self._false_alerts(self._alerting)

    def by_row(self) -> dict[str, Array]:
        """Found on whole videos, so that any slice of the rows can be summed. An event goes to its nearest row."""
        events, leads, false = self._events, np.full(len(self._scores), np.nan), np.zeros(len(self._scores), bool)
        leads[events.nearest_row] = events.highest(np.where(self._alerting[events.rows], events.leads, -np.inf))
        false[self._own_false_alerts.first] = True
        return {LEAD: leads, BEGINS_FALSE_ALERT: false, CALM_HOURS: self._calm_hours}

    def curve(self) -> list[Chart]:
        hours, peaks = self._calm_hours.sum(), self._events.peak(self._scores)
        if not (hours and len(peaks)):
            return []
        top_heavy = 1 - np.geomspace(1, 1 / self._calm.sum(), CURVE_POINTS)
        of_calm = np.quantile(self._scores[self._calm], top_heavy, method="higher")
        of_events = np.quantile(peaks, np.linspace(0, 1, CURVE_POINTS), method="lower")
        cut_offs = np.unique([*of_calm, *of_events, np.inf])[::-1]
        counts = np.array([len(self._false_alerts(self._scores >= cut_off).first) for cut_off in cut_offs])
        # Under a low cut-off alerts run together, which must not pass for having fewer.
        rates, recalls = np.maximum.accumulate(counts) / hours, (peaks >= cut_offs[:, None]).mean(1)
        own_rate = len(self._own_false_alerts.first) / hours
        own_recall = self._events.peak(self._alerting).mean()
        series = {"any cut-off": (rates, recalls), "its own": (np.array([own_rate]), np.array([own_recall]))}
        return [Chart("Events caught against false alerts", "false alerts an hour", "share of events", series)]

    def worst(self, names: pa.Array, cut_off: float) -> list[Chart]:
        """The risk curves of the events that were missed by most, and of the highest false alerts."""
        events, charts = self._events, []
        is_missed = (events.peak(self._alerting) == 0) & self._is_timed[events.nearest_row]
        missed = events.nearest_row[is_missed][events.peak(self._scores)[is_missed].argsort(kind="stable")]
        for row in missed[:WORST_SHOWN]:
            start = self._times[row] + self._targets["to_event"][row]
            charts.append(self._risk_curve(f"Missed: video {names[row]} at {start:.1f} s", row, start, cut_off))
        peaks = self._own_false_alerts.peak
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


def alert_metrics(rows: pa.Table, resamples: Resamples) -> dict[str, Metric]:
    """From the columns of `AlertQuality.by_row`."""

    def videos_of(some: Array) -> int:
        return len(np.unique(resamples.group_of[some]))

    leads, hours = rows[LEAD].to_numpy(), rows[CALM_HOURS].to_numpy()
    events, caught, missed = (np.flatnonzero(some) for some in (~np.isnan(leads), np.isfinite(leads), np.isinf(leads)))
    recall = Metric(f"Events caught, of {len(events):,}", undefined="no clip is near an event")
    if len(events):
        shares = resamples.mean(np.isfinite(leads[events]), events)
        recall = Metric(recall.title, shares, 0.0, rests_on=min(videos_of(caught), videos_of(missed)))
    lead_time = Metric("Lead time (s) of those caught", undefined="no event was caught")
    if len(caught):
        lead_time = Metric(lead_time.title, resamples.mean(leads[caught], caught), 0.0, rests_on=videos_of(caught))
    false_alerts = Metric("False alerts an hour", undefined="needs calm stretches, with video_id and frame_time")
    if hours.any():
        begins = rows[BEGINS_FALSE_ALERT].to_numpy()
        title = f"{false_alerts.title}, from {timedelta(seconds=round(hours.sum() * HOUR))} of calm"
        rates = ratio(resamples.total(begins), resamples.total(hours))
        false_alerts = Metric(title, rates, higher_is_better=False, rests_on=videos_of(begins))
    return {"event_recall": recall, "false_alerts_per_hour": false_alerts, "lead_time": lead_time}
