"""Read the rows that an adopted model was trained on, for what a trained one records by itself."""

from dataclasses import dataclass, field

import torch

from heads.rows import Array, RowSummary
from pipelines.data.part import Part
from pipelines.data.reader import Reader
from pipelines.data.seen import SeenRows


@dataclass
class Sighting:
    hashes: list[Array] = field(default_factory=list)
    summaries: list[RowSummary] = field(default_factory=list)


@dataclass(frozen=True)
class SeenCollector:
    reader: Reader

    def run(self, parts: list[Part], device: torch.device) -> Sighting:
        sighting, spec = Sighting(), self.reader.spec
        for rows in (rows for part in parts for rows in self.reader.rows(part)):
            # The user's own training may have taken rows that we reject.
            sighting.hashes.append(SeenRows.of(spec, list(filter(None, [rows.table, rows.rejected]))).hashes)
            sighting.summaries.append(spec.summarise(rows.table, rows.inputs_given))
        return sighting
