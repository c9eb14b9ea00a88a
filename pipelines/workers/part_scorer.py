"""Score a task's parts where they are read, and save each one's scores in the workspace."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import pyarrow as pa
import torch

from heads.model import Model
from heads.precision import Precision
from heads.rows import Problems, Rows, reject
from heads.scorer import OVERFLOW, Scorer
from pipelines.base.storage import Location, digest, read_ahead
from pipelines.data.keys import group_text, quick_hashes
from pipelines.data.part import Part
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.workers import saved_part
from pipelines.workers.saved_part import GROUP, INPUT, OUTPUT, SIGNATURE, prefixed
from pipelines.workers.signature import NAMES, signature


@dataclass(frozen=True)
class ScoreOptions:
    precision: Precision = "auto"
    keep: tuple[str, ...] = ()
    summary: bool = False
    read: ReadOptions = field(default_factory=ReadOptions)


class PartScorer:
    def __init__(self, model: Model, model_digest: str, options: ScoreOptions, folder: Location) -> None:
        self._model, self._options, self._folder = model, options, folder
        self.reader = Reader(model.spec, options.read, options.keep)
        settings = (options.precision, sorted(options.keep), options.summary, options.read.columns, options.read.shape)
        self._recipe = digest(saved_part.FORMAT_VERSION, model_digest, settings)
        self._scorer: Scorer | None = None

    def file_for(self, part: Part) -> Location:
        return self._folder / f"{digest(self._recipe, part.identity)}.parquet"

    def run(self, parts: list[Part], device: torch.device) -> None:
        if self._scorer is None:
            self._scorer = Scorer(self._model, self._options.precision, device, self._options.summary)
        batches: Iterator[tuple[Part, Rows | None]]
        batches = ((part, rows) for part in parts for rows in chain(self.reader.rows(part), [None]))
        if device.type != "cpu" or not parts[0].file.is_local:
            batches = read_ahead(batches)
        # A GPU works on one batch while the host turns the one before into columns.
        started: deque[tuple[Rows, dict[str, torch.Tensor]]] = deque()
        in_flight = int(device.type != "cpu")
        scored: list[pa.Table] = []
        rejected: list[pa.Table | None] = []
        for part, rows in batches:
            if rows:
                rejected.append(rows.rejected)
                if len(rows.table):
                    started.append((rows, self._scorer.start(rows)))
            while len(started) > (in_flight if rows else 0):
                table, overflowed = self._finish(self._scorer, *started.popleft())
                scored.append(table)
                rejected.append(overflowed)
            if rows is None:
                saved_part.save(self.file_for(part), scored, list(filter(None, rejected)))
                scored, rejected = [], []

    def _finish(self, scorer: Scorer, rows: Rows, logits: dict[str, torch.Tensor]) -> tuple[pa.Table, pa.Table | None]:
        spec, table = scorer.spec, rows.table
        outputs, finite = scorer.finish(rows, logits)
        inputs = {name: torch.from_numpy(values) for name, values in spec.inputs(table).items()}
        marks = pa.table(list(signature(spec, rows.features, inputs).numpy().T), NAMES)
        keys = spec.key_columns(table.column_names)
        kept = table.select([name for name in table.column_names if name in (*keys, *self._options.keep)])
        scored = pa.table(prefixed(INPUT, kept) | prefixed(OUTPUT, outputs) | prefixed(SIGNATURE, marks))
        scored = scored.append_column(GROUP, [quick_hashes(pa.table({GROUP: group_text(spec, table)}))])
        if finite.all():
            return scored, None
        problems = Problems(len(table))
        problems.add(~finite, OVERFLOW)
        return scored.filter(finite), reject(table, keys, problems)
