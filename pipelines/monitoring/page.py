"""The monitor's page: what needs attention, and then each figure over time."""

from collections.abc import Sequence
from datetime import date
from itertools import pairwise

from heads.spec import HeadSpec
from pipelines.drift.counts import watched_bands
from pipelines.monitoring.results import MonitorResult, NightFigures
from pipelines.promotion.results import move_in_words
from pipelines.registry.records import Move
from pipelines.reports.pages import render
from pipelines.reports.timeline import Series, Timeline, timeline_picture

NIGHTS_DRAWN, BANDS_DRAWN, USUAL_NIGHTS = 90, 4, 14
Nights = Sequence[NightFigures]


def monitor_page(result: MonitorResult, spec: HeadSpec, moves: list[Move], due: date | None) -> str:
    nights = result.nights[-NIGHTS_DRAWN:]
    days = [date.fromisoformat(night.date) for night in nights]
    changes = {
        date.fromisoformat(night.date): f"v{night.model_version}"
        for before, night in pairwise(nights)
        if before.model != night.model
    }
    sections = {"Quality": _quality(spec, nights), "Volume and bands": _volume(spec, nights)}
    last, ordinary = nights[-1], [night for night in nights[-1 - USUAL_NIGHTS : -1] if not night.has_drifted]
    return render(
        "monitoring/page.html",
        r=result,
        band=spec.headline_band(),
        attention=_attention(result, due),
        last=last,
        usual_rows=[night.rows for night in ordinary],
        usual_flagged=[
            round(last.rows * night.flagged / night.rows) for night in ordinary if night.model == last.model
        ],
        judged=next((night for night in reversed(nights) if night.metrics.get("auroc") is not None), None),
        sections={
            title: {chart.title: timeline_picture(chart, days, changes) for chart in charts}
            for title, charts in sections.items()
        },
        moves=[move_in_words(move) for move in reversed(moves)],
    )


def _attention(result: MonitorResult, due: date | None) -> list[str]:
    last, items = result.nights[-1], []
    if due and last.date < due.isoformat():
        items.append(f"Nothing was published for {due}. That night's summary says why.")
    if last.drift and last.has_drifted:
        items += [f"Drift on {last.date}: {words}." for words in last.drift.findings or last.drift.drifted]
    return [*items, *(f"Quality fell on {fall}." for fall in reversed(result.falls))]


def _quality(spec: HeadSpec, nights: Nights) -> list[Timeline]:
    fell, band = [index for index, night in enumerate(nights) if night.fall], spec.headline_band()
    auroc = [_metric(nights, "auroc"), _expected(nights, "auroc")]
    expected_share = [(night.expected_on_labelled or night.expected).share for night in nights]
    true_share = [night.actual.share if night.actual else None for night in nights]
    positives = [Series("true", true_share), Series("expected", expected_share, is_estimate=True)]
    charts = [
        Timeline("AUROC", auroc, fell, from_zero=False),
        Timeline(f"Share of rows that are {spec.labels.positive_class()}", positives, fell, as_percent=True),
    ]
    for figure in ("precision", "recall"):
        true = Series("true", [getattr(night.actual, figure) if night.actual else None for night in nights])
        charts.append(
            Timeline(f"{figure.title()} of the {band} band", [true, _expected(nights, figure)], as_percent=True)
        )
    for name in dict.fromkeys([spec.metrics.gate, "average_precision", *spec.metrics.acted_on]):
        titles = [night.details[name].title for night in nights if night.metrics.get(name) is not None]
        if titles and name != "auroc":
            title = titles[-1] if len(set(titles)) == 1 else name.replace("_", " ").capitalize()
            charts.append(Timeline(title, [_metric(nights, name)], from_zero=False))
    return charts


def _metric(nights: Nights, name: str) -> Series:
    details = [night.details.get(name) for night in nights]
    interval = [one.low if one else None for one in details], [one.high if one else None for one in details]
    return Series("true, with its 95% interval", [night.metrics.get(name) for night in nights], interval)


def _expected(nights: Nights, figure: str) -> Series:
    """Of the labelled rows where there are some, so that it compares with the truth."""
    values = [getattr(night.expected_on_labelled or night.expected, figure) for night in nights]
    return Series("expected", values, is_estimate=True)


def _volume(spec: HeadSpec, nights: Nights) -> list[Timeline]:
    def drifted_in(*measures: str) -> list[int]:
        return [index for index, night in enumerate(nights) if night.drift and set(measures) & set(night.drift.drifted)]

    rows = [
        Series("scored", [night.rows for night in nights]),
        Series("labelled", [night.rows_labelled for night in nights]),
    ]
    charts = [Timeline("Rows", rows, drifted_in("volume", "new_rows", "repeated"), as_bars=True)]
    for band in watched_bands(spec, nights[-1].bands)[:BANDS_DRAWN]:
        sizes = Series(band, [night.bands.get(band, 0) for night in nights])
        charts.append(
            Timeline(
                f"Rows in the {band} band", [sizes], drifted_in(f"band_{band}", f"recent_band_{band}"), as_bars=True
            )
        )
    gaps = [Series(name, [_gap(night, start) for night in nights]) for name, start in _gap_kinds(spec).items()]
    if any(value is not None for series in gaps for value in series.values):
        limit = Series("limit", [1] * len(nights), is_estimate=True)
        charts.append(
            Timeline("Drift from the training rows, as a share of its limit", [*gaps, limit], as_percent=True)
        )
    return charts


def _gap_kinds(spec: HeadSpec) -> dict[str, tuple[str, ...]]:
    """By how the names of their measures start."""
    return {"scores": (spec.bands.score_column,), "features": ("feature_", "standardised_")}


def _gap(night: NightFigures, starts: tuple[str, ...]) -> float | None:
    measures = night.drift.measures if night.drift else {}
    return max((one.distance / one.limit for name, one in measures.items() if name.startswith(starts)), default=None)
