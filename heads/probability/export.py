"""The probability head as one graph, from hidden states to what `score` publishes."""

from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from heads.probability.network import ProbabilityHead
from heads.probability.settings import ProbabilityFitted, ProbabilityOptions
from heads.rows import Arrays
from heads.spec import Export, SettingValues


class ProbabilityScores(nn.Module):
    def __init__(self, network: ProbabilityHead, temperature: float, headline_index: int) -> None:
        super().__init__()
        self.network, self.temperature, self.headline_index = network, temperature, headline_index

    def forward(self, hidden_states: Tensor, tx_length: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(hidden_states, tx_length)
        refused = ~logits.isfinite().all(1, keepdim=True)
        probabilities = (logits / self.temperature).softmax(-1).masked_fill(refused, torch.nan)
        return probabilities[:, self.headline_index], probabilities


class ProbabilityExport(Export):
    options: ProbabilityOptions
    fitted: ProbabilityFitted

    def module(self, network: ProbabilityHead) -> nn.Module:
        return ProbabilityScores(network, self.fitted.temperature or 1, self.options.headline_index)

    def output_names(self) -> list[str]:
        return ["score", "probabilities"]

    def inputs(self, features: Tensor) -> dict[str, Tensor]:
        rows, length, _ = features.shape
        tx_length = torch.arange(rows) % length + 1
        text = torch.arange(length) >= tx_length.clamp(max=self.options.num_tx_positions)[:, None]
        return {"hidden_states": features.masked_fill(text[..., None], torch.nan), "tx_length": tx_length}

    def first_layers(self, network: ProbabilityHead) -> list[nn.Linear]:
        return [cast(nn.Linear, network.mlp[0])]

    def expected_outputs(self, scores: pa.Table) -> Arrays:
        by_class = [scores[f"p_{name}"].to_numpy() for name in self.options.class_list]
        return {"score": scores["score"].to_numpy(), "probabilities": np.stack(by_class, axis=1)}

    def metadata(self) -> SettingValues:
        return {"classes": self.options.class_list, "headline": self.options.headline_class}
