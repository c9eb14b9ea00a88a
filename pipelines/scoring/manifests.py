"""The manifests of a model's saved scores. They alone say what is saved, and what is still needed.

A run writes its manifest before it scores, naming the file that has, or will have, each of its shards. So a killed
run's work is found again, and a file that no manifest names can be deleted.
"""

import re
import uuid
from dataclasses import asdict, dataclass, field

from heads.checksums import encode_record
from pipelines.scoring.score_file import FORMAT_VERSION
from pipelines.storage.location import DAY, STAGED_NAME, Location, age, modified_at
from pipelines.storage.records import read_derived
from pipelines.storage.threads import in_threads

# Of each use, so that neither evaluations nor experiments evict what the nights need.
PURPOSES_KEPT = 5
MANIFEST_NAME = re.compile(r"(\d{12})-[0-9a-f]{8}\.json")
SCORES_NAME = re.compile(r"[0-9a-f]{32}\.scores")
FOLDERS_OF_VERSION_1 = ("parts", "claims", "published")  # their packs may hold one shard's scores as another's


@dataclass
class Manifest:
    use: str  # evaluations, `score`, or one entry of a nightly file
    purpose: str  # a later run with the same one takes this one's place
    files: dict[str, list[str]] = field(default_factory=dict)  # the keys of the shards that each holds
    finished: bool = False


class Manifests:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.scores_folder = root / "files"
        self._folder = root / "manifests"

    def read_all(self) -> dict[str, Manifest | None]:
        """Newest first. A damaged one is None, and costs only the scoring of its shards again."""
        names = sorted(filter(MANIFEST_NAME.fullmatch, self._folder.files()), reverse=True)
        return dict(zip(names, in_threads(self._read, names), strict=True))

    def _read(self, name: str) -> Manifest | None:
        stored = read_derived(self._folder / name, FORMAT_VERSION)
        if not stored:
            return None
        return Manifest(stored["use"], stored["purpose"], stored["files"], stored["finished"])

    def name_after(self, names: list[str]) -> str:
        taken = [int(name.partition("-")[0]) for name in names]
        serial = max(taken, default=0) + 1
        return f"{serial:012d}-{uuid.uuid4().hex[:8]}.json"

    def write(self, name: str, manifest: Manifest) -> None:
        (self._folder / name).write(encode_record(asdict(manifest), FORMAT_VERSION))

    def prune(self) -> None:
        files = self.scores_folder.entries()  # listed before the manifests, so that each one's manifest is seen
        manifests = self.read_all()
        kept = _worth_keeping({name: manifest for name, manifest in manifests.items() if manifest})
        needed = {file for manifest in kept.values() for file in manifest.files}
        now = max(map(modified_at, self._folder.files().values()), default=0)
        unwanted = [self._folder / name for name in manifests if name not in kept]
        for info in files:
            is_abandoned = STAGED_NAME.fullmatch(info.base_name) and age(info, now) > DAY
            if is_abandoned or (SCORES_NAME.fullmatch(info.base_name) and info.base_name not in needed):
                unwanted.append(self.scores_folder / info.base_name)
        list(in_threads(Location.delete, unwanted))
        self.drop_version_1()

    def drop_version_1(self) -> None:
        for entry in self.root.entries():
            if entry.base_name in FOLDERS_OF_VERSION_1:
                self.root.at(entry.path).delete_folder()


def _worth_keeping(newest_first: dict[str, Manifest]) -> dict[str, Manifest]:
    """For each use, the last finished run of a few purposes, and a few runs that no finished one has overtaken."""
    kept: dict[str, Manifest] = {}
    overtaken: set[tuple[str, str]] = set()
    for name, manifest in newest_first.items():
        if (manifest.use, manifest.purpose) in overtaken:
            continue
        alike = [one for one in kept.values() if one.use == manifest.use and one.finished == manifest.finished]
        if len(alike) < PURPOSES_KEPT:
            kept[name] = manifest
        if manifest.finished:
            overtaken.add((manifest.use, manifest.purpose))
    return kept
