"""Score a task's shards where they are read, and save their scores in the workspace as one file."""

import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
import torch

from heads.checksums import checksum
from heads.compute.precision import Precision
from heads.model import Model
from heads.rows import Rows
from heads.scorer import Scorer
from pipelines.base.digest import digest
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.quality.linear import LinearModel
from pipelines.scoring import score_file
from pipelines.scoring.batch_scorer import NO_ROWS, BatchScorer
from pipelines.scoring.gathering import gathered, joined, row_type
from pipelines.scoring.score_file import ShardScores
from pipelines.storage.location import Location
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads, read_ahead

# A batch costs more than the rows of a smaller shard do.
SMALL_BYTES = 2 << 20
_BUILDING = threading.Lock()  # threads share one copy of the weights


@dataclass(frozen=True)
class ScoreOptions:
    precision: Precision = "auto"
    keep: tuple[str, ...] = ()
    summary: bool = False
    read: ReadOptions = field(default_factory=ReadOptions)
    linear: LinearModel | None = None  # a baseline to score beside the model


class ShardScorer:
    def __init__(self, model: Model, model_digest: str, options: ScoreOptions, folder: Location) -> None:
        self._model, self._options, self._folder = model, options, folder
        self._reader = Reader(options.read.applied_to(model.spec), options.read, options.keep)
        settings = (options.precision, sorted(options.keep), options.summary, options.read.settings())
        self._recipe = digest(score_file.FORMAT_VERSION, model_digest, settings)
        if model.spec.columns.timeline:
            self._recipe = digest(self._recipe, str(self._reader.spec.windowing))
        if options.linear:
            self._recipe = digest(self._recipe, checksum(options.linear.weight.numpy().tobytes()))
        self._scorer: BatchScorer | None = None

    def key(self, shard: Shard) -> str:
        """Equal for two shards just when their scores are."""
        return digest(self._recipe, shard.identity)

    def gives_its_own_rows(self, shard: Shard) -> bool:
        """Videos give more."""
        return shard.cached or not self._reader.spec.windowing

    def file_name(self, shards: list[Shard]) -> str:
        return f"{digest(list(map(self.key, shards)))}.scores"

    def run(self, shards: list[Shard], device: torch.device) -> None:
        scorer = self._scorer_on(device)
        scores = self._score_together(scorer, [shard for shard in shards if shard.size <= SMALL_BYTES])
        if rest := [shard for shard in shards if shard not in scores]:
            scores |= self._score_each(scorer, rest)
        by_key = {self.key(shard): scorer.with_content(scores[shard]) for shard in shards}
        score_file.write(self._folder / self.file_name(shards), by_key, scorer.precision)

    def _scorer_on(self, device: torch.device) -> BatchScorer:
        with _BUILDING:
            if self._scorer is None:
                options = self._options
                model = Scorer(self._model, options.precision, device, options.summary)
                self._scorer = BatchScorer(model, options.keep, options.linear)
            return self._scorer

    def _score_each(self, scorer: BatchScorer, shards: list[Shard]) -> dict[Shard, ShardScores]:
        batches: Iterator[tuple[Shard, Rows]] = ((shard, rows) for shard in shards for rows in self._reader.rows(shard))
        if not shards[0].file.is_local:
            batches = read_ahead(batches)
        if scorer.compute.on_gpu:
            batches = gathered(batches, scorer.compute)
        pieces: dict[Shard, list[ShardScores]] = {shard: [] for shard in shards}
        for shard, rows in batches:
            if rows.rejected:
                pieces[shard].append(ShardScores(NO_ROWS, rows.rejected))
            if len(rows.table):
                pieces[shard].append(scorer.score(rows))
        return {shard: _joined(some) for shard, some in pieces.items()}

    def _score_together(self, scorer: BatchScorer, small: list[Shard]) -> dict[Shard, ShardScores]:
        """Of the shards that are alike and clean, and so can make one batch."""
        if len(small) < 2:
            return {}
        scores = {}
        for members in self._alike(small):
            together = scorer.score(joined(list(members.values())))
            if together.rejected:
                continue
            start = 0
            for shard, rows in members.items():
                scores[shard] = ShardScores(together.scored.slice(start, len(rows.table)), NO_ROWS)
                start += len(rows.table)
        return scores

    def _alike(self, small: list[Shard]) -> list[dict[Shard, Rows]]:
        is_local = small[0].file.is_local
        batches = map(self._only_batch, small) if is_local else in_threads(self._only_batch, small)
        by_type: dict[object, dict[Shard, Rows]] = {}
        for shard, rows in zip(small, batches, strict=True):
            if rows:
                by_type.setdefault(row_type(rows), {})[shard] = rows
        return list(by_type.values())

    def _only_batch(self, shard: Shard) -> Rows | None:
        with closing(self._reader.rows(shard)) as batches:
            rows, more = next(batches, None), next(batches, None)
        if not rows or more or rows.rejected or not 0 < rows.features.nbytes <= 2 * SMALL_BYTES:
            return None
        return replace(rows, features=rows.features.clone())  # a view would keep its whole row group in memory


def _joined(pieces: list[ShardScores]) -> ShardScores:
    scored = [piece.scored for piece in pieces if piece.scored]
    rejected = [piece.rejected for piece in pieces if piece.rejected]
    return ShardScores(
        pa.concat_tables(scored or [NO_ROWS], promote_options="permissive"),
        pa.concat_tables(rejected or [NO_ROWS], promote_options="permissive"),
    )
