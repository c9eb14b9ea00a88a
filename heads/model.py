"""A trained head as it is stored: weights.safetensors and model.json in one folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor, nn

from heads.specs import SPECS, HeadSpec

FORMAT_VERSION = 1
WEIGHTS_FILE = "weights.safetensors"
CARD_FILE = "model.json"


class UnknownFormatError(ValueError):
    """The model was stored by a later release, or by one with another head."""


@dataclass(frozen=True)
class Model:
    spec: HeadSpec
    weights: dict[str, Tensor]
    backbone: str | None = None

    def head(self) -> nn.Module:
        """The head with these weights, loaded strictly, in eval mode."""
        head = self.spec.build()
        head.load_state_dict(self.weights)
        return head.eval()

    def save(self, folder: Path) -> None:
        card = {
            "format_version": FORMAT_VERSION,
            "head": self.spec.kind,
            "options": self.spec.model_dump(mode="json"),
            "backbone": self.backbone,
        }
        (folder / CARD_FILE).write_text(json.dumps(card, indent=2), encoding="utf-8")
        (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(self.weights))

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        card = json.loads(Path(folder, CARD_FILE).read_bytes())
        if card["format_version"] > FORMAT_VERSION:
            raise UnknownFormatError(
                f"the model has format version {card['format_version']}; this release reads up to {FORMAT_VERSION}"
            )
        if card["head"] not in SPECS:
            raise UnknownFormatError(f"the model is a {card['head']} head, which this release does not have")
        weights = safetensors.torch.load(Path(folder, WEIGHTS_FILE).read_bytes())
        return cls(SPECS[card["head"]].model_validate(card["options"]), weights, card["backbone"])
