"""The rows of a result that drift is judged on."""

from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

from heads.specs import HeadSpec
from heads.specs.base import BAND
from pipelines.data.part import Part
from pipelines.stages import drift
from pipelines.stages.score_store import SavedScores
from pipelines.workers.saved_part import GROUP, OUTPUT, SIGNATURE
from pipelines.workers.signature import NAMES

SAMPLE_ROWS = 50_000


class Sample:
    """Up to SAMPLE_ROWS of the scored rows of `parts`, drawn from the whole result as it streams by."""

    def __init__(self, spec: HeadSpec, saved: SavedScores, parts: Container[Part]) -> None:
        sizes = np.array([entry.scored for entry in saved.parts.values()])
        own_sizes = sizes * [part in parts for part in saved.parts]
        self.population = int(own_sizes.sum())
        picks = np.sort(np.random.default_rng(0).choice(self.population, min(SAMPLE_ROWS, self.population), False))
        others_before = (sizes - own_sizes).cumsum()
        self._rows = picks + others_before[own_sizes.cumsum().searchsorted(picks, "right")]
        self._names = {OUTPUT + name: name for name in (spec.score_column, BAND)}
        self._names |= {SIGNATURE + name: name for name in NAMES} | {GROUP: GROUP}
        self._drawn: list[pa.Table] = []

    def draw(self, table: pa.Table, start: int) -> None:
        """`table` holds the result's rows from `start` on."""
        first, last = self._rows.searchsorted([start, start + len(table)])
        self._drawn.append(table.select(list(self._names)).take(self._rows[first:last] - start))

    def compare(self, reference: dict[str, dict[str, Any]]) -> dict[str, Any]:
        rows = pa.concat_tables(self._drawn).rename_columns(self._names)
        return drift.compare(reference, rows, rows[GROUP].to_numpy())
