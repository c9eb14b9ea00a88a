"""The risk curve of each video in the queue."""

import numpy as np
import pyarrow as pa

from heads.rows import Array
from pipelines.scoring.score_file import GROUP, TIME

MOST_POINTS = 200
CURVE_TYPE = pa.list_(pa.struct({"time": pa.float64(), "score": pa.float32()}))


def risk_curves(scores: pa.Table, score_column: str, rows: Array) -> pa.Array:
    """Of the videos that `rows` are in. A long one keeps the highest point of each stretch."""
    videos, values = scores[GROUP].to_numpy(), scores[score_column].to_numpy()
    times = scores[TIME].to_numpy() if TIME in scores.column_names else np.full(len(scores), np.nan)
    shown = np.flatnonzero(np.isin(videos, videos[rows]))
    shown = shown[np.lexsort((times[shown], videos[shown]))]
    starts, stops = (videos[shown].searchsorted(videos[rows], side) for side in ("left", "right"))
    curves = []
    for start, stop in zip(starts, stops, strict=True):
        stretches = np.array_split(shown[start:stop], min(stop - start, MOST_POINTS))
        peaks = [stretch[values[stretch].argmax()] for stretch in stretches]
        curves.append([{"time": None if np.isnan(times[row]) else times[row], "score": values[row]} for row in peaks])
    return pa.array(curves, CURVE_TYPE)
