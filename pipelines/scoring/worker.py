"""Score a task's shards where they are read, and save their scores in the workspace as one file."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import torch

from heads.checksums import checksum
from heads.compute.precision import Precision
from heads.decoding import rejected_rows
from heads.model import Model
from heads.rows import Problems, Rows
from heads.scorer import OVERFLOW, Scorer
from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.drift.feature_stats import NAMES, feature_stats
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.keys.row_keys import group_hashes
from pipelines.scoring import score_file
from pipelines.scoring.score_file import GROUP, INPUT, OUTPUT, SIGNATURE, ShardScores, prefixed
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads, read_ahead

# A batch costs more than the rows of a smaller shard do.
SMALL_BYTES = 2 << 20
NO_ROWS = pa.table({})
PROBE, PROBED_VALUES = "probe", 16


@dataclass(frozen=True)
class ScoreOptions:
    precision: Precision = "auto"
    keep: tuple[str, ...] = ()
    summary: bool = False
    read: ReadOptions = field(default_factory=ReadOptions)


class ShardScorer:
    def __init__(self, model: Model, model_digest: str, options: ScoreOptions, folder: Location) -> None:
        self._model, self._options, self._folder = model, options, folder
        self._reader = Reader(model.spec, options.read, options.keep)
        settings = (options.precision, sorted(options.keep), options.summary, options.read.settings())
        self._recipe = digest(score_file.FORMAT_VERSION, model_digest, settings)
        self._scorer: Scorer | None = None

    def key(self, shard: Shard) -> str:
        """Equal for two shards just when their scores are."""
        return digest(self._recipe, shard.identity)

    def file_name(self, shards: list[Shard]) -> str:
        return f"{digest(list(map(self.key, shards)))}.scores"

    def run(self, shards: list[Shard], device: torch.device) -> None:
        if self._scorer is None:
            self._scorer = Scorer(self._model, self._options.precision, device, self._options.summary)
        scorer = self._scorer
        scores = self._score_together(scorer, [shard for shard in shards if shard.size <= SMALL_BYTES])
        if rest := [shard for shard in shards if shard not in scores]:
            scores |= self._score_each(scorer, rest)
        scores = {shard: _with_content(scorer.spec, some) for shard, some in scores.items()}
        precision = "fp32" if scorer.compute.dtype == torch.float32 else "bf16"
        score_file.write(self._folder / self.file_name(shards), {self.key(p): scores[p] for p in shards}, precision)

    def _score_together(self, scorer: Scorer, small: list[Shard]) -> dict[Shard, ShardScores]:
        """The shards that are alike and clean, as one batch."""
        if len(small) < 2:
            return {}
        alike: dict[object, dict[Shard, Rows]] = {}
        batches = (map if small[0].file.is_local else in_threads)(self._only_batch, small)
        for shard, rows in zip(small, batches, strict=True):
            if rows:
                alike.setdefault((rows.table.schema, rows.features.dtype, rows.features.shape[1:]), {})[shard] = rows
        scores = {}
        for members in alike.values():
            table = pa.concat_tables(rows.table for rows in members.values()).combine_chunks()
            joined = Rows(table, torch.cat([rows.features for rows in members.values()]))
            together, start = self._finish(scorer, joined, scorer.start(joined)), 0
            for shard, rows in () if together.rejected else members.items():
                scores[shard] = ShardScores(together.scored.slice(start, len(rows.table)), NO_ROWS)
                start += len(rows.table)
        return scores

    def _only_batch(self, shard: Shard) -> Rows | None:
        with closing(self._reader.rows(shard)) as batches:
            rows, more = next(batches, None), next(batches, None)
        if not rows or more or rows.rejected or not 0 < rows.features.nbytes <= 2 * SMALL_BYTES:
            return None
        return Rows(rows.table, rows.features.clone())  # a view would keep its whole row group in memory

    def _score_each(self, scorer: Scorer, shards: list[Shard]) -> dict[Shard, ShardScores]:
        on_gpu = scorer.compute.device.type != "cpu"
        batches: Iterator[tuple[Shard, Rows]] = ((shard, rows) for shard in shards for rows in self._reader.rows(shard))
        if on_gpu or not shards[0].file.is_local:
            batches = read_ahead(batches)
        pieces: dict[Shard, list[ShardScores]] = {shard: [] for shard in shards}
        # A GPU works on one batch while the host turns the one before into columns.
        started: deque[tuple[Shard, Rows, dict[str, torch.Tensor]]] = deque()

        def finish_all_but(count: int) -> None:
            while len(started) > count:
                shard, rows, logits = started.popleft()
                pieces[shard].append(self._finish(scorer, rows, logits))

        for shard, rows in batches:
            pieces[shard].append(ShardScores(NO_ROWS, rows.rejected or NO_ROWS))
            if len(rows.table):
                started.append((shard, rows, scorer.start(rows)))
            finish_all_but(1 if on_gpu else 0)
        finish_all_but(0)
        return {
            shard: ShardScores(_joined([piece.scored for piece in some]), _joined([piece.rejected for piece in some]))
            for shard, some in pieces.items()
        }

    def _finish(self, scorer: Scorer, rows: Rows, logits: dict[str, torch.Tensor]) -> ShardScores:
        spec, table = scorer.spec, rows.table
        outputs, finite = scorer.finish(rows, logits)
        inputs = {name: torch.from_numpy(values) for name, values in spec.inputs.arrays(table).items()}
        statistics = pa.table(list(feature_stats(spec, rows.features, inputs).numpy().T), NAMES)
        keys = spec.columns.key(table.column_names)
        kept = table.select([name for name in table.column_names if name in (*keys, *self._options.keep)])
        scored = pa.table(prefixed(INPUT, kept) | prefixed(OUTPUT, outputs) | prefixed(SIGNATURE, statistics))
        scored = scored.append_column(GROUP, [group_hashes(spec, table)])
        scored = scored.append_column(PROBE, [_probes(rows.features)])
        if finite.all():
            return ShardScores(scored, NO_ROWS)
        problems = Problems(len(table))
        problems.add(~finite, OVERFLOW)
        return ShardScores(scored.filter(finite), rejected_rows(spec, table, problems))


def _probes(features: torch.Tensor) -> np.ndarray:
    """For each row, a number made from the exact bits of a few of its values. Padding is zero, and adds nothing."""
    step = max(1, features.shape[-1] // PROBED_VALUES)
    bits = features[..., ::step].float().contiguous().view(torch.int32).flatten(1)
    return bits.sum(1, dtype=torch.int64).numpy()


def _with_content(spec: HeadSpec, scores: ShardScores) -> ShardScores:
    scored, values = scores.scored, [group_hashes(spec, scores.rejected)] if scores.rejected else []
    if scored:
        values += [scored[GROUP].to_numpy(), scored[PROBE].to_numpy()]
        scored = scored.drop_columns(PROBE)
    return replace(scores, scored=scored, content=checksum(b"".join(some.tobytes() for some in values)))


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(list(filter(None, tables)) or [NO_ROWS], promote_options="permissive")
