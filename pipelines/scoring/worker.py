"""Score a task's shards where they are read, and save their scores in the workspace as one file a model."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
import torch

from heads.checksums import checksum
from heads.compute.precision import Precision
from heads.decoding import as_taken_by
from heads.model import Model
from heads.rows import Rows
from heads.scorer import Scorer
from pipelines.base.digest import digest
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import column_errors
from pipelines.quality.linear import LinearModel
from pipelines.quality.scaling import Scaling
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
    scaling: Scaling | None = None  # for the drift statistics


class ShardScorer:
    """One model's part of the work."""

    def __init__(self, model: Model, model_digest: str, options: ScoreOptions, folder: Location) -> None:
        self._model, self.options, self._folder = model, options, folder
        self.spec = options.read.applied_to(model.spec)
        settings = (options.precision, sorted(options.keep), options.summary, options.read.settings())
        self._recipe = digest(score_file.FORMAT_VERSION, model_digest, settings)
        if model.spec.columns.timeline:
            self._recipe = digest(self._recipe, str(self.spec.windowing))
        if options.linear:
            self._recipe = digest(self._recipe, checksum(options.linear.weight.numpy().tobytes()))
        if options.scaling:
            self._recipe = digest(self._recipe, checksum(options.scaling.mean.numpy().tobytes()))
        self._scorer: BatchScorer | None = None

    def key(self, shard: Shard) -> str:
        """Equal for two shards just when their scores are."""
        return digest(self._recipe, shard.identity)

    def way_of_reading(self) -> Hashable:
        """Equal for models that can share a read."""
        spec = self.spec
        return digest(spec.kind, spec.width, spec.options.of_cache(), str(spec.windowing), self.options.read.settings())

    def gives_its_own_rows(self, shard: Shard) -> bool:
        """Videos give more."""
        return shard.cached or not self.spec.windowing

    def file_name(self, shards: list[Shard]) -> str:
        return f"{digest(list(map(self.key, shards)))}.scores"

    def on(self, device: torch.device) -> BatchScorer:
        with _BUILDING:
            if self._scorer is None:
                options = self.options
                model = Scorer(self._model, options.precision, device, options.summary)
                self._scorer = BatchScorer(model, options.keep, options.linear, options.scaling)
            return self._scorer

    def score(self, rows: Rows, source: Location, device: torch.device) -> list[ShardScores]:
        with column_errors(source):
            rows = as_taken_by(self.spec, rows)
        pieces = [ShardScores(NO_ROWS, rows.rejected)] if rows.rejected else []
        return [*pieces, self.on(device).score(rows)] if len(rows.table) else pieces

    def save(self, pieces: dict[Shard, list[ShardScores]], device: torch.device) -> None:
        scorer = self.on(device)
        by_key = {self.key(shard): scorer.with_content(_joined(some)) for shard, some in pieces.items()}
        score_file.write(self._folder / self.file_name(list(pieces)), by_key, scorer.precision)


Pieces = dict[ShardScorer, dict[Shard, list[ShardScores]]]


class ScoreWorker:
    """Reads each shard once, for models that have one `way_of_reading`."""

    def __init__(self, scorers: Sequence[ShardScorer]) -> None:
        self._scorers = scorers
        kept = {name for scorer in scorers for name in scorer.options.keep}
        self._reader = Reader(scorers[0].spec.unfitted(), scorers[0].options.read, kept)

    def run(self, shards: list[Shard], device: torch.device) -> None:
        pieces: Pieces = {scorer: {shard: [] for shard in shards} for scorer in self._scorers}
        done = self._score_together([shard for shard in shards if shard.size <= SMALL_BYTES], pieces, device)
        if rest := [shard for shard in shards if shard not in done]:
            self._score_each(rest, pieces, device)
        for scorer in self._scorers:
            scorer.save(pieces[scorer], device)

    def _score_each(self, shards: list[Shard], pieces: Pieces, device: torch.device) -> None:
        batches: Iterator[tuple[Shard, Rows]] = ((shard, rows) for shard in shards for rows in self._reader.rows(shard))
        if not shards[0].file.is_local:
            batches = read_ahead(batches)
        if (compute := self._scorers[0].on(device).compute).on_gpu:
            batches = gathered(batches, compute)
        for shard, rows in batches:
            for scorer in self._scorers:
                pieces[scorer][shard] += scorer.score(rows, shard.file, device)

    def _score_together(self, small: list[Shard], pieces: Pieces, device: torch.device) -> set[Shard]:
        """Those shards that are alike and clean, and so can make one batch. Returns them."""
        done: set[Shard] = set()
        for members in self._alike(small) if len(small) > 1 else ():
            batch, source = joined(list(members.values())), next(iter(members)).file
            scores = {scorer: _joined(scorer.score(batch, source, device)) for scorer in self._scorers}
            if any(together.rejected for together in scores.values()):
                continue
            start = 0
            for shard, rows in members.items():
                for scorer, together in scores.items():
                    pieces[scorer][shard].append(ShardScores(together.scored.slice(start, len(rows.table)), NO_ROWS))
                start += len(rows.table)
            done.update(members)
        return done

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
    if len(pieces) == 1:
        return pieces[0]
    scored = [piece.scored for piece in pieces if piece.scored]
    rejected = [piece.rejected for piece in pieces if piece.rejected]
    return ShardScores(
        pa.concat_tables(scored or [NO_ROWS], promote_options="permissive"),
        pa.concat_tables(rejected or [NO_ROWS], promote_options="permissive"),
    )
