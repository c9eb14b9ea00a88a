"""Figures for the danger head.

Anticipation is judged only on clips that end before the event, in true seconds, and an alarm must beat
the threshold strictly, so that neither seeing the crash nor a constant score earns anything.
The figures at the model's own cut-off are in `event_metrics`.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.danger.event_metrics import LEAD, AlertQuality, alert_metrics, is_calm
from heads.danger.labels import is_dangerous
from heads.danger.loss import HORIZON_SECONDS, NO_HAZARD
from heads.danger.published import TIMES_ASSUMED
from heads.danger.settings import DangerFitted, DangerOptions
from heads.metrics.bootstrap import Assessment, Chart, Guide, Metric, MetricOptions, Resamples
from heads.metrics.ranking import Ranking
from heads.rows import Array
from heads.rows.sequences import column_of
from heads.rows.targets import Targets
from heads.spec import BAND, Metrics

LEADS = (0.5, 1.0, 1.5)
LEAD_TOLERANCE = 0.25
LEAD_AT_RATE = "lead_time_at_false_alarm_rate"


class DangerMetrics(Metrics):
    options: DangerOptions
    fitted: DangerFitted

    gate = "average_precision"
    acted_on = ("event_recall", "false_alerts_per_hour")
    reads = (BAND, "frame_danger", "hazard", TIMES_ASSUMED)
    names = (
        "auroc",
        "average_precision",
        "frame_auroc",
        "frame_average_precision",
        "clip_error",
        "frame_error",
        "hazard_accuracy",
        "event_recall",
        "false_alerts_per_hour",
        "lead_time",
        "auroc_before_event",
        "average_precision_0.5s",
        "average_precision_1.0s",
        "average_precision_1.5s",
        "recall",
        LEAD_AT_RATE,
    )

    def in_context(self, scores: pa.Table, targets: Targets, groups: Array) -> pa.Table:
        videos = np.unique(groups, return_inverse=True)[1]
        for name, values in self._alert_quality(scores, targets, videos).by_row().items():
            scores = scores.append_column(name, [values])
        return scores

    def _alert_quality(self, scores: pa.Table, targets: Targets, videos: Array) -> AlertQuality:
        alerting = pc.equal(scores[BAND], "alert").to_numpy()
        return AlertQuality(scores["danger"].to_numpy(), alerting, targets, videos, self.options.cooldown)

    def assess(self, scores: pa.Table, targets: Targets, resamples: Resamples, options: MetricOptions) -> Assessment:
        valid = targets.frames["valid_frames"]
        clip = scores["danger"].to_numpy()
        clip_of_frame = np.repeat(np.arange(len(clip)), targets.lengths)[valid]
        has_own_label = ~targets["of_the_peak"][clip_of_frame]
        frame = column_of(scores, "frame_danger").flatten().drop_null().to_numpy()[has_own_label]
        frame_target, clip_of_frame = targets.frames["danger"][valid][has_own_label], clip_of_frame[has_own_label]
        clips = Ranking(clip, is_dangerous(targets), resamples)
        frames = Ranking(frame, frame_target >= 0.5, resamples, clip_of_frame)
        metrics = {
            "auroc": clips.auroc("AUROC per clip"),
            "average_precision": clips.average_precision("Average precision per clip"),
            "frame_auroc": frames.auroc("AUROC per frame"),
            "frame_average_precision": frames.average_precision("Average precision per frame"),
            "clip_error": _error("clip", clip, targets["clip_danger"], np.arange(len(clip)), resamples),
            "frame_error": _error("frame", frame, frame_target, clip_of_frame, resamples),
        }
        if TIMES_ASSUMED in scores.column_names and np.isfinite(targets["event"]).any():
            for name in ("frame_auroc", "frame_average_precision", "frame_error"):
                metrics[name] = Metric(metrics[name].title, undefined="the scores lack frame_time; add it to `keep`")
        if "hazard" in scores.column_names:
            metrics["hazard_accuracy"] = _hazard_accuracy(scores["hazard"].to_numpy(), targets["hazard"], resamples)
        of_ranking = partial(clips.charts, "danger", ("calm", "dangerous"))
        tta, calm = targets["last_tta"], is_calm(targets)
        if np.isnan(tta).all():
            return Assessment(metrics, of_ranking)
        alerts = self._alert_quality(scores, targets, resamples.group_of)
        metrics |= alert_metrics(scores if LEAD in scores.column_names else pa.table(alerts.by_row()), resamples)
        metrics["auroc_before_event"] = _auroc_before_event(clip, targets, resamples)
        metrics |= _precision_before_event(clip, tta, calm, resamples)
        metrics |= _alarms(clip, tta, calm, resamples, options.false_alarm_rate)

        def charts() -> list[Chart]:
            has_names = "video_id" in scores.column_names
            worst = alerts.worst(column_of(scores, "video_id"), self.fitted.alert_from) if has_names else []
            return [*of_ranking(), *_approach(clip, tta, targets["clip_danger"]), *alerts.curve(), *worst]

        return Assessment(metrics, charts)


def _error(unit: str, scores: Array, target: Array, rows: Array, resamples: Resamples) -> Metric:
    if not len(rows):
        return Metric(f"Mean absolute error per {unit}", undefined=f"no {unit} has a label of its own")
    model = resamples.mean(np.abs(scores - target), rows)
    constant = resamples.mean(np.abs(np.median(target) - target), rows)
    return Metric(f"Mean absolute error per {unit}", model, constant, higher_is_better=False)


def _hazard_accuracy(predicted: Array, hazard: Array, resamples: Resamples) -> Metric:
    rows = np.flatnonzero(hazard != NO_HAZARD)
    if not len(rows):
        return Metric("Hazard accuracy", undefined="no clip has a hazard label")
    commonest = np.bincount(hazard[rows]).argmax()
    model = resamples.mean(predicted[rows] == hazard[rows], rows)
    constant = resamples.mean(commonest == hazard[rows], rows)
    return Metric("Hazard accuracy", model, constant)


def _auroc_before_event(clip: Array, targets: Targets, resamples: Resamples) -> Metric:
    rows = np.flatnonzero((targets["last_tta"] > 0) & (targets["since_event"] > HORIZON_SECONDS))
    return Ranking(clip[rows], is_dangerous(targets)[rows], resamples, rows).auroc("AUROC before the event")


def _precision_before_event(clip: Array, tta: Array, calm: Array, resamples: Resamples) -> dict[str, Metric]:
    metrics = {}
    for lead in LEADS:
        at_lead = (tta >= lead - LEAD_TOLERANCE) & (tta < lead + LEAD_TOLERANCE)
        rows = np.flatnonzero(at_lead | calm)
        ranking = Ranking(clip[rows], at_lead[rows], resamples, rows)
        metrics[f"average_precision_{lead}s"] = ranking.average_precision(f"Average precision {lead} s before")
    return metrics


def _alarms(clip: Array, tta: Array, calm: Array, resamples: Resamples, rate: float) -> dict[str, Metric]:
    """Recall and lead time by video, at the threshold that `rate` of the videos exceed while they are calm."""

    def highest(values: Array, where: Array) -> Array:
        by_video = np.full(resamples.groups, -np.inf)
        np.maximum.at(by_video, resamples.group_of[where], values[where])
        return by_video

    recall_title = f"Recall at {rate:.0%} false alarms"
    lead_title = f"Lead time (s) at {rate:.0%} false alarms"
    before = (tta > 0) & (tta <= HORIZON_SECONDS)
    can_warn = np.isfinite(highest(clip, before))
    peaks = highest(clip, calm)
    peaks = np.sort(peaks[np.isfinite(peaks)])
    if not len(peaks) or not can_warn.any():
        why = f"needs both kinds; {len(peaks)} videos have a calm stretch, {can_warn.sum()} have clips before an event"
        return {"recall": Metric(recall_title, undefined=why), LEAD_AT_RATE: Metric(lead_title, undefined=why)}
    false_alarms_allowed = int(len(peaks) * rate)
    threshold = peaks[-1 - false_alarms_allowed]
    lead = highest(tta, before & (clip > threshold))
    warned = np.isfinite(lead)
    _, first_row = np.unique(resamples.group_of, return_index=True)
    recall = Metric(recall_title, resamples.mean(warned[can_warn], first_row[can_warn]), rate)
    if not warned.any():
        return {"recall": recall, LEAD_AT_RATE: Metric(lead_title, undefined="no event got a warning")}
    return {"recall": recall, LEAD_AT_RATE: Metric(lead_title, resamples.mean(lead[warned], first_row[warned]), 0.0)}


def _approach(clip: Array, tta: Array, target: Array) -> list[Chart]:
    near = (tta > -1) & (tta <= HORIZON_SECONDS + 1)
    if not near.any():
        return []
    seconds, step = np.unique((tta[near] * 4).round() / 4, return_inverse=True)
    clips_at_step = np.bincount(step)
    model = np.bincount(step, weights=clip[near]) / clips_at_step
    wanted = np.bincount(step, weights=target[near]) / clips_at_step
    series = {"model": (-seconds, model)}
    guide = Guide("target", -seconds, wanted)
    return [Chart("Danger as the event nears", "seconds from the event", "mean danger", series, guide)]
