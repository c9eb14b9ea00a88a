"""What every peer shares: its command line, the head, and the arithmetic on one batch."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.peers.stock_heads import StockDanger, StockProbability
from heads import danger_loss

BATCH = 256
EPOCHS = 3
ROW_SHAPES = {"danger": (8, 10240), "probability": (97, 1024), "pooled": (1024,)}


@dataclass(frozen=True)
class Job:
    action: str
    kind: str
    precision: str
    data: str
    out: str

    @classmethod
    def from_arguments(cls) -> "Job":
        parser = argparse.ArgumentParser()
        for name in cls.__dataclass_fields__:
            parser.add_argument(name)
        return cls(**vars(parser.parse_args()))

    @property
    def columns(self) -> tuple[str, str, str]:
        """Id, features and label."""
        if self.kind == "danger":
            return "clip_id", "belief_content", "danger"
        return "customer_id", "pooled" if self.kind == "pooled" else "hidden_states", "label"

    def head(self) -> torch.nn.Module:
        return StockDanger() if self.kind == "danger" else StockProbability()

    def forward(self, head: torch.nn.Module, features: np.ndarray | torch.Tensor):
        features = torch.as_tensor(features).reshape(-1, *ROW_SHAPES[self.kind])
        with torch.autocast(features.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            return head(features)

    @torch.inference_mode()
    def score(self, head: torch.nn.Module, features: np.ndarray | torch.Tensor) -> np.ndarray:
        out = self.forward(head, features)
        return (out["clip_logit"].sigmoid() if self.kind == "danger" else out.softmax(-1)[:, -1]).float().cpu().numpy()

    def step(self, head: torch.nn.Module, optimizer: torch.optim.Optimizer, features, labels) -> None:
        out, labels = self.forward(head, features), torch.as_tensor(labels)
        if self.kind == "danger":
            loss = danger_loss(out, labels.reshape(-1, 8))["loss"]
        else:
            loss = torch.nn.functional.cross_entropy(out, labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()


def values(column) -> np.ndarray:
    """An Arrow column of numbers or of fixed-size lists as an array, with no copy where there is one chunk."""
    if hasattr(column, "chunks"):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.flatten().to_numpy() if hasattr(column.type, "list_size") else column.to_numpy()
