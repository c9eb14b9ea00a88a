"""Score a task's parts where they are read, and save each one's scores in the workspace."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

import pyarrow as pa
import torch

from heads.model import Model
from heads.precision import Precision
from heads.rows import Problems, Rows, reject
from heads.scorer import OVERFLOW, Scorer
from pipelines.base.storage import Location, digest, in_threads, read_ahead
from pipelines.data.keys import group_hashes
from pipelines.data.part import Part
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.workers import saved_part
from pipelines.workers.saved_part import GROUP, INPUT, OUTPUT, SIGNATURE, prefixed
from pipelines.workers.signature import NAMES, signature

# A batch and a saved file each cost more than the rows of a smaller part do.
SMALL_BYTES = 2 << 20


@dataclass(frozen=True)
class ScoreOptions:
    precision: Precision = "auto"
    keep: tuple[str, ...] = ()
    summary: bool = False
    read: ReadOptions = field(default_factory=ReadOptions)


class PartScorer:
    def __init__(self, model: Model, model_digest: str, options: ScoreOptions, folder: Location) -> None:
        self._model, self._options, self._folder = model, options, folder
        self._reader = Reader(model.spec, options.read, options.keep)
        settings = (options.precision, sorted(options.keep), options.summary, options.read.columns, options.read.shape)
        self._recipe = digest(saved_part.FORMAT_VERSION, model_digest, settings)
        self._scorer: Scorer | None = None

    def key(self, part: Part) -> str:
        return digest(self._recipe, part.identity)

    def run(self, parts: list[Part], device: torch.device) -> None:
        if self._scorer is None:
            self._scorer = Scorer(self._model, self._options.precision, device, self._options.summary)
        packed = self._score_packs(self._scorer, [part for part in parts if part.size <= SMALL_BYTES])
        if rest := [part for part in parts if part not in packed]:
            self._score_each(self._scorer, rest)

    def _score_packs(self, scorer: Scorer, small: list[Part]) -> set[Part]:
        """Score the parts that are alike and clean as one batch, and return them."""
        if len(small) < 2:
            return set()
        alike: dict[object, dict[Part, Rows]] = {}
        batches = (map if small[0].file.is_local else in_threads)(self._only_batch, small)
        for part, rows in zip(small, batches, strict=True):
            if rows:
                alike.setdefault((rows.table.schema, rows.features.dtype, rows.features.shape[1:]), {})[part] = rows
        packed: set[Part] = set()
        for members in alike.values():
            table = pa.concat_tables(rows.table for rows in members.values()).combine_chunks()
            joined = Rows(table, torch.cat([rows.features for rows in members.values()]))
            scored, overflowed = self._finish(scorer, joined, scorer.start(joined))
            if not overflowed:
                sizes = {self.key(part): len(rows.table) for part, rows in members.items()}
                saved_part.save_pack(self._folder, sizes, scored)
                packed.update(members)
        return packed

    def _only_batch(self, part: Part) -> Rows | None:
        with closing(self._reader.rows(part)) as batches:
            rows, more = next(batches, None), next(batches, None)
        if not rows or more or rows.rejected or not 0 < rows.features.nbytes <= 2 * SMALL_BYTES:
            return None
        return Rows(rows.table, rows.features.clone())  # a view would keep its whole row group in memory

    def _score_each(self, scorer: Scorer, parts: list[Part]) -> None:
        on_gpu = scorer.compute.device.type != "cpu"
        batches: Iterator[tuple[Part, Rows | None]]
        batches = ((part, rows) for part in parts for rows in chain(self._reader.rows(part), [None]))
        if on_gpu or not parts[0].file.is_local:
            batches = read_ahead(batches)
        # A GPU works on one batch while the host turns the one before into columns.
        started: deque[tuple[Rows, dict[str, torch.Tensor]]] = deque()
        scored: list[pa.Table] = []
        rejected: list[pa.Table | None] = []
        for part, rows in batches:
            if rows:
                rejected.append(rows.rejected)
                if len(rows.table):
                    started.append((rows, scorer.start(rows)))
            while len(started) > (1 if on_gpu and rows else 0):
                table, overflowed = self._finish(scorer, *started.popleft())
                scored.append(table)
                rejected.append(overflowed)
            if rows is None:
                saved_part.save(self._folder, self.key(part), scored, list(filter(None, rejected)))
                scored, rejected = [], []

    def _finish(self, scorer: Scorer, rows: Rows, logits: dict[str, torch.Tensor]) -> tuple[pa.Table, pa.Table | None]:
        spec, table = scorer.spec, rows.table
        outputs, finite = scorer.finish(rows, logits)
        inputs = {name: torch.from_numpy(values) for name, values in spec.inputs(table).items()}
        marks = pa.table(list(signature(spec, rows.features, inputs).numpy().T), NAMES)
        keys = spec.key_columns(table.column_names)
        kept = table.select([name for name in table.column_names if name in (*keys, *self._options.keep)])
        scored = pa.table(prefixed(INPUT, kept) | prefixed(OUTPUT, outputs) | prefixed(SIGNATURE, marks))
        scored = scored.append_column(GROUP, [group_hashes(spec, table)])
        if finite.all():
            return scored, None
        problems = Problems(len(table))
        problems.add(~finite, OVERFLOW)
        return scored.filter(finite), reject(table, keys, problems)
