"""Read the queue's rows again, where they are, for their reasons and their other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heads.model import Model
from heads.reasons import Explainer, Explanation, can_explain
from heads.rows import Rows
from heads.rows.sequences import Sequences, column_of, is_list
from heads.rows.windows import FRAME
from pipelines.base.errors import UsageError
from pipelines.features.reader import Reader
from pipelines.keys.row_keys import key_text
from pipelines.storage.shard import Shard


@dataclass(frozen=True)
class Wanted:
    place: int  # in the queue
    key: str
    score: float


@dataclass(frozen=True)
class Found:
    place: int
    columns: pa.Table  # one row
    explanation: Explanation | None
    first_position: int  # a window's, in its video
    words: list[object]  # for each position, as far as they go


@dataclass(frozen=True)
class Explaining:
    model: Model
    typical: Tensor
    reader: Reader
    wanted: Mapping[Shard, Sequence[Wanted]]
    kept: Sequence[str]
    describe: str | None

    def run(self, shards: list[Shard], device: torch.device) -> list[Found]:
        spec, found = self.reader.spec, []
        explainer = Explainer(self.model, self.typical) if can_explain(spec) else None
        for shard in shards:
            with_key: dict[str, list[Found]] = {wanted.key: [] for wanted in self.wanted[shard]}
            for rows in self.reader.rows(shard):
                keys = key_text(spec, rows.table) if len(rows.table) else pa.array([], pa.string())
                for row in np.flatnonzero(pc.is_in(keys, pa.array(list(with_key), keys.type))).tolist():
                    with_key[keys[row].as_py()].append(self._look_at(rows, row, explainer))
            found += [_likeliest(wanted, with_key[wanted.key]) for wanted in self.wanted[shard]]
        return found

    def _look_at(self, rows: Rows, row: int, explainer: Explainer | None) -> Found:
        table, positions = rows.table.take([row]), self._positions(rows, row)
        explanation = None
        if explainer and positions is not None:
            inputs = {name: torch.from_numpy(values) for name, values in self.reader.spec.inputs.arrays(table).items()}
            explanation = explainer.explain(positions, inputs)
        first = table[FRAME][0].as_py() + 1 - rows.windows.length if rows.windows else 0
        columns = table.select([name for name in self.kept if name in table.column_names])
        return Found(0, columns, explanation, first, self._words(table, rows))

    def _positions(self, rows: Rows, row: int) -> Tensor | None:
        if rows.windows:
            return rows.features[rows.windows.take(slice(row, row + 1)).index()[0]]
        if rows.lengths is not None:
            return rows.features[row, : rows.lengths[row]]
        if not rows.unpooled:
            return None
        start, lengths = int(rows.unpooled.lengths[:row].sum()), rows.unpooled.lengths[row : row + 1]
        own = Sequences(rows.unpooled.values[start : start + lengths[0]], lengths)
        counts = self.reader.spec.inputs.pooled_counts(rows.table.slice(row, 1), own)
        return None if counts is None else own.values[: counts[0]]

    def _words(self, table: pa.Table, rows: Rows) -> list[object]:
        if not self.describe or self.describe not in table.column_names:
            return []
        column = column_of(table, self.describe)
        if is_list(column.type) or pa.types.is_null(column.type):
            return column[0].as_py() or []
        if rows.windows:  # of a video's list, a window keeps the entry of its last frame
            return [None] * (rows.windows.length - 1) + [column[0].as_py()]
        raise UsageError(f"{self.describe} holds {column.type}.", "--describe takes a list with an entry a position.")


def _likeliest(wanted: Wanted, with_its_key: list[Found]) -> Found:
    """Rows may repeat a key, and then their scores tell them apart."""
    one = min(with_its_key, key=lambda found: abs(found.explanation.score - wanted.score) if found.explanation else 0)
    return Found(wanted.place, one.columns, one.explanation, one.first_position, one.words)
