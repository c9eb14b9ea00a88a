"""Read every row of a task's shards, and count what is there."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from heads.rows import REASON, Array, Rows
from pipelines.features.reader import Reader
from pipelines.features.specs import column_errors
from pipelines.keys.repeats import key_hashes
from pipelines.storage.shard import Shard


class RowType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclass
class Counts:
    shapes: Counter[RowType] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    columns: dict[str, str] = field(default_factory=dict)
    keys: list[Array] = field(default_factory=lambda: [np.empty(0, np.uint64)])

    def add(self, other: "Counts") -> None:
        self.shapes += other.shapes
        self.labels += other.labels
        self.problems += other.problems
        self.columns |= other.columns
        self.keys += other.keys


@dataclass(frozen=True)
class Inspector:
    reader: Reader

    def run(self, shards: list[Shard], device: torch.device) -> Counts:
        counts, spec = Counts(), self.reader.spec
        for shard in shards:
            for rows in self.reader.rows(shard):
                table = rows.table
                if rows.rejected:
                    counts.problems.update(rows.rejected[REASON].to_pylist())
                counts.shapes += _shapes(rows)
                counts.columns |= {field.name: str(field.type) for field in table.schema}
                counts.keys.append(key_hashes(spec, table))
                with column_errors(shard.file):
                    counts.labels.update(spec.labels.balance(table))
        return counts


def _shapes(rows: Rows) -> Counter[RowType]:
    dtype, width = str(rows.features.dtype).removeprefix("torch."), rows.features.shape[-1]
    if rows.lengths is None:
        return Counter({RowType(dtype, (width,)): len(rows.table)})
    return Counter(RowType(dtype, (length, width)) for length in rows.lengths.tolist())
