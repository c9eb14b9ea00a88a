"""The scores of some data: those that the workspace has saved, and the rest made now."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Self

import pyarrow as pa

from heads.checksums import DamagedError
from pipelines.adapters.pool import run_tasks
from pipelines.adapters.registry import Version
from pipelines.base.config import Workers
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.base.storage import digest, in_threads
from pipelines.data.bundle import Bundle
from pipelines.data.discovery import Data
from pipelines.data.part import Part, pack
from pipelines.data.rejects import with_source
from pipelines.stages.score_manifests import Manifest, Manifests
from pipelines.stages.session import Session
from pipelines.workers import score_file
from pipelines.workers.part_scorer import PartScorer, ScoreOptions
from pipelines.workers.score_file import PartScores, PartSummary

TASK_BYTES = 32 << 20
ATTEMPTS = 3  # a run that overlaps this one may prune a file just after it is made


class SavedScores:
    """Entering it scores whatever has no saved scores. Files that turn out lost or damaged are made again."""

    def __init__(
        self,
        session: Session,
        version: Version,
        bundle: Bundle,
        data: Data,
        options: ScoreOptions,
        *,
        use: str,
        purpose: object,
        rescore: bool = False,
        workers: Workers | None = None,
    ) -> None:
        self._cluster, self._workers, self._rescore = session.cluster, workers, rescore
        self._title = f"Scoring {data.roots[0].name} with {version}"
        self._manifests = Manifests(session.workspace.saved_scores(version.name))
        self._scorer = PartScorer(bundle.model, bundle.digest, options, self._manifests.scores_folder)
        self._keys = {part: self._scorer.key(part) for part in data.parts}
        self._manifest = Manifest(use, digest(purpose))
        self._file_of: dict[str, str] = {}
        self._summaries: dict[str, PartSummary] = {}
        self._made_now: set[str] = set()
        earlier = self._manifests.read_all()
        self._name, self._earlier = self._manifests.name_after(list(earlier)), list(filter(None, earlier.values()))

    def __enter__(self) -> Self:
        try:
            if not self._rescore:
                self._find_saved()
            self._make([part for part, key in self._keys.items() if key not in self._summaries])
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.parts = {part: self._summaries[key] for part, key in self._keys.items()}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._manifest.finished = True
            self._write_manifest()
        if kind is None or issubclass(kind, RiskheadsError):  # nights that keep being refused must not pile up
            self._manifests.prune()

    def origins(self) -> dict[Part, str]:
        return {part: part.arrival or summary.content for part, summary in self.parts.items()}

    @property
    def scored(self) -> int:
        return sum(summary.scored for summary in self.parts.values())

    @property
    def scored_now(self) -> int:
        return sum(summary.scored for part, summary in self.parts.items() if self._keys[part] in self._made_now)

    def tables(self) -> Iterator[tuple[Part, pa.Table]]:
        """The scored rows of each part that has some, in order."""
        wanted = [part for part, summary in self.parts.items() if summary.scored]
        return ((part, scores.scored) for part, scores in self._read(wanted))

    def rejected(self) -> dict[Part, pa.Table]:
        """The rejected rows of each part that has some."""
        wanted = [part for part, summary in self.parts.items() if summary.rejected]
        return {part: with_source(scores.rejected, part.file) for part, scores in self._read(wanted)}

    def _find_saved(self) -> None:
        present, wanted = self._manifests.scores_folder.files(), set(self._keys.values())
        for manifest in reversed(self._earlier):
            for file in manifest.files.keys() & present.keys():
                self._file_of |= dict.fromkeys(wanted.intersection(manifest.files[file]), file)
        self._summarise(set(self._file_of.values()))

    def _summarise(self, files: Collection[str]) -> None:
        def sound_summaries(file: str) -> dict[str, PartSummary]:
            with suppress(DamagedError):
                return score_file.summaries(self._manifests.scores_folder / file)
            return {}

        for file, found in zip(files, in_threads(sound_summaries, files), strict=True):
            self._summaries |= {key: summary for key, summary in found.items() if self._file_of.get(key) == file}

    def _make(self, parts: list[Part]) -> None:
        """Parts with the same key, such as the equal rows of two caches, are scored once."""
        todo = {self._keys[part]: part for part in parts}
        self._made_now.update(todo)
        for key in todo:
            self._summaries.pop(key, None)
        for _ in range(ATTEMPTS):
            tasks = {self._scorer.file_name(task): task for task in pack(todo.values(), TASK_BYTES)}
            self._file_of |= {self._keys[part]: file for file, task in tasks.items() for part in task}
            self._write_manifest()
            run_tasks(
                self._cluster,
                self._scorer,
                list(tasks.values()),
                self._title,
                writes_to=self._manifests.root,
                wants_gpu=True,
                workers=self._workers,
            )
            self._summarise(tasks)
            if not (todo := {key: part for key, part in todo.items() if key not in self._summaries}):
                break
        for part in parts:
            self._require_whole(part)

    def _require_whole(self, part: Part) -> None:
        if not (summary := self._summaries.get(self._keys[part])):
            raise self._not_saved(part)
        if part.rows and summary.scored + summary.rejected != part.rows[1] - part.rows[0]:
            raise DataError(
                f"{part.file} does not have the rows that were recorded for it.", "Import its sources into a new cache."
            )

    def _not_saved(self, part: Part) -> RiskheadsError:
        return RiskheadsError(
            f"The scores of {part.file} did not stay in {self._manifests.root}.",
            "Check that storage, and run the command again.",
        )

    def _write_manifest(self) -> None:
        self._manifest.files = {}
        for key, file in self._file_of.items():
            self._manifest.files.setdefault(file, []).append(key)
        self._manifests.write(self._name, self._manifest)

    def _read(self, parts: list[Part]) -> Iterator[tuple[Part, PartScores]]:
        runs = [list(run) for _, run in groupby(parts, lambda part: self._file_of[self._keys[part]])]
        ahead = 2 if self._manifests.root.is_local else 16
        for run, found in zip(runs, in_threads(self._sound_scores, (run[0] for run in runs), ahead), strict=True):
            for part in run:
                if self._keys[part] not in found:
                    found = self._recovered(part)
                yield part, found[self._keys[part]]

    def _sound_scores(self, part: Part) -> dict[str, PartScores]:
        """All those of the file that holds the part's; none if it is damaged."""
        with suppress(DamagedError):
            return score_file.read(self._manifests.scores_folder / self._file_of[self._keys[part]])
        return {}

    def _recovered(self, part: Part) -> dict[str, PartScores]:
        key = self._keys[part]
        for _ in range(ATTEMPTS):
            if key in (found := self._sound_scores(part)):
                return found
            lost = self._file_of[key]
            self._make([other for other in self._keys if self._file_of[self._keys[other]] == lost])
        raise self._not_saved(part)
