"""Read the rows that an adopted model was trained on, for what a trained one records by itself."""

from dataclasses import dataclass, field

import torch

from heads.rows import Array, RowSummary
from pipelines.features.reader import Reader
from pipelines.keys.seen import SeenRows
from pipelines.storage.shard import Shard


@dataclass
class SeenSummary:
    hashes: list[Array] = field(default_factory=list)
    summaries: list[RowSummary] = field(default_factory=list)


@dataclass(frozen=True)
class SeenCollector:
    reader: Reader

    def run(self, shards: list[Shard], device: torch.device) -> SeenSummary:
        found, spec = SeenSummary(), self.reader.spec
        for shard in shards:
            for rows in self.reader.rows(shard):
                # The user's own training may have taken rows that we reject.
                tables = [rows.table, rows.rejected] if rows.rejected else [rows.table]
                found.hashes.append(SeenRows.of(spec, tables).hashes)
                found.summaries.append(spec.inputs.summarise(rows.table, rows.inputs_given))
        return found
