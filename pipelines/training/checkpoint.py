"""A training run's files in the workspace. Each is replaced whole, and one that is damaged counts as absent."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from heads.checksums import DamagedError, checksum
from pipelines.storage.location import Location
from pipelines.storage.records import verified

Sections = dict[str, dict[str, Tensor]]
FORMAT_VERSION = 2


@dataclass
class TrainState:
    """How far a run has come. `history` has one entry for each finished epoch."""

    windows: int
    window: int = 0
    loss_sums: list[float] = field(default_factory=list)  # of this epoch so far
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @property
    def checkpoint(self) -> Location:
        return self.root / "checkpoint"

    @property
    def result(self) -> Location:
        return self.root / "result"

    @property
    def progress(self) -> Location:
        return self.root / "progress.json"


def save(file: Location, position: TrainState, sections: Mapping[str, Mapping[str, Tensor]]) -> None:
    flat = {
        f"{part}/{name}": value.cpu().contiguous()
        for part, values in sections.items()
        for name, value in values.items()
    }
    flat["position"] = torch.frombuffer(bytearray(json.dumps(asdict(position)).encode()), dtype=torch.uint8)
    with file.staged() as staged:
        try:
            safetensors.torch.save_file(flat, staged)
        except safetensors.SafetensorError as error:  # a full disk, say
            raise OSError(f"Can't write {file}: {error}") from error
        with pa.memory_map(str(staged)) as written, staged.open("ab") as end:
            end.write(checksum(written.read_buffer()).encode())


def load(file: Location) -> tuple[TrainState, Sections] | None:
    try:
        flat = safetensors.torch.load(bytes(verified(file.read())))
    except (FileNotFoundError, DamagedError):
        return None
    position = TrainState(**json.loads(flat.pop("position").numpy().tobytes()))
    sections: Sections = {}
    for key, value in flat.items():
        part, _, name = key.partition("/")
        sections.setdefault(part, {})[name] = value
    return position, sections
