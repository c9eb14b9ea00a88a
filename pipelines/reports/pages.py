"""Self-contained HTML pages: no script, and nothing fetched from anywhere."""

import base64
import io
import time
from typing import Any

import jinja2
import numpy as np

from heads.metrics.bootstrap import Chart
from pipelines.base.text import figure, interval
from pipelines.registry.bundle import Bundle

COLOURS = ("#2563eb", "#ea580c", "#059669", "#7c3aed")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a class may be called "$5 or $10"
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef0f3",
    "legend.frameon": False,
}


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("pipelines", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters.update(figure=figure, interval=interval)
    return pages.get_template(template).render(written=time.strftime("%Y-%m-%d %H:%M %Z"), **values)


def evaluation_page(result: dict[str, Any], charts: list[Chart], bundle: Bundle) -> str:
    bands = result["bands"]
    charts = [
        *charts,
        Chart("Bands", "", "rows", {"rows": (np.array(list(bands)), np.array(list(bands.values())))}, bars=True),
    ]
    if history := bundle.history:
        epochs = np.arange(1, len(history) + 1)
        names = {"train_loss": "training", "val_loss": "validation"}
        curves = {
            label: (epochs, np.array([entry[key] for entry in history]))
            for key, label in names.items()
            if key in history[0]
        }
        charts.append(Chart("Training curves", "epoch", "loss", curves))
    spec = bundle.model.spec
    headline = list(dict.fromkeys([*list(result["details"])[:2], spec.metrics.gate, *result["details"]]))[:4]
    pictures = {chart.title: _picture(chart) for chart in charts}
    return render("evaluation/report.html", r=result, model=bundle.model, headline=headline, pictures=pictures)


def _picture(chart: Chart) -> str:
    import matplotlib  # half a second that a night's summary doesn't need
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        canvas = Figure(figsize=(4.2, 3.0))
        axes = canvas.add_axes((0.15, 0.16, 0.82, 0.8), xlabel=chart.x_label, ylabel=chart.y_label)
        for index, (name, (x, y)) in enumerate(chart.series.items()):
            colour = COLOURS[index % len(COLOURS)]
            if chart.bars:
                width = 0.6 if x.dtype.kind == "U" else 0.9 * (x[1] - x[0])
                axes.bar(x, y, width, label=name, color=colour, alpha=0.85 if len(chart.series) == 1 else 0.6)
            else:
                axes.plot(x, y, label=name, color=colour, marker="o" if len(x) < 30 else "", markersize=3)
        if chart.guide:
            axes.plot(*chart.guide[1:], label=chart.guide[0], color="#9ca3af", linestyle="--", linewidth=1)
        if chart.guide or len(chart.series) > 1:
            axes.legend()
        svg = io.BytesIO()
        canvas.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
