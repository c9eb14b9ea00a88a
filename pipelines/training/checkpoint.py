"""A training run's files in the workspace. Each is replaced whole, and one that is damaged counts as absent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from heads.checksums import DamagedError, checksum
from pipelines.registry.model_history import Epoch
from pipelines.storage.location import Location
from pipelines.storage.records import verified

Sections = dict[str, dict[str, Tensor]]
FORMAT_VERSION = 3


BEST, VAL = "best", "val"  # sections: the weights at the best check, and their logits for the validation rows
STATE = "state"


class Check(BaseModel):
    """One look at the validation rows. Without such rows, the end of an epoch."""

    epoch: int
    step: int
    conditioning: str
    loss: float | None = None
    unweighted_loss: float | None = None
    auroc: float | None = None
    average_precision: float | None = None


class TrialState(BaseModel):
    loss_sums: dict[str, list[float]]  # of this epoch so far, for each conditioning that is still in the race
    steps: int = 0
    seconds: float = 0.0
    best_of_epoch: Check | None = None
    best: Check | None = None
    history: list[Epoch] = Field(default_factory=list)  # an entry for each finished epoch
    error: str | None = None


class TrainState(BaseModel):
    """How far a run has come."""

    chunks: int
    trials: list[TrialState]
    epoch: int = 0  # how many are finished
    next_chunk: int = 0
    winner: int = 0  # of the trials, in a result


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
    def run_ids(self) -> Location:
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
    flat[STATE] = torch.frombuffer(bytearray(state.model_dump_json(exclude_none=True).encode()), dtype=torch.uint8)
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
