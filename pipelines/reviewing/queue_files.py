"""The queue as Parquet or CSV, and as a page."""

import csv
import io
import re
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.base.text import figure
from pipelines.features.rejects import to_parquet
from pipelines.reports.pages import render
from pipelines.reviewing.results import ReviewResult
from pipelines.scoring.output import MODEL_COLUMNS
from pipelines.storage.location import Location

CURVE = "risk_curve"
ROWS_ON_THE_PAGE, CURVE_WIDTH, CURVE_HEIGHT = 1000, 220, 44
# Where a spreadsheet would start a formula: in a cell, or in a piece of one if it splits at another separator.
FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=[\t\r])")
PAGE_MARK = b'<p id="riskheads-queue"'


def page_beside(file: Location) -> Location:
    return file.parent / f"{file.name.rpartition('.')[0]}.html"


def _is_csv(file: Location) -> bool:
    return file.name.lower().endswith(".csv")


def check_place(file: Location) -> None:
    if not file.name.lower().endswith((".csv", ".parquet")):
        raise UsageError(f"Can't tell which format to write {file} in.", "End its name in .parquet or .csv.")
    file.require_writable()
    for place in (file, page_beside(file)):
        if place.exists() and not (place.info().is_file and _is_ours(place)):
            raise UsageError(
                f"{place} is not a queue as riskheads wrote it, and we replace no file but ours.",
                "Choose another --to.",
            )


def _is_ours(file: Location) -> bool:
    """An analyst's added column shows at one end or the other."""
    with file.open() as content:
        if file.name.endswith(".html"):
            return PAGE_MARK in content.read(1 << 16)
        if _is_csv(file):
            names = content.read(1 << 16).decode("utf-8-sig", "replace").partition("\r\n")[0].split(",")
        else:
            try:
                names = pq.read_schema(content).names
            except (pa.ArrowException, OSError):
                return False
    return names[:1] == ["rank"] and tuple(names[-2:]) == MODEL_COLUMNS


def write(spec: HeadSpec, queue: pa.Table, file: Location, result: ReviewResult, errors: bool) -> None:
    noun = "frame" if spec.columns.rows_have_frames else "position"
    file.write(_as_csv(queue, noun) if _is_csv(file) else to_parquet(queue))
    rows = queue.slice(0, ROWS_ON_THE_PAGE).to_pylist()
    apart = ("reasons", "typical_score", "other_effects", CURVE, *MODEL_COLUMNS)
    page = render(
        "reviewing/page.html",
        r=result,
        errors=errors,
        noun=noun,
        band=spec.headline_band(),
        names=[name for name in queue.column_names if name not in apart],
        measured=[spec.bands.score_column, f"previous_{spec.bands.score_column}", "time"],
        rows=rows,
        curves=[_curve_points(row[CURVE]) for row in rows] if CURVE in queue.column_names else None,
        cut_off=CURVE_HEIGHT * (1 - spec.bands.cut_offs().get(spec.headline_band(), 1)),
        size=(CURVE_WIDTH, CURVE_HEIGHT),
    )
    page_beside(file).write(page.encode())


def _as_csv(queue: pa.Table, noun: str) -> bytes:
    names, text = [name for name in queue.column_names if name != CURVE], io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, names))
    for row in queue.select(names).to_pylist():
        row["reasons"] = " | ".join(_in_words(reason, noun) for reason in row["reasons"])
        writer.writerow(map(_inert, row.values()))
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for its own code page


def _inert(value: object) -> object:
    if isinstance(value, float):
        return value if abs(value) >= 1e4 else float(f"{value:.8g}")
    if value is None or isinstance(value, int):
        return value
    return FORMULA.sub(r"\1'", value.hex() if isinstance(value, bytes) else str(value))


def _in_words(reason: dict[str, Any], noun: str) -> str:
    what = f"{noun} {reason['position']}" + (f", {reason['text']}" if reason["text"] else "")
    share = "" if reason["share"] is None else f", {reason['share']:.0%}"
    return f"{what} ({reason['effect']:+.3f}{share})"


def _curve_points(curve: list[dict[str, float | None]]) -> dict[str, str]:
    """For an SVG line. Clips without times are evenly spaced."""
    times = [point["time"] for point in curve]
    known = [time for time in times if time is not None]
    along = known if len(known) == len(times) else list(map(float, range(len(times))))
    span = along[-1] - along[0] or 1
    points = [
        f"{CURVE_WIDTH * (at - along[0]) / span:.1f},{CURVE_HEIGHT * (1 - (point['score'] or 0)):.1f}"
        for at, point in zip(along, curve, strict=True)
    ]
    label = f"{figure(known[0])} to {figure(known[-1])} s" if along is known else "clip by clip"
    return {"points": " ".join(points * 2 if len(points) == 1 else points), "label": label}
