"""A trained head as it is stored: weights.safetensors and model.json in one folder."""

from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn

from heads.catalog import HEADS
from heads.checksums import VERSION, DamagedError, UnknownFormatError, checksum, decode_record, encode_record
from heads.spec import HeadSpec

FORMAT_VERSION = 2
WEIGHTS_FILE = "weights.safetensors"
CARD_FILE = "model.json"
_BUILDING = Lock()


@dataclass(frozen=True)
class Model:
    spec: HeadSpec
    weights: dict[str, Tensor]
    backbone: str | None = None

    def head(self) -> nn.Module:
        """The head with these weights, loaded strictly, in eval mode."""
        with _BUILDING, torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            head = self.spec.task.build().float()  # whatever the caller's default dtype
        head.load_state_dict(self.weights)
        return head.eval()

    def weights_checksum(self) -> str:
        return checksum(safetensors.torch.save(self.weights))

    def save(self, folder: Path) -> None:
        weights = safetensors.torch.save(self.weights)
        card = {
            "head": self.spec.kind,
            "options": self.spec.settings(),
            "backbone": self.backbone,
            "weights_checksum": checksum(weights),
        }
        (folder / CARD_FILE).write_bytes(encode_record(card, FORMAT_VERSION, indent=2))
        (folder / WEIGHTS_FILE).write_bytes(weights)

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        try:
            card = decode_record(Path(folder, CARD_FILE).read_bytes(), FORMAT_VERSION)
        except DamagedError as error:
            raise DamagedError(f"{CARD_FILE} is damaged: {error}") from error
        if card["head"] not in HEADS:
            raise UnknownFormatError(f"it is a {card['head']} head, which this release does not have")
        weights = Path(folder, WEIGHTS_FILE).read_bytes()
        if card[VERSION] > 1 and checksum(weights) != card["weights_checksum"]:
            raise DamagedError(f"{WEIGHTS_FILE} fails its checksum")
        spec = HEADS[card["head"]].spec(card["options"])
        return cls(spec, safetensors.torch.load(weights), card["backbone"])
