"""The danger head's network and loss, as training and scoring call them."""

import torch
from torch import Tensor

from heads.danger import loss
from heads.danger.network import DangerHead
from heads.danger.settings import MAX_FRAMES, VALID, DangerFitted, DangerOptions
from heads.rows import Array
from heads.rows.ragged import count_by_row
from heads.rows.targets import Targets
from heads.rows.windows import FRAME_INDEX
from heads.spec import SettingValues, Task, Tensors
from heads.spec.task import FIRST_OUTPUT_SCALE


class DangerTask(Task):
    options: DangerOptions
    fitted: DangerFitted

    learning_rate = 3e-4
    loss_weights = (1.0, loss.CLIP_WEIGHT, loss.HAZARD_WEIGHT)
    allows_bf16 = True
    summary_output = "perception_summary"
    frame_output = "per_frame_logits"
    input_layers = ("frame_proj.0", "pma.in_proj")
    conditionings = ("standardised", "guided")

    def build(self) -> DangerHead:
        options = self.options
        return DangerHead(
            options.width or 0, options.hidden, options.k_queries, options.dropout, options.n_hazards, options.positions
        )

    @torch.no_grad()
    def initialise(self, network: DangerHead, targets: Targets) -> None:
        frames = targets.frames["danger"][targets.frames[VALID]]
        for mlp, wanted in ((network.frame_proj, frames), (network.clip_mlp, targets["clip_danger"])):
            weight, bias = mlp[-1].parameters()
            weight.mul_(FIRST_OUTPUT_SCALE)
            bias.fill_(torch.tensor(wanted.mean()).logit(eps=1e-3))

    def logits(self, network: DangerHead, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        return network.logits(features, inputs[VALID], inputs.get(FRAME_INDEX))

    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        logits = loss.as_labelled(logits, targets[VALID], targets["of_the_peak"], targets["dangerous_by_chance"])
        return loss.loss_sums(logits, targets["danger"], targets[VALID], targets["hazard"])

    def loss_counts(self, targets: Targets) -> Array:
        frames = count_by_row(targets.frames[VALID], targets.lengths)
        return loss.loss_counts(torch.from_numpy(frames), torch.from_numpy(targets["hazard"])).numpy()

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> SettingValues:
        hidden, in_dim = weights["pma.in_proj.weight"].shape
        hazards = len(weights.get("hazard_head.3.bias", ()))
        sizes = {"in_dim": in_dim, "hidden": hidden, "k_queries": len(weights["pma.queries"]), "n_hazards": hazards}
        return sizes | {"positions": "pma.positions" in weights}

    def assumed(self) -> SettingValues:
        values = {
            "alert_lead": self.options.alert_lead,
            "observe_from": self.fitted.observe_from,
            "alert_from": self.fitted.alert_from,
        }
        given = self.options.given() | self.fitted.given()
        assumed = {name: value for name, value in values.items() if name not in given}
        return assumed if self.fitted.max_frames else assumed | {"max_frames": MAX_FRAMES}
