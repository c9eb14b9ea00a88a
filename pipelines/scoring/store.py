"""The scores of some data: those that the workspace has saved, and the rest made now."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import pyarrow as pa

from heads.checksums import DamagedError
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.features.cache.erased import RowsForgotten
from pipelines.features.discovery import Data
from pipelines.features.rejects import with_source
from pipelines.registry.bundle import Bundle
from pipelines.registry.records import Version
from pipelines.runtime.pool import run_tasks
from pipelines.runtime.workers import Workers
from pipelines.scoring import score_file
from pipelines.scoring.manifests import Manifest, Manifests
from pipelines.scoring.score_file import ShardScores, ShardSummary
from pipelines.scoring.worker import ScoreOptions, ScoreWorker, ShardScorer
from pipelines.session import Session
from pipelines.storage.shard import Shard, pack
from pipelines.storage.threads import in_threads

TASK_BYTES = 32 << 20
ATTEMPTS = 3  # a run that overlaps this one may prune a file just after it is made


@dataclass(frozen=True)
class Saving:
    """What scores are saved for, as a Manifest has it."""

    use: str
    purpose: object
    rescore: bool = False
    made_tonight: Collection[str] = ()  # the keys that this run has scored already, beside other models


class SavedScores:
    """Entering it scores whatever has no saved scores. Files that turn out lost or damaged are made again."""

    def __init__(
        self,
        session: Session,
        version: Version,
        bundle: Bundle,
        data: Data,
        options: ScoreOptions,
        saving: Saving,
        workers: Workers | None = None,
    ) -> None:
        self._cluster, self._workers, self._rescore = session.cluster, workers, saving.rescore
        self.data, self.keep, self._version = data, options.keep, version
        options = replace(options, scaling=bundle.scaling)
        self._manifests = Manifests(session.workspace.saved_scores(version.name))
        self._scorer = ShardScorer(bundle.model, bundle.digest, options, self._manifests.scores_folder)
        self._keys = {shard: self._scorer.key(shard) for shard in data.shards}
        self._manifest = Manifest(saving.use, digest(saving.purpose))
        self._file_of: dict[str, str] = {}
        self._summaries: dict[str, ShardSummary] = {}
        self.made_now = set(saving.made_tonight)
        earlier = self._manifests.read_all()
        self._name = self._manifests.name_after(list(earlier))
        self._earlier = [manifest for manifest in earlier.values() if manifest]

    def __enter__(self) -> Self:
        try:
            if not self._rescore:
                self._find_saved()
            self._make(self._unsaved())
            self.data.require_current()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.shards = {shard: self._summaries[key] for shard, key in self._keys.items()}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is RowsForgotten:
            self._discard_made()
        if kind is None:
            self._manifest.finished = True
            self._write_manifest()
        if kind is None or issubclass(kind, RiskheadsError):  # nights that keep being refused must not pile up
            self._manifests.prune()

    def origins(self) -> dict[Shard, str]:
        return {shard: shard.arrival or summary.content for shard, summary in self.shards.items()}

    @property
    def scored(self) -> int:
        return sum(summary.scored for summary in self.shards.values())

    @property
    def rows_in(self) -> int:
        return sum(summary.scored + summary.rejected for summary in self.shards.values())

    @property
    def precisions(self) -> list[str]:
        return sorted({summary.precision for summary in self.shards.values() if summary.scored})

    @property
    def scored_now(self) -> int:
        return sum(summary.scored for shard, summary in self.shards.items() if self._keys[shard] in self.made_now)

    def tables(self) -> Iterator[tuple[Shard, pa.Table]]:
        """The scored rows of each shard that has some, in order."""
        wanted = [shard for shard, summary in self.shards.items() if summary.scored]
        return ((shard, scores.scored) for shard, scores in self._read(wanted))

    def rejected(self) -> dict[Shard, pa.Table]:
        """The rejected rows of each shard that has some."""
        wanted = [shard for shard, summary in self.shards.items() if summary.rejected]
        return {shard: with_source(scores.rejected, shard.file) for shard, scores in self._read(wanted)}

    @staticmethod
    def make_together(stores: Sequence["SavedScores"]) -> None:
        """Score what several models lack of the same data from one read, for each to find when it is entered."""
        needing: dict[Shard, list[SavedScores]] = defaultdict(list)
        for store in stores:
            store._find_saved()
            for shard in {store._keys[shard]: shard for shard in store._unsaved()}.values():
                needing[shard].append(store)
        by_sharers: dict[tuple[SavedScores, ...], list[Shard]] = defaultdict(list)
        for shard, some in needing.items():
            by_sharers[tuple(some)].append(shard)
        try:
            for sharers, shards in by_sharers.items():
                SavedScores._run(sharers, pack(shards, TASK_BYTES))
            stores[0].data.require_current()
        except RowsForgotten:
            for store in stores:
                store._discard_made()
            raise

    def _discard_made(self) -> None:
        """They may have been written after `forget` went through the workspace."""
        for file in {self._file_of[key] for key in self.made_now & self._file_of.keys()}:
            (self._manifests.scores_folder / file).delete()

    @staticmethod
    def _run(stores: Sequence["SavedScores"], tasks: list[list[Shard]]) -> None:
        for store in stores:
            store._expect(tasks)
        first, models = stores[0], " and ".join(str(store._version) for store in stores)
        run_tasks(
            first._cluster,
            ScoreWorker([store._scorer for store in stores]),
            tasks,
            f"Scoring {first.data.roots[0].name} with {models}",
            writes_to=first._manifests.root,
            wants_gpu=True,
            workers=first._workers,
        )

    def way_of_reading(self) -> object:
        return self.data.digest, self._scorer.way_of_reading()

    def identity(self) -> str:
        """Equal for two that would write the same files."""
        return digest(self._manifests.root, list(self._keys.values()))

    def _unsaved(self) -> list[Shard]:
        return [shard for shard, key in self._keys.items() if key not in self._summaries]

    def _expect(self, tasks: list[list[Shard]]) -> None:
        for task in tasks:
            keys = [self._keys[shard] for shard in task]
            self._file_of |= dict.fromkeys(keys, self._scorer.file_name(task))
            self.made_now.update(keys)
        self._write_manifest()

    def _find_saved(self) -> None:
        present, wanted = self._manifests.scores_folder.files(), set(self._keys.values())
        for manifest in reversed(self._earlier):
            for file in manifest.files.keys() & present.keys():
                self._file_of |= dict.fromkeys(wanted.intersection(manifest.files[file]), file)
        self._summarise(set(self._file_of.values()))

    def _summarise(self, files: Collection[str]) -> None:
        def sound_summaries(file: str) -> dict[str, ShardSummary]:
            with suppress(DamagedError):
                return score_file.summaries(self._manifests.scores_folder / file)
            return {}

        for file, found in zip(files, in_threads(sound_summaries, files), strict=True):
            self._summaries |= {key: summary for key, summary in found.items() if self._file_of.get(key) == file}

    def _make(self, shards: list[Shard]) -> None:
        """Parts with the same key, such as the equal rows of two caches, are scored once."""
        todo = {self._keys[shard]: shard for shard in shards}
        for key in todo:
            self._summaries.pop(key, None)
        for _ in range(ATTEMPTS):
            tasks = pack(todo.values(), TASK_BYTES)
            self._run([self], tasks)
            self._summarise([self._scorer.file_name(task) for task in tasks])
            if not (todo := {key: shard for key, shard in todo.items() if key not in self._summaries}):
                break
        for shard in shards:
            self._require_whole(shard)

    def _require_whole(self, shard: Shard) -> None:
        if not (summary := self._summaries.get(self._keys[shard])):
            raise self._not_saved(shard)
        expected = shard.rows if self._scorer.gives_its_own_rows(shard) else None
        if expected and summary.scored + summary.rejected != expected.stop - expected.start:
            raise DataError(
                f"{shard.file} does not have the rows that were recorded for it.",
                "Import its sources into a new cache.",
            )

    def _not_saved(self, shard: Shard) -> RiskheadsError:
        return RiskheadsError(
            f"The scores of {shard.file} did not stay in {self._manifests.root}.",
            "Check that storage, and run the command again.",
        )

    def _write_manifest(self) -> None:
        self._manifest.files = {}
        for key, file in self._file_of.items():
            self._manifest.files.setdefault(file, []).append(key)
        self._manifests.write(self._name, self._manifest)

    def _file_with(self, shard: Shard) -> str:
        return self._file_of[self._keys[shard]]

    def _read(self, shards: list[Shard]) -> Iterator[tuple[Shard, ShardScores]]:
        runs = [list(run) for _, run in groupby(shards, self._file_with)]
        ahead = 2 if self._manifests.root.is_local else 16
        files = in_threads(self._sound_scores, (run[0] for run in runs), ahead)
        for run, found in zip(runs, files, strict=True):
            for shard in run:
                if self._keys[shard] not in found:
                    found = self._recovered(shard)
                yield shard, found[self._keys[shard]]

    def _sound_scores(self, shard: Shard) -> dict[str, ShardScores]:
        """All those of the file that holds the shard's; none if it is damaged."""
        with suppress(DamagedError):
            return score_file.read(self._manifests.scores_folder / self._file_with(shard))
        return {}

    def _recovered(self, shard: Shard) -> dict[str, ShardScores]:
        key = self._keys[shard]
        for _ in range(ATTEMPTS):
            if key in (found := self._sound_scores(shard)):
                return found
            lost = self._file_of[key]
            self._make([other for other in self._keys if self._file_with(other) == lost])
        raise self._not_saved(shard)
