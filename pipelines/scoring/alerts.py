"""The alerts among some published scores, as a table."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.alerts import Alerts
from heads.rows.sequences import column_of, is_missing
from heads.rows.windows import FRAME
from heads.spec import BAND, HeadSpec
from pipelines.base.errors import DataError
from pipelines.keys.ids import canonical
from pipelines.scoring.output import MODEL_COLUMNS
from pipelines.scoring.score_file import TIME


class AlertCollector:
    """Is shown the published rows, and holds those in the headline band."""

    def __init__(self, spec: HeadSpec, of_windows: bool) -> None:
        self._of_windows = of_windows
        self._spec, self._video, self._score = spec, spec.columns.group or "", spec.bands.score_column
        self._flagged: list[pa.Table] = []
        self._begun: Counter[str] = Counter()  # the videos whose first window has come

    def add(self, rows: pa.Table) -> None:
        self._require_places(rows)
        self._require_distinct_videos(rows)
        wanted = (self._video, TIME, self._score, *self._spec.bands.told_of_a_peak, *MODEL_COLUMNS)
        columns = rows.select([name for name in wanted if name in rows.column_names])
        self._flagged.append(columns.filter(pc.equal(rows[BAND], self._spec.headline_band())))

    def _require_places(self, rows: pa.Table) -> None:
        unplaced = np.ones(len(rows), bool)
        if {self._video, TIME} <= set(rows.column_names):
            unplaced = is_missing(column_of(rows, self._video)) | is_missing(column_of(rows, TIME))
        if unplaced.any():
            clip = rows[self._spec.columns.id][int(unplaced.argmax())]
            raise DataError(
                f"Clip {clip} has no {self._video} or no time, so it can't be part of an alert; nothing was published.",
                f"Give every clip its {self._video} and each frame's time, or publish no alerts.",
            )

    def _require_distinct_videos(self, rows: pa.Table) -> None:
        if not self._of_windows:
            return
        names = canonical(column_of(rows, self._video).filter(pc.equal(column_of(rows, FRAME), 0))).to_pylist()
        self._begun.update(names)
        if twice := [name for name in names if self._begun[name] > 1]:
            raise DataError(
                f"Two videos are called {twice[0]}, so their alerts would run together; nothing was published.",
                f"Give each a file name or a {self._video} of its own, or remove the copy.",
            )

    def table(self) -> pa.Table:
        rows = pa.concat_tables(self._flagged)
        videos = canonical(column_of(rows, self._video)).dictionary_encode().indices.to_numpy()
        alerts = Alerts.of(videos, rows[TIME].to_numpy(), rows[self._score].to_numpy(), self._spec.bands.cooldown())
        peaks = rows.take(alerts.peak)
        columns = {
            self._video: peaks[self._video],
            "start": rows[TIME].take(alerts.first),
            "end": rows[TIME].take(alerts.last),
            "peak": peaks[self._score],
            "peak_time": peaks[TIME],
        }
        others = peaks.drop_columns([self._video, TIME, self._score])
        return pa.table(columns | dict(zip(others.column_names, others.columns, strict=True)))
