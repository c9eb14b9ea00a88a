"""A training run's files in the workspace. Each is replaced whole, so any that exists can be trusted."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from pipelines.base.storage import Location

Sections = dict[str, dict[str, Tensor]]
FORMAT_VERSION = 1


@dataclass
class Position:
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
        return self.root / "checkpoint.safetensors"

    @property
    def result(self) -> Location:
        return self.root / "result.safetensors"

    @property
    def progress(self) -> Location:
        return self.root / "progress.json"


def save(file: Location, position: Position, sections: Mapping[str, Mapping[str, Tensor]]) -> None:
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


def load(file: Location) -> tuple[Position, Sections] | None:
    if not file.exists():
        return None
    flat = safetensors.torch.load(file.read())
    position = Position(**json.loads(flat.pop("position").numpy().tobytes()))
    sections: Sections = {}
    for key, value in flat.items():
        part, _, name = key.partition("/")
        sections.setdefault(part, {})[name] = value
    return position, sections
