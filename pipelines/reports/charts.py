"""A chart as a picture that a page can hold."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from heads.metrics.bootstrap import Chart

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


@dataclass
class Canvas:
    axes: Any
    picture: str = ""  # once the drawing is done


@contextmanager
def drawing(inches: tuple[float, float], margins: tuple[float, float, float, float]) -> Iterator[Canvas]:
    import matplotlib  # half a second that a night's summary doesn't need
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure, svg = Figure(figsize=inches), io.BytesIO()
        canvas = Canvas(figure.add_axes(margins))
        yield canvas
        figure.savefig(svg, format="svg", metadata={"Date": None})
    canvas.picture = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def picture(chart: Chart) -> str:
    with drawing((4.2, 3.0), (0.18, 0.16, 0.79, 0.8)) as canvas:
        axes = canvas.axes
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        for index, (name, (x, y)) in enumerate(chart.series.items()):
            colour = COLOURS[index % len(COLOURS)]
            if chart.histogram:
                axes.stairs(y, x, label=name, color=colour, fill=True, alpha=0.6)
            else:
                axes.plot(x, y, label=name, color=colour, marker="o" if len(x) < 30 else "", markersize=3)
        if chart.guide:
            axes.plot(
                chart.guide.x, chart.guide.y, label=chart.guide.label, color="#9ca3af", linestyle="--", linewidth=1
            )
        for axis, set_scale, is_log in (
            (axes.xaxis, axes.set_xscale, chart.log_x),
            (axes.yaxis, axes.set_yscale, chart.log_y),
        ):
            if is_log:
                set_scale("log")
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        if chart.guide or len(chart.series) > 1:
            axes.legend()
    return canvas.picture
