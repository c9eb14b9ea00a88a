"""A model's saved scores in the workspace: what is there, what is missing, and what may go.

A run claims the files that it needs before it looks for them, and pruning spares whatever is claimed.
"""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from heads.specs import HeadSpec
from pipelines.adapters.pool import run_tasks
from pipelines.adapters.registry import Version
from pipelines.base.config import Workers
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.base.storage import DAY, STAGED_NAME, Location, age, digest, in_threads
from pipelines.data.bundle import Bundle
from pipelines.data.discovery import Data
from pipelines.data.part import Part, pack
from pipelines.data.reader import fit_to_data, require_backbone
from pipelines.data.rejects import join_rejects, with_source
from pipelines.stages.session import Session
from pipelines.workers.part_scorer import PartScorer, ScoreOptions
from pipelines.workers.saved_part import SavedPart, rejects_of

TASK_BYTES = 32 << 20
FINISHED_CLAIMS_KEPT = 5
UNFINISHED_CLAIM_SECONDS = 3 * DAY
OUR_FILE = re.compile(r"[0-9a-f]{32}\.parquet")


@dataclass(frozen=True)
class SavedScores:
    parts: dict[Part, SavedPart]
    schemas: dict[pa.Schema, Location]  # the distinct ones among parts with scored rows, each with a source
    fresh: set[Part]

    @property
    def scored(self) -> int:
        return sum(saved.scored for saved in self.parts.values())

    def tables(self) -> Iterator[tuple[Part, pa.Table]]:
        """The scored rows of each part that has some, in order."""
        wanted = [(part, saved) for part, saved in self.parts.items() if saved.scored]
        ahead = 2 if any(saved.file.is_local for _, saved in wanted[:1]) else 16
        return in_threads(lambda item: (item[0], item[1].read()[: item[1].scored]), wanted, ahead)

    def rejected(self, spec: HeadSpec) -> pa.Table:
        def read(item: tuple[Part, SavedPart]) -> pa.Table:
            return with_source(rejects_of(spec, item[1]), item[0].file)

        return join_rejects(spec, in_threads(read, [item for item in self.parts.items() if item[1].rejected]))


def require_fit(bundle: Bundle, data: Data, options: ScoreOptions) -> None:
    _, backbone = fit_to_data(bundle.model.spec, data, options.read)
    require_backbone(data, backbone, bundle.model.backbone)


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
    scorer = PartScorer(bundle.model, bundle.digest, options, root / "parts")
    files = {part: scorer.file_for(part) for part in data.parts}
    names = [file.name for file in files.values()]
    claim = root / "claims" / f"running-{uuid.uuid4().hex}.json"
    claim.write_json(names)
    present = {} if rescore else (root / "parts").files()
    schemas: dict[pa.Schema, Location] = {}

    def find(parts: Sequence[Part]) -> dict[Part, SavedPart]:
        found = {}
        for part, hit in zip(parts, in_threads(SavedPart.find, (files[part] for part in parts)), strict=True):
            if hit:
                found[part] = hit[0]
                schemas.update({hit[1]: part.file} if hit[0].scored else {})
        return found

    saved = find([part for part, file in files.items() if file.name in present])
    todo = [part for part in files if part not in saved]
    run_tasks(
        session.cluster,
        scorer,
        pack(todo, TASK_BYTES),
        f"Scoring with {version}",
        writes_to=root,
        wants_gpu=True,
        workers=workers,
    )
    saved |= find(todo)
    for part in files:
        if part not in saved:
            raise RiskheadsError(f"The scores of {part.file} did not reach {root}.", "Run the command again.")
        if part.rows and saved[part].scored + saved[part].rejected != part.rows[1] - part.rows[0]:
            raise DataError(
                f"{part.file} does not have the rows that were recorded for it.", "Import its source again."
            )
    yield SavedScores({part: saved[part] for part in files}, schemas, set(todo))
    (root / "claims" / f"finished-{digest(purpose)}.json").write_json(names)
    claim.delete()
    _prune(root)


def _prune(root: Location) -> None:
    parts = (root / "parts").entries()  # listed before the claims, so that each one's claim is seen
    now, claimed, finished = time.time(), set(), 0
    for info in sorted((root / "claims").files().values(), key=lambda info: -info.mtime_ns):
        claim = root.at(info.path)
        finished += info.base_name.startswith("finished-")
        if (info.base_name.startswith("finished-") and finished > FINISHED_CLAIMS_KEPT) or (
            info.base_name.startswith("running-") and age(info, now) > UNFINISHED_CLAIM_SECONDS
        ):
            claim.delete()
        elif info.base_name.startswith(("finished-", "running-")):
            names = claim.read_json()
            if names is None:  # its run has just finished, under a claim that we did not list
                return
            claimed.update(names)
    stale = [info for info in parts if STAGED_NAME.fullmatch(info.base_name) and age(info, now) > DAY]
    unclaimed = [info for info in parts if OUR_FILE.fullmatch(info.base_name) and info.base_name not in claimed]
    list(in_threads(Location.delete, (root.at(info.path) for info in stale + unclaimed)))
