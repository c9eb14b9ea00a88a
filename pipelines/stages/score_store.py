"""A model's saved scores in the workspace: finding those that are there, and making those that are missing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import pyarrow as pa

from heads.specs import HeadSpec
from pipelines.adapters.pool import run_tasks
from pipelines.adapters.registry import Version
from pipelines.base.config import Workers
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.base.storage import Location, in_threads
from pipelines.data.bundle import Bundle
from pipelines.data.discovery import Data
from pipelines.data.part import Part, pack
from pipelines.data.rejects import join_rejects, with_source
from pipelines.stages.score_claims import Claim
from pipelines.stages.session import Session
from pipelines.workers import saved_part
from pipelines.workers.part_scorer import PartScorer, ScoreOptions
from pipelines.workers.saved_part import PACK, SavedPart, own_file

TASK_BYTES = 32 << 20


@dataclass(frozen=True)
class SavedScores:
    parts: dict[Part, SavedPart]
    fresh: set[Part]

    @property
    def scored(self) -> int:
        return sum(saved.scored for saved in self.parts.values())

    def tables(self) -> Iterator[tuple[Part, pa.Table]]:
        """The scored rows of each part that has some, in order."""
        wanted = [(part, saved) for part, saved in self.parts.items() if saved.scored]
        runs = [(file, list(run)) for file, run in groupby(wanted, lambda item: item[1].file)]
        ahead = 2 if runs and runs[0][0].is_local else 16
        for (_, run), table in zip(runs, in_threads(saved_part.read, (file for file, _ in runs), ahead), strict=True):
            yield from ((part, table.slice(saved.start, saved.scored)) for part, saved in run)

    def rejected(self, spec: HeadSpec) -> pa.Table:
        def read(item: tuple[Part, SavedPart]) -> pa.Table:
            return with_source(saved_part.rejects_of(spec, item[1]), item[0].file)

        return join_rejects(spec, in_threads(read, [item for item in self.parts.items() if item[1].rejected]))


@contextmanager
def saved_scores(
    session: Session,
    version: Version,
    bundle: Bundle,
    data: Data,
    options: ScoreOptions,
    *,
    purpose: object,
    rescore: bool = False,
    workers: Workers | None = None,
) -> Iterator[SavedScores]:
    """Score whatever of `data` has no saved scores. A later run with the same `purpose` retires this one's claim."""
    root = session.workspace.saved_scores(version.name)
    folder = root / "parts"
    scorer = PartScorer(bundle.model, bundle.digest, options, folder)
    keys = {part: scorer.key(part) for part in data.parts}
    claim = Claim(folder, [*map(own_file, keys.values()), *(name for name in folder.files() if name.startswith(PACK))])
    saved = {} if rescore else _find(folder, keys.values())
    todo = [part for part, key in keys.items() if key not in saved]
    title = f"Scoring {data.roots[0].name} with {version}"
    run_tasks(session.cluster, scorer, pack(todo, TASK_BYTES), title, writes_to=root, wants_gpu=True, workers=workers)
    saved |= _find(folder, [keys[part] for part in todo]) if todo else {}
    for part, key in keys.items():
        if key not in saved:
            raise RiskheadsError(f"The scores of {part.file} did not reach {root}.", "Run the command again.")
        if part.rows and saved[key].scored + saved[key].rejected != part.rows[1] - part.rows[0]:
            raise DataError(
                f"{part.file} does not have the rows that were recorded for it.", "Import its source again."
            )
    yield SavedScores({part: saved[key] for part, key in keys.items()}, set(todo))
    claim.finish(purpose, {entry.file.name for entry in saved.values()})


def _find(folder: Location, keys: Iterable[str]) -> dict[str, SavedPart]:
    """Of several files that hold a part, the newest counts."""
    wanted = set(map(own_file, keys))
    files = sorted(folder.files().values(), key=lambda info: info.mtime_ns)
    candidates = (folder / info.base_name for info in files if info.base_name in wanted or PACK in info.base_name)
    held = in_threads(saved_part.parts_in, candidates)
    return {key: entry for entries in held for key, entry in entries.items() if own_file(key) in wanted}
