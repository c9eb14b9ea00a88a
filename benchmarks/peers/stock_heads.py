"""The two heads from torch's stock layers, with the same parameters as ours and none of our tuning."""

import torch
from torch import nn


def _block(*widths: int) -> nn.Sequential:
    layers = [nn.Linear(widths[0], widths[1])]
    for index in range(1, len(widths) - 1):
        layers += [nn.GELU(), nn.Dropout(0.2), nn.Linear(widths[index], widths[index + 1])]
    return nn.Sequential(*layers)


class StockDanger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frame_proj, self.clip_mlp = _block(10240, 512, 256, 1), _block(4 * 512, 512, 1)
        pma = self.pma = nn.Module()
        pma.in_proj, pma.queries = nn.Linear(10240, 512), nn.Parameter(torch.randn(4, 512) * 0.02)
        pma.attn = nn.MultiheadAttention(512, 4, dropout=0.2, batch_first=True)
        pma.norm, pma.ffn, pma.norm2 = nn.LayerNorm(512), _block(512, 1024, 512), nn.LayerNorm(512)

    def forward(self, frames: torch.Tensor) -> dict[str, torch.Tensor]:
        pma, frames = self.pma, frames if torch.is_autocast_enabled(frames.device.type) else frames.float()
        keys, queries = pma.in_proj(frames), pma.queries.expand(len(frames), -1, -1)
        pooled = pma.norm(queries + pma.attn(queries, keys, keys, need_weights=False)[0])
        summary = pma.norm2(pooled + pma.ffn(pooled)).flatten(1)
        return {"per_frame_logits": self.frame_proj(frames)[..., 0], "clip_logit": self.clip_mlp(summary)[:, 0]}


class StockProbability(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(1024, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 3))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.mlp(states if states.ndim == 2 else states[:, :64].mean(1, dtype=torch.float32))
