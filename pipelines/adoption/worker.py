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
        summary_of_task, spec = SeenSummary(), self.reader.spec
        for rows in (rows for shard in shards for rows in self.reader.rows(shard)):
            # The user's own training may have taken rows that we reject.
            summary_of_task.hashes.append(SeenRows.of(spec, list(filter(None, [rows.table, rows.rejected]))).hashes)
            summary_of_task.summaries.append(spec.inputs.summarise(rows.table, rows.inputs_given))
        return summary_of_task
