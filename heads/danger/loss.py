"""The danger head's targets and loss. Shapes: B clips, T frames."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from heads.danger.network import valid_mask

HORIZON_SECONDS = 5.0
CALM_TARGET = 0.05
CLIP_WEIGHT = 0.5
HAZARD_WEIGHT = 0.5
NO_HAZARD = -1


def danger_targets(tta: Tensor, alert_lead: float = 2.0) -> Tensor:
    """The target for each time to accident, in seconds. Infinity or NaN means no event."""
    rising = torch.sigmoid(4 * (alert_lead - tta) / alert_lead)
    near = torch.where(tta <= 0, 1.0, rising)
    return torch.where(tta.isfinite() & (tta <= HORIZON_SECONDS), near, CALM_TARGET)


def as_labelled(out: Mapping[str, Tensor], valid: Tensor, of_the_peak: Tensor, by_chance: Tensor) -> dict[str, Tensor]:
    """The logits that each clip's label speaks of.

    A label `of_the_peak` speaks of the highest frame alone. A whole video's also finds a calm clip dangerous,
    `by_chance`, if the danger is elsewhere in it: so it has the probability p + (1 - p) * by_chance.
    """

    def or_by_chance(logits: Tensor) -> Tensor:
        return torch.logaddexp(logits, by_chance.log()) - torch.log1p(-by_chance)

    frames = out["per_frame_logits"].float()
    peak = or_by_chance(frames.masked_fill(~valid, -torch.inf).amax(1))
    frames = torch.where(of_the_peak[:, None], peak[:, None], frames)
    return {**out, "per_frame_logits": frames, "clip_logit": or_by_chance(out["clip_logit"].float())}


def loss_sums(out: Mapping[str, Tensor], targets: Tensor, valid: Tensor, hazard: Tensor) -> Tensor:
    """Each clip's summed frame, clip and hazard loss: [B, 3]. Divide by `loss_counts` for the means."""
    targets = torch.where(valid, targets.float().clamp(0, 1), 0)
    frame_logits = torch.where(valid, out["per_frame_logits"].float(), 0)
    frame = (F.binary_cross_entropy_with_logits(frame_logits, targets, reduction="none") * valid).sum(1)
    clip = F.binary_cross_entropy_with_logits(out["clip_logit"].float(), targets.amax(1), reduction="none")
    kind = torch.zeros_like(clip)
    if "hazard_logits" in out:
        # Unlabelled rows stay in the graph with a zero loss, so DDP always sees the hazard head used.
        kind = F.cross_entropy(out["hazard_logits"].float(), hazard, ignore_index=NO_HAZARD, reduction="none")
    return torch.stack([frame, clip, kind], dim=1)


def loss_counts(valid_counts: Tensor, hazard: Tensor) -> Tensor:
    return torch.stack([valid_counts, torch.ones_like(hazard), hazard != NO_HAZARD], dim=1).float()


def danger_loss(
    out: Mapping[str, Tensor],
    danger_per_frame: Tensor,
    valid_frames: Tensor | None = None,
    w_clip: float = CLIP_WEIGHT,
    hazard: Tensor | None = None,
    w_hazard: float = HAZARD_WEIGHT,
) -> dict[str, Tensor]:
    """The loss of a batch and its parts. `hazard` [B] holds class indexes, -1 where there is no label."""
    valid = valid_mask(valid_frames, danger_per_frame)
    kinds = torch.full((len(valid),), NO_HAZARD, device=valid.device) if hazard is None else hazard.long()
    sums = loss_sums(out, danger_per_frame, valid, kinds).sum(0)
    frame, clip, kind = sums / loss_counts(valid.sum(1), kinds).sum(0).clamp(min=1)
    loss = frame + w_clip * clip + w_hazard * kind
    return {"loss": loss, "frame_loss": frame, "clip_loss": clip, "hazard_loss": kind}
