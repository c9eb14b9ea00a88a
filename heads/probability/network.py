"""The probability head's network, which classifies the mean of a customer's transactions.

Shapes: B customers, T positions, D feature width, C classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heads.dropout import Dropout


@dataclass(frozen=True)
class ProbabilityHeadConfig:
    name: str = "dispute_legitimacy"
    hidden_dim: int = 1024
    num_tx_positions: int = 64
    mlp_hidden: int = 256
    num_classes: int = 3
    dropout: float = 0.1


def mean_of_first(hidden_states: Tensor, counts: Tensor) -> Tensor:
    """The fp32 mean of each row's first `counts` positions: [B, T, D] to [B, D]."""
    longest = int(counts.max()) if len(counts) else 0
    transactions = hidden_states[:, :longest]
    if (counts < longest).any():
        beyond = torch.arange(longest, device=counts.device) >= counts[:, None]
        transactions = transactions.masked_fill(beyond[..., None], 0)
    return transactions.sum(1, dtype=torch.float32) / counts[:, None]


def _mean_or_nan(hidden_states: Tensor, counts: Tensor, limit: int) -> Tensor:
    """`mean_of_first` for a graph, which can neither branch on values nor raise. A wrong count gives NaN."""
    positions, counts = hidden_states.shape[1], counts[:, None]
    first = torch.arange(torch.sym_min(positions, limit), device=counts.device)
    transactions = hidden_states.index_select(1, first)  # a slice would tie the graph to one side of `limit`
    mean = transactions.float().masked_fill((first >= counts)[..., None], 0).sum(1) / counts
    return mean.masked_fill((counts < 1) | (counts > positions), torch.nan)


class ProbabilityHead(nn.Module):
    def __init__(self, config: ProbabilityHeadConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ProbabilityHeadConfig()
        self.mlp = nn.Sequential(
            nn.Linear(config.hidden_dim, config.mlp_hidden),
            nn.ReLU(),
            Dropout(config.dropout),
            nn.Linear(config.mlp_hidden, config.num_classes),
        )

    def pool(self, hidden_states: Tensor, tx_length: Tensor | None = None) -> Tensor:
        """Average the transaction positions, leaving out the separator and text that follow them."""
        rows, positions, _ = hidden_states.shape
        limit = self.config.num_tx_positions
        if tx_length is None:
            if positions < limit:
                raise ValueError(f"rows have {positions} positions, fewer than {limit}: pass tx_length")
            tx_length = torch.full((rows,), limit)
        counts = tx_length.to(hidden_states.device).clamp(max=limit)
        if torch.compiler.is_exporting():
            return _mean_or_nan(hidden_states, counts, limit)
        if ((counts < 1) | (counts > positions)).any():
            raise ValueError(f"tx_length must be from 1 to the {positions} positions that the rows have")
        return mean_of_first(hidden_states, counts)

    def forward(self, hidden_states: Tensor, tx_length: Tensor | None = None) -> Tensor:
        """Logits [B, C] from hidden states [B, T, D], or from vectors [B, D] that are already pooled."""
        pooled = hidden_states if hidden_states.ndim == 2 else self.pool(hidden_states, tx_length)
        with torch.autocast(pooled.device.type, enabled=False):
            logits: Tensor = self.mlp(pooled.float())
        if torch.compiler.is_exporting():  # another runtime's ReLU may turn NaN into 0
            return logits.masked_fill(~pooled.isfinite().all(1, keepdim=True), torch.nan)
        return logits

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), targets.long())

    def score(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(-1)[..., -1]

    def predict_band(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())
