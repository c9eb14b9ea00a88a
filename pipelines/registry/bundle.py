"""A registered model's data files: the head, what its data looked like, and the rows that it saw."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
import safetensors.torch

from heads.checksums import DamagedError, UnknownFormatError, checksum
from heads.model import CARD_FILE, WEIGHTS_FILE, Model
from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.keys.seen import SeenRows
from pipelines.quality.linear import LinearModel
from pipelines.quality.scaling import Scaling
from pipelines.registry.model_history import Distribution, Epoch, Reference, TrainingRecord

SEEN_FILE, REFERENCE_FILE, HISTORY_FILE = "seen.parquet", "reference.json", "history.json"
TRAINING_FILE, LINEAR_FILE, SCALING_FILE = "training.json", "linear.safetensors", "scaling.safetensors"
REPLACE_IT = (
    "Restore them from a backup. Or repeat the `train` or `register` that made it, which gives a new version, "
    "and `promote --force` that or another one."
)


@dataclass(frozen=True)
class Bundle:
    """What is served. The seen rows are kept apart from it, since their hashes give guessable ids away."""

    model: Model
    reference: Reference = field(default_factory=dict)  # for drift
    history: list[Epoch] = field(default_factory=list)
    training: TrainingRecord = field(default_factory=TrainingRecord)
    linear: LinearModel | None = None  # the baseline
    scaling: Scaling | None = None  # of its training rows' typical vectors
    digest: str = ""  # of what decides its scores; known once it has been stored

    def save(self, folder: Path) -> None:
        self.model.save(folder)
        (folder / REFERENCE_FILE).write_text(json.dumps({name: one.to_dict() for name, one in self.reference.items()}))
        (folder / HISTORY_FILE).write_text(json.dumps([epoch.to_dict() for epoch in self.history]))
        (folder / TRAINING_FILE).write_text(json.dumps(self.training.to_dict()))
        for file, part in ((LINEAR_FILE, self.linear), (SCALING_FILE, self.scaling)):
            if part:
                tensors = {name: values.contiguous() for name, values in vars(part).items()}
                (folder / file).write_bytes(safetensors.torch.save(tensors))

    @classmethod
    def load(cls, folder: Path, name: object, expected: Mapping[str, str]) -> Self:
        """`expected` has the checksums of its files, if they are known."""
        with _opening(name):
            model, found = Model.load(folder), _verified(folder, expected)
            measures = json.loads((folder / REFERENCE_FILE).read_bytes())
            reference = {name: Distribution.model_validate(stored) for name, stored in dict(measures).items()}
            history = [Epoch.model_validate(stored) for stored in json.loads((folder / HISTORY_FILE).read_bytes())]
            training, linear, scaling = TrainingRecord(), None, None
            stored = found.keys() | expected.keys()
            if TRAINING_FILE in stored:
                training = TrainingRecord.model_validate_json((folder / TRAINING_FILE).read_bytes())
            if LINEAR_FILE in stored:
                linear = LinearModel(**safetensors.torch.load((folder / LINEAR_FILE).read_bytes()))
            if SCALING_FILE in stored:
                scaling = Scaling(**safetensors.torch.load((folder / SCALING_FILE).read_bytes()))
        return cls(model, reference, history, training, linear, scaling, digest(found[CARD_FILE], found[WEIGHTS_FILE]))


def save_seen(seen: SeenRows, folder: Path) -> None:
    traits = {"as_spelt": seen.as_spelt, "is_partial": seen.is_partial}
    table = pa.table({"mark": seen.hashes}, metadata={name: "true" for name, holds in traits.items() if holds})
    pq.write_table(table, folder / SEEN_FILE, use_dictionary=False, write_page_checksum=True)


def load_seen(folder: Path, name: object, expected: Mapping[str, str], as_spelt: bool) -> SeenRows:
    with _opening(name):
        _verified(folder, expected)
        table = pq.ParquetFile(folder / SEEN_FILE, page_checksum_verification=True).read()
        traits = table.schema.metadata or {}
        return SeenRows(table["mark"].to_numpy(), as_spelt or b"as_spelt" in traits, b"is_partial" in traits)


def checksums_in(folder: Path) -> dict[str, str]:
    return {file.name: checksum(file.read_bytes()) for file in sorted(folder.iterdir()) if file.is_file()}


def _verified(folder: Path, expected: Mapping[str, str]) -> dict[str, str]:
    found = checksums_in(folder)
    if wrong := [name for name in found if expected.get(name, found[name]) != found[name]]:
        raise DamagedError(f"{wrong[0]} fails its checksum")
    return found


@contextmanager
def _opening(name: object) -> Iterator[None]:
    try:
        yield
    except UnknownFormatError as error:
        raise DataError(
            f"Can't open {name}: {error}.", f"Upgrade riskheads. If its files are damaged: {REPLACE_IT}"
        ) from error
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DataError(f"The files of {name} are damaged: {error}.", REPLACE_IT) from error
