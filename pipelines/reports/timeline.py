"""A chart of figures by night."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

import numpy as np

from pipelines.reports.charts import COLOURS, drawing

GREY, RED = "#9ca3af", "#dc2626"
MOST_MARKED, MOST_CHANGES_NAMED = 45, 12
Values = Sequence[float | None]


@dataclass(frozen=True)
class Series:
    name: str
    values: Values
    interval: tuple[Values, Values] | None = None
    is_estimate: bool = False


@dataclass(frozen=True)
class Timeline:
    title: str
    series: Sequence[Series]
    flagged: Sequence[int] = field(default_factory=list)  # the nights to ring, on the first series
    as_bars: bool = False
    as_percent: bool = False
    from_zero: bool = True


def timeline_picture(chart: Timeline, nights: Sequence[date], changes: Mapping[date, str]) -> str:
    """`changes` are drawn as lines, just before their nights."""
    from matplotlib import dates, ticker

    with drawing((5.4, 2.5), (0.12, 0.13, 0.86, 0.73)) as canvas:
        axes, days = canvas.axes, dates.date2num(list(nights))
        for index, series in enumerate(chart.series):
            values, colour = np.array(series.values, float), COLOURS[index % len(COLOURS)]
            if chart.as_bars and not index:
                colours = [RED if night in chart.flagged else colour for night in range(len(days))]
                axes.bar(days, values, color=colours, alpha=0.75, label=series.name)
                continue
            style = {"color": GREY, "linestyle": "--"} if series.is_estimate else {"color": colour}
            axes.plot(
                days, values, marker="o", markersize=3 if len(days) <= MOST_MARKED else 1, label=series.name, **style
            )
            if series.interval:
                low, high = (np.array(ends, float) for ends in series.interval)
                axes.vlines(days, low, high, color=colour, alpha=0.25, linewidth=min(5, 150 / len(days)))
            if not index and (ringed := list(chart.flagged)):
                axes.scatter(days[ringed], values[ringed], s=90, facecolors="none", edgecolors=RED, linewidths=1.5)
        for night, label in changes.items():
            at = dates.date2num(night) - 0.5
            axes.axvline(at, color="#374151", linewidth=0.8, linestyle=":")
            if len(changes) <= MOST_CHANGES_NAMED:
                axes.text(at, 0.99, f" {label}", transform=axes.get_xaxis_transform(), va="top", fontsize=8)
        axes.set_xlim(dates.date2num(nights[0] - timedelta(1)) + 0.3, days[-1] + 0.7)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(dates.DateFormatter("%d %b"))
        axes.yaxis.set_major_formatter((lambda share, _: f"{100 * share:.4g}%") if chart.as_percent else "{x:,.10g}")
        axes.grid(visible=False, axis="x")
        axes.margins(y=0.15)
        if chart.from_zero:
            axes.set_ylim(0, 1.2 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
        if len(chart.series) > 1:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=4, borderaxespad=0)
    return canvas.picture
