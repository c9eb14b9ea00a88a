"""Read the rows that an adopted model was trained on, for what a trained one records by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from heads.rows import Array
from pipelines.data.part import Part
from pipelines.data.reader import Reader
from pipelines.data.seen import SeenRows


@dataclass
class Sighting:
    hashes: list[Array] = field(default_factory=list)
    frame_counts: list[Array] = field(default_factory=list)  # distinct within a batch
    inputs_given: list[Mapping[str, bool]] = field(default_factory=list)


@dataclass(frozen=True)
class SeenCollector:
    reader: Reader

    def run(self, parts: list[Part], device: torch.device) -> Sighting:
        sighting, spec = Sighting(), self.reader.spec
        for rows in (rows for part in parts for rows in self.reader.rows(part)):
            # The user's own training may have taken rows that we reject.
            sighting.hashes.append(SeenRows.of(spec, list(filter(None, [rows.table, rows.rejected]))).hashes)
            sighting.frame_counts.append(np.unique(spec.frame_counts(rows.table)))
            sighting.inputs_given.append(rows.inputs_given)
        return sighting
