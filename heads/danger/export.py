"""The danger head as one graph, from clips and their mask to what `score` publishes."""

from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from heads.danger.bands import BANDS
from heads.danger.network import DangerHead
from heads.danger.settings import VALID, DangerFitted, DangerOptions
from heads.rows import Arrays
from heads.spec import Export, SettingValues


class DangerScores(nn.Module):
    def __init__(self, network: DangerHead) -> None:
        super().__init__()
        self.network = network

    def forward(self, belief_content: Tensor, valid_frames: Tensor) -> tuple[Tensor, ...]:
        frames = belief_content.masked_fill(~valid_frames[..., None], 0)
        logits = self.network.logits(frames, valid_frames)
        clip, per_frame = logits["clip_logit"], logits["per_frame_logits"]
        # NaN or Inf in a real frame shows in that frame's logit.
        refused = ~(valid_frames.any(1) & clip.isfinite() & per_frame.isfinite().all(1))
        outputs = [
            clip.sigmoid().masked_fill(refused, torch.nan),
            per_frame.sigmoid().masked_fill(~valid_frames, 0).masked_fill(refused[:, None], torch.nan),
        ]
        if "hazard_logits" in logits:
            outputs.append(logits["hazard_logits"].softmax(-1).masked_fill(refused[:, None], torch.nan))
        return tuple(outputs)


class DangerExport(Export):
    options: DangerOptions
    fitted: DangerFitted

    def module(self, network: DangerHead) -> nn.Module:
        return DangerScores(network)

    def output_names(self) -> list[str]:
        return ["danger", "frame_danger", *(["hazard_probabilities"] if self.options.n_hazards else [])]

    def inputs(self, features: Tensor) -> dict[str, Tensor]:
        rows, length, _ = features.shape
        first_valid = torch.arange(rows) % length
        valid = torch.arange(length) >= first_valid[:, None]
        valid &= valid.cumsum(1) <= (self.fitted.max_frames or length)
        return {"belief_content": features.masked_fill(~valid[..., None], torch.nan), VALID: valid}

    def first_layers(self, network: DangerHead) -> list[nn.Linear]:
        return [network.pma.in_proj, cast(nn.Linear, network.frame_proj[0])]

    def expected_outputs(self, scores: pa.Table) -> Arrays:
        outputs = {name: np.array(scores[name].to_pylist(), np.float32) for name in self.output_names()}
        return outputs | {"frame_danger": np.nan_to_num(outputs["frame_danger"])}  # a padded frame's is null

    def metadata(self) -> SettingValues:
        return {"band_names": BANDS}
