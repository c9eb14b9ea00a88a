"""The danger head's network, which scores each frame and the whole clip.

Shapes: B clips, T frames, D feature width, H hidden width, K queries, N attention heads.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from heads.dropout import Dropout

ATTENTION_HEADS = 4
POSITIONS = 64  # frames further back share the last one
POSITION_RATE = 10  # gains have much further to move than weights do


def _mlp(*widths: int, dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for width_in, width_out in pairwise(widths[1:]):
        layers += [nn.GELU(), Dropout(dropout), nn.Linear(width_in, width_out)]
    return nn.Sequential(*layers)


def _fp32_logits(mlp: nn.Sequential, hidden: Tensor) -> Tensor:
    """Run `mlp` with its last layer in fp32: a bf16 logit has under three digits."""
    *body, last = mlp
    for layer in body:
        hidden = layer(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        logits: Tensor = last(hidden.to(next(last.parameters()).dtype))
    return logits


class AttentionPool(nn.Module):
    """Pooling by multi-head attention (Lee et al. 2019): [B, T, D] to [B, K, H]."""

    def __init__(self, in_dim: int, hidden: int, k_queries: int, dropout: float, positions: bool = False) -> None:
        super().__init__()
        self.in_proj = nn.Linear(in_dim, hidden)
        self.queries = nn.Parameter(torch.randn(k_queries, hidden) * 0.02)
        self.attn = nn.MultiheadAttention(hidden, ATTENTION_HEADS, dropout=dropout, batch_first=True)
        self.norm = nn.LayerNorm(hidden)
        self.ffn = _mlp(hidden, 2 * hidden, hidden, dropout=dropout)
        self.norm2 = nn.LayerNorm(hidden)
        self.positions = nn.Parameter(torch.zeros(POSITIONS, hidden)) if positions else None

    def forward(self, frames: Tensor, valid_frames: Tensor, frame_index: Tensor | None = None) -> Tensor:
        hidden = self.in_proj(frames)
        if frame_index is not None:
            hidden = hidden[frame_index]
        if self.positions is not None:
            # A gain and not an offset: offsets add up to the same sum in any order.
            age = valid_frames.sum(1, keepdim=True) - valid_frames.long().cumsum(1)
            hidden = hidden * (1 + POSITION_RATE * F.embedding(age.clamp(max=POSITIONS - 1), self.positions))
        pooled = self.norm(self.queries + self._attend(hidden, valid_frames))
        summary: Tensor = self.norm2(pooled + self.ffn(pooled))
        return summary

    def _attend(self, hidden: Tensor, valid_frames: Tensor) -> Tensor:
        """What `self.attn` computes, in a quarter of the time.

        All clips share the queries, so the key projection goes onto them once and not onto every frame.
        The key bias is the same for every frame, and cancels in the softmax.
        """
        by_head, padding = (ATTENTION_HEADS, -1), ~valid_frames[..., None]
        to_query, to_key, to_value = self.attn.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attn.in_proj_bias.chunk(3)
        hidden = hidden.masked_fill(padding, 0)
        queries = F.linear(self.queries, to_query, query_bias).unflatten(1, by_head) / self.attn.head_dim**0.5
        folded_queries = torch.einsum("knd,ndh->nkh", queries, to_key.unflatten(0, by_head)).flatten(0, 1)
        weights = F.linear(hidden, folded_queries).float().masked_fill(padding, -torch.inf).softmax(1)
        weights = F.dropout(weights, self.attn.dropout, self.training).unflatten(2, by_head)
        values = F.linear(hidden, to_value, value_bias).unflatten(2, by_head)
        attended: Tensor = self.attn.out_proj(torch.einsum("btnk,btnd->bknd", weights, values).flatten(2))
        return attended


class DangerHead(nn.Module):
    def __init__(
        self,
        in_dim: int,
        hidden: int = 512,
        k_queries: int = 4,
        dropout: float = 0.2,
        n_hazards: int = 0,
        positions: bool = False,
    ) -> None:
        super().__init__()
        self.frame_proj = _mlp(in_dim, hidden, hidden // 2, 1, dropout=dropout)
        self.pma = AttentionPool(in_dim, hidden, k_queries, dropout, positions)
        self.clip_mlp = _mlp(k_queries * hidden, hidden, 1, dropout=dropout)
        self.hazard_head = _mlp(k_queries * hidden, hidden, n_hazards, dropout=dropout) if n_hazards else None

    def forward(self, belief_content: Tensor, valid_frames: Tensor | None = None) -> dict[str, Tensor]:
        """Score clips [B, T, D]. `valid_frames` [B, T] is true where a frame is real."""
        frames = belief_content.to(self.pma.queries.dtype)
        valid = valid_mask(valid_frames, frames)
        if valid_frames is not None:
            frames = torch.where(valid[..., None], frames, frames.nan_to_num(0, 0, 0))
        out = self.logits(frames, valid)
        return out | {"per_frame": out["per_frame_logits"].sigmoid(), "clip": out["clip_logit"].sigmoid()}

    def logits(self, frames: Tensor, valid_frames: Tensor, frame_index: Tensor | None = None) -> dict[str, Tensor]:
        """`forward` for checked rows (finite, each with a valid frame): no copy and no device sync.

        With `frame_index` [B, T], clips share `frames` [F, D], and each goes through the wide layers once.
        """
        summary = self.pma(frames, valid_frames, frame_index)
        per_frame = _fp32_logits(self.frame_proj, frames).squeeze(-1)
        out = {
            "per_frame_logits": per_frame if frame_index is None else per_frame[frame_index],
            "clip_logit": _fp32_logits(self.clip_mlp, summary.flatten(1)).squeeze(-1),
            "perception_summary": summary,
        }
        if self.hazard_head is not None:
            out["hazard_logits"] = _fp32_logits(self.hazard_head, summary.flatten(1))
        return out


def valid_mask(valid_frames: Tensor | None, like: Tensor) -> Tensor:
    if valid_frames is None:
        return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    if valid_frames.shape != like.shape[:2]:
        raise ValueError(f"valid_frames is {list(valid_frames.shape)}; expected {list(like.shape[:2])}")
    valid = valid_frames.bool()
    if torch.compiler.is_exporting():  # a graph can't raise; such a clip's softmax over no frames gives NaN
        return valid
    if empty := (~valid.any(1)).nonzero().flatten().tolist():
        raise ValueError(f"no valid frame in the clips at positions {empty}")
    return valid
