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

FORMAT_VERSION = 4
WEIGHTS_FILE = "weights.safetensors"
CARD_FILE = "model.json"
CENTRE_FILE = "centre.safetensors"
_BUILDING = Lock()


@dataclass(frozen=True)
class Model:
    spec: HeadSpec
    weights: dict[str, Tensor]
    backbone: str | None = None
    # Subtracted from features that lie far from zero, before they are rounded. In exact arithmetic it changes nothing.
    centre: Tensor | None = None

    def head(self) -> nn.Module:
        """The head with these weights, loaded strictly, in eval mode."""
        with _BUILDING, torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            head = self.spec.task.build().float()  # whatever the caller's default dtype
        head.load_state_dict(self.weights)
        return head.eval()

    def centred_head(self) -> nn.Module:
        """The head that gives the same logits for features less the `centre`."""
        head = self.head().requires_grad_(False)
        if self.centre is not None:
            for name in self.spec.task.input_layers:
                weight, bias = head.get_submodule(name).parameters()
                bias.copy_(bias.double() + weight.double() @ self.centre.double())
        return head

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
        if self.centre is not None:
            centre = safetensors.torch.save({"centre": self.centre})
            card["centre_checksum"] = checksum(centre)
            (folder / CENTRE_FILE).write_bytes(centre)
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
        weights = _tensors(Path(folder, WEIGHTS_FILE), card["weights_checksum"] if card[VERSION] > 1 else None)
        centre = None
        if expected := card.get("centre_checksum"):
            centre = _tensors(Path(folder, CENTRE_FILE), expected)["centre"]
        return cls(HEADS[card["head"]].spec(card["options"]), weights, card["backbone"], centre)


def _tensors(file: Path, expected_checksum: str | None) -> dict[str, Tensor]:
    content = file.read_bytes()
    if expected_checksum is not None and checksum(content) != expected_checksum:
        raise DamagedError(f"{file.name} fails its checksum")
    tensors: dict[str, Tensor] = safetensors.torch.load(content)
    return tensors
