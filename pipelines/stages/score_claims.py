"""Which saved scores are still needed.

A run claims the files that it may use before it looks for them, and pruning spares whatever is claimed.
"""

import re
import time
import uuid
from collections.abc import Iterable

from pipelines.base.storage import DAY, STAGED_NAME, Location, age, digest, in_threads
from pipelines.workers.saved_part import PACK

RUNNING, FINISHED = "running-", "finished-"
FINISHED_CLAIMS_KEPT = 5
RUNNING_CLAIM_SECONDS = 3 * DAY
OUR_FILE = re.compile(rf"({PACK})?[0-9a-f]{{32}}\.parquet")


class Claim:
    def __init__(self, files: Location, names: Iterable[str]) -> None:
        self._files, self._claims = files, files.parent / "claims"
        self._running = self._claims / f"{RUNNING}{uuid.uuid4().hex}.json"
        self._running.write_json(list(names))

    def finish(self, purpose: object, used: Iterable[str]) -> None:
        """Keep the `used` files in place of those that the last run with this `purpose` used."""
        (self._claims / f"{FINISHED}{digest(purpose)}.json").write_json(list(used))
        self._running.delete()
        self._prune()

    def _prune(self) -> None:
        files = self._files.entries()  # listed before the claims, so that each one's claim is seen
        now, claims = time.time(), sorted(self._claims.files().values(), key=lambda info: -info.mtime_ns)
        running, finished = ([c for c in claims if c.base_name.startswith(kind)] for kind in (RUNNING, FINISHED))
        live = [claim for claim in running if age(claim, now) <= RUNNING_CLAIM_SECONDS]
        claimed: set[str] = set()
        for claim in live + finished[:FINISHED_CLAIMS_KEPT]:
            if (names := self._claims.at(claim.path).read_json()) is None:
                return  # its run has just finished, under a claim that we did not list
            claimed.update(names)
        if live:  # a run can't name its packs before it has written them
            claimed.update(f.base_name for f in files if PACK in f.base_name and f.mtime_ns >= live[-1].mtime_ns)
        unwanted = running[len(live) :] + finished[FINISHED_CLAIMS_KEPT:]
        unwanted += [file for file in files if STAGED_NAME.fullmatch(file.base_name) and age(file, now) > DAY]
        unwanted += [file for file in files if OUR_FILE.fullmatch(file.base_name) and file.base_name not in claimed]
        list(in_threads(Location.delete, (self._files.at(info.path) for info in unwanted)))
