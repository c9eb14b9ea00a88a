"""`monitor`: each published night against the labels that have come so far."""

from datetime import date
from functools import partial

import numpy as np

from heads.metrics.bootstrap import MetricOptions
from heads.rows import Array
from heads.rows.sequences import value_counts
from heads.spec import BAND
from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.base.progress import progress, warn
from pipelines.base.settings import CONFIDENCE
from pipelines.evaluation.driver import figures
from pipelines.evaluation.held_out import Judged
from pipelines.evaluation.published import LabelledNight, Published
from pipelines.monitoring.falls import falls
from pipelines.monitoring.outcomes import outcome
from pipelines.monitoring.page import monitor_page
from pipelines.monitoring.results import Figures, MonitorResult, NightFigures
from pipelines.promotion import shadow
from pipelines.quality.bands import is_flagged
from pipelines.scoring.nights import PublishedNight

RECENT = 3  # of the nights that can be judged. Labels for several may come at once


def monitor(
    published: Published, place: object, confidence: float = CONFIDENCE, due: date | None = None
) -> MonitorResult:
    """`due` is the night that should be the latest."""
    session, name = published.session, published.version.name
    with session.tracker.run("monitor", name) as run:
        run.log_params({"model_name": name, "scores": place, "labels": published.labels and published.labels.file})
        nights, recomputed = _nights(published)
        if not nights:
            raise DataError(f"Every night in {place} is empty.", "Their rows have been forgotten.")
        if published.labels and not due and not any(night.rows_labelled for night in nights):
            warn(f"{published.labels.file} labels none of the published rows yet")
        versions = {str(version): version.summary for version in session.registry.versions(name)}
        fallen = falls(nights, versions)
        file = session.workspace.report(f"{name}-monitor", digest(str(place)))
        result = MonitorResult(
            scores=str(place),
            model_name=name,
            run_id=run.id,
            report=str(file),
            nights=[night.updated(fall=fallen.get(night.date)) for night in nights],
            nights_recomputed=recomputed,
            falls=[f"{night}: {fall}" for night, fall in list(fallen.items())[-RECENT:] if fall],
            shadows=shadow.standings(published, published.version, confidence),
        )
        page = monitor_page(result, published.spec, session.registry.moves(name), due)
        file.write(page.encode())
        run.log_text("monitor.html", page)
        run.log_tags({"riskheads.fell": str(bool(result.falls))})
        if labelled := [night for night in nights if night.metrics]:
            run.log_metrics(labelled[-1].metrics | {"rows_labelled": labelled[-1].rows_labelled})
    return result


def _nights(published: Published) -> tuple[list[NightFigures], int]:
    """Those with rows, and how many had to be worked out."""
    nights, recomputed = [], []

    def work_out(night: PublishedNight, before: PublishedNight | None) -> list[NightFigures]:
        recomputed.append(night)
        return [_of_a_night(published, night, before)] if len(published.opened(night).scores) else []

    with progress(f"Monitoring {published.version.name}") as update:
        for index, night in enumerate(published.nights):
            record = night.folder(published.session.workspace).record()
            before = published.nights[index - 1] if index and record and record.has_old_rows else None
            inputs, work = (
                (published.labels_digest(night), before and before.fingerprint),
                partial(work_out, night, before),
            )
            for found in published.remembered(night, "figures", list[NightFigures], inputs, work):
                nights.append(found.updated(drift=record.drift if record and record.model == found.model else None))
            update((index + 1) / len(published.nights), "")
    return nights, len(recomputed)


def _of_a_night(published: Published, night: PublishedNight, before: PublishedNight | None) -> NightFigures:
    opened, version = published.opened(night), published.version_of(night)
    every_row = np.ones(len(opened.scores), bool)
    is_seen = opened.seen_by(version) if opened.labelled else ~every_row
    is_new = opened.not_in(before) if before else every_row
    return NightFigures(
        date=night.date.isoformat(),
        model_name=version.name,
        model_version=version.number,
        **_figures(opened, every_row, is_seen).to_dict(),
        new_rows=_figures(opened, is_new, is_seen) if is_new.any() and not is_new.all() else None,
    )


def _figures(night: LabelledNight, wanted: Array, is_seen: Array) -> Figures:
    """`wanted` and `is_seen` flag its rows."""
    spec, scores, labelled = night.spec, night.scores.filter(wanted), night.labelled
    values, flagged = scores[spec.bands.score_column].to_numpy(), is_flagged(spec, scores)
    unlabelled = Figures(
        rows=len(scores),
        bands=value_counts(scores[BAND]),
        flagged=int(flagged.sum()),
        expected=outcome(values, flagged, values),
        rows_labelled=0,
        groups_labelled=0,
        rows_seen=0,
        metrics={},
        details={},
        expected_on_labelled=None,
        actual=None,
    )
    if not labelled or not len(own := np.flatnonzero(wanted[labelled.positions])):
        return unlabelled
    positions = labelled.positions[own]
    rows = Judged.of(spec, night.scores.take(positions), labelled.targets.take(own), labelled.groups[own])
    found = figures(spec, rows, rows.assess(spec, MetricOptions()))
    values, flagged = rows.scores[spec.bands.score_column].to_numpy(), is_flagged(spec, rows.scores)
    return unlabelled.updated(
        rows_labelled=len(own),
        groups_labelled=found.groups,
        rows_seen=int(is_seen[positions].sum()),
        metrics=found.metrics,
        details=found.details,
        expected_on_labelled=outcome(values, flagged, values),
        actual=outcome(values, flagged, spec.labels.is_positive(rows.targets)),
    )
