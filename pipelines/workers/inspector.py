"""Read every row of a task's parts, and count what is there."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

from heads.rows import REASON, Array, Rows
from pipelines.data.part import Part
from pipelines.data.reader import Reader
from pipelines.data.repeats import key_hashes
from pipelines.data.specs import blaming


@dataclass
class Tally:
    shapes: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    columns: dict[str, str] = field(default_factory=dict)
    keys: list[Array] = field(default_factory=lambda: [np.empty(0, np.uint64)])

    def add(self, other: "Tally") -> None:
        self.shapes += other.shapes
        self.labels += other.labels
        self.problems += other.problems
        self.columns |= other.columns
        self.keys += other.keys


@dataclass(frozen=True)
class Inspector:
    reader: Reader

    def run(self, parts: list[Part], device: torch.device) -> Tally:
        tally, spec = Tally(), self.reader.spec
        for part in parts:
            for rows in self.reader.rows(part):
                table = rows.table
                tally.problems.update(rows.rejected[REASON].to_pylist() if rows.rejected else ())
                tally.shapes += _shapes(rows)
                tally.columns |= {field.name: str(field.type) for field in table.schema}
                tally.keys.append(key_hashes(spec, table))
                with blaming(part.file):
                    tally.labels.update(spec.label_balance(table))
        return tally


def _shapes(rows: Rows) -> Counter[tuple[str, tuple[int, ...]]]:
    dtype, width = str(rows.features.dtype).removeprefix("torch."), rows.features.shape[-1]
    if rows.lengths is None:
        return Counter({(dtype, (width,)): len(rows.table)})
    return Counter((dtype, (length, width)) for length in rows.lengths.tolist())
