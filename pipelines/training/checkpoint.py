"""A training run's files in the workspace. Each is replaced whole, and one that is damaged counts as absent."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from heads.checksums import DamagedError, checksum
from pipelines.registry.model_history import Epoch
from pipelines.storage.location import Location
from pipelines.storage.records import verified

Sections = dict[str, dict[str, Tensor]]
FORMAT_VERSION = 2


# Sections besides the learner's: the best epoch's weights, its validation logits, and statistics of training rows.
BEST, VAL, SAMPLE = "best", "val", "sample"
STATS = "signature"  # in SAMPLE
STATE = "position"


class TrainState(BaseModel):
    """How far a run has come. `history` has one entry for each finished epoch."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    chunks: int = Field(alias="windows")
    next_chunk: int = Field(0, alias="window")
    loss_sums: list[float] = Field(default_factory=list)  # of this epoch so far
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[Epoch] = Field(default_factory=list)

    @property
    def best(self) -> Epoch:
        return self.history[self.best_epoch - 1]


class Checkpoint(NamedTuple):
    state: TrainState
    sections: Sections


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
    def run_id(self) -> Location:
        return self.root / "run.json"

    @property
    def progress(self) -> Location:
        return self.root / "progress.json"


def save(file: Location, state: TrainState, sections: Mapping[str, Mapping[str, Tensor]]) -> None:
    flat = {
        f"{section}/{name}": value.cpu().contiguous()
        for section, values in sections.items()
        for name, value in values.items()
    }
    stored = state.model_dump() | {"history": [epoch.to_dict() for epoch in state.history]}
    flat[STATE] = torch.frombuffer(bytearray(json.dumps(stored).encode()), dtype=torch.uint8)
    with file.staged() as staged:
        try:
            safetensors.torch.save_file(flat, staged)
        except safetensors.SafetensorError as error:  # a full disk, say
            raise OSError(f"Can't write {file}: {error}") from error
        with pa.memory_map(str(staged)) as written, staged.open("ab") as end:
            end.write(checksum(written.read_buffer()).encode())


def load(file: Location) -> Checkpoint | None:
    try:
        flat = safetensors.torch.load(bytes(verified(file.read())))
    except (FileNotFoundError, DamagedError):
        return None
    state = TrainState.model_validate_json(flat.pop(STATE).numpy().tobytes())
    sections: Sections = {}
    for key, value in flat.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = value
    return Checkpoint(state, sections)
