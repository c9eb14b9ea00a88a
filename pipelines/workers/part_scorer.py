"""Score a task's parts where they are read, and save their scores in the workspace as one file."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import torch

from heads.checksums import checksum
from heads.model import Model
from heads.precision import Precision
from heads.rows import Problems, Rows
from heads.scorer import OVERFLOW, Scorer
from heads.specs import HeadSpec
from pipelines.base.storage import Location, digest, in_threads, read_ahead
from pipelines.data.keys import group_hashes
from pipelines.data.part import Part
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.workers import score_file
from pipelines.workers.score_file import GROUP, INPUT, OUTPUT, SIGNATURE, PartScores, prefixed
from pipelines.workers.signature import NAMES, signature

# A batch costs more than the rows of a smaller part do.
SMALL_BYTES = 2 << 20
NO_ROWS = pa.table({})
PROBE, PROBED_VALUES = "probe", 16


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
        settings = (options.precision, sorted(options.keep), options.summary, options.read.settings())
        self._recipe = digest(score_file.FORMAT_VERSION, model_digest, settings)
        self._scorer: Scorer | None = None

    def key(self, part: Part) -> str:
        """Equal for two parts just when their scores are."""
        return digest(self._recipe, part.identity)

    def file_name(self, parts: list[Part]) -> str:
        return f"{digest(list(map(self.key, parts)))}.scores"

    def run(self, parts: list[Part], device: torch.device) -> None:
        if self._scorer is None:
            self._scorer = Scorer(self._model, self._options.precision, device, self._options.summary)
        scorer = self._scorer
        scores = self._score_together(scorer, [part for part in parts if part.size <= SMALL_BYTES])
        if rest := [part for part in parts if part not in scores]:
            scores |= self._score_each(scorer, rest)
        scores = {part: _with_content(scorer.spec, some) for part, some in scores.items()}
        precision = "fp32" if scorer.compute.dtype == torch.float32 else "bf16"
        score_file.write(self._folder / self.file_name(parts), {self.key(p): scores[p] for p in parts}, precision)

    def _score_together(self, scorer: Scorer, small: list[Part]) -> dict[Part, PartScores]:
        """The parts that are alike and clean, as one batch."""
        if len(small) < 2:
            return {}
        alike: dict[object, dict[Part, Rows]] = {}
        batches = (map if small[0].file.is_local else in_threads)(self._only_batch, small)
        for part, rows in zip(small, batches, strict=True):
            if rows:
                alike.setdefault((rows.table.schema, rows.features.dtype, rows.features.shape[1:]), {})[part] = rows
        scores = {}
        for members in alike.values():
            table = pa.concat_tables(rows.table for rows in members.values()).combine_chunks()
            joined = Rows(table, torch.cat([rows.features for rows in members.values()]))
            together, start = self._finish(scorer, joined, scorer.start(joined)), 0
            for part, rows in () if together.rejected else members.items():
                scores[part] = PartScores(together.scored.slice(start, len(rows.table)), NO_ROWS)
                start += len(rows.table)
        return scores

    def _only_batch(self, part: Part) -> Rows | None:
        with closing(self._reader.rows(part)) as batches:
            rows, more = next(batches, None), next(batches, None)
        if not rows or more or rows.rejected or not 0 < rows.features.nbytes <= 2 * SMALL_BYTES:
            return None
        return Rows(rows.table, rows.features.clone())  # a view would keep its whole row group in memory

    def _score_each(self, scorer: Scorer, parts: list[Part]) -> dict[Part, PartScores]:
        on_gpu = scorer.compute.device.type != "cpu"
        batches: Iterator[tuple[Part, Rows]] = ((part, rows) for part in parts for rows in self._reader.rows(part))
        if on_gpu or not parts[0].file.is_local:
            batches = read_ahead(batches)
        pieces: dict[Part, list[PartScores]] = {part: [] for part in parts}
        # A GPU works on one batch while the host turns the one before into columns.
        started: deque[tuple[Part, Rows, dict[str, torch.Tensor]]] = deque()

        def finish_all_but(count: int) -> None:
            while len(started) > count:
                part, rows, logits = started.popleft()
                pieces[part].append(self._finish(scorer, rows, logits))

        for part, rows in batches:
            pieces[part].append(PartScores(NO_ROWS, rows.rejected or NO_ROWS))
            if len(rows.table):
                started.append((part, rows, scorer.start(rows)))
            finish_all_but(1 if on_gpu else 0)
        finish_all_but(0)
        return {
            part: PartScores(_joined([piece.scored for piece in some]), _joined([piece.rejected for piece in some]))
            for part, some in pieces.items()
        }

    def _finish(self, scorer: Scorer, rows: Rows, logits: dict[str, torch.Tensor]) -> PartScores:
        spec, table = scorer.spec, rows.table
        outputs, finite = scorer.finish(rows, logits)
        inputs = {name: torch.from_numpy(values) for name, values in spec.inputs(table).items()}
        statistics = pa.table(list(signature(spec, rows.features, inputs).numpy().T), NAMES)
        keys = spec.key_columns(table.column_names)
        kept = table.select([name for name in table.column_names if name in (*keys, *self._options.keep)])
        scored = pa.table(prefixed(INPUT, kept) | prefixed(OUTPUT, outputs) | prefixed(SIGNATURE, statistics))
        scored = scored.append_column(GROUP, [group_hashes(spec, table)])
        scored = scored.append_column(PROBE, [_probes(rows.features)])
        if finite.all():
            return PartScores(scored, NO_ROWS)
        problems = Problems(len(table))
        problems.add(~finite, OVERFLOW)
        return PartScores(scored.filter(finite), spec.rejected(table, problems))


def _probes(features: torch.Tensor) -> np.ndarray:
    """For each row, a number made from the exact bits of a few of its values. Padding is zero, and adds nothing."""
    step = max(1, features.shape[-1] // PROBED_VALUES)
    bits = features[..., ::step].float().contiguous().view(torch.int32).flatten(1)
    return bits.sum(1, dtype=torch.int64).numpy()


def _with_content(spec: HeadSpec, scores: PartScores) -> PartScores:
    scored, values = scores.scored, [group_hashes(spec, scores.rejected)] if scores.rejected else []
    if scored:
        values += [scored[GROUP].to_numpy(), scored[PROBE].to_numpy()]
        scored = scored.drop_columns(PROBE)
    return replace(scores, scored=scored, content=checksum(b"".join(some.tobytes() for some in values)))


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(list(filter(None, tables)) or [NO_ROWS], promote_options="permissive")
