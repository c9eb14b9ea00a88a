"""The probability head's network and loss, as training and scoring call them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from heads.probability.ensemble import ProbabilityEnsemble, log_shares
from heads.probability.network import ProbabilityHead, ProbabilityHeadConfig
from heads.probability.settings import ProbabilityOptions
from heads.rows.targets import Targets
from heads.spec import SettingValues, Task, Tensors
from heads.spec.task import FIRST_OUTPUT_SCALE


class ProbabilityTask(Task):
    options: ProbabilityOptions

    input_layers = ("mlp.0",)
    ensemble = ProbabilityEnsemble

    def build(self) -> ProbabilityHead:
        options = self.options
        config = ProbabilityHeadConfig(
            name=options.name,
            hidden_dim=options.width or 0,
            num_tx_positions=options.num_tx_positions,
            mlp_hidden=options.mlp_hidden,
            num_classes=len(options.class_list),
            dropout=options.dropout,
        )
        return ProbabilityHead(config)

    @torch.no_grad()
    def initialise(self, network: ProbabilityHead, targets: Targets) -> None:
        weight, bias = network.mlp[-1].parameters()
        weight.mul_(FIRST_OUTPUT_SCALE)
        bias.copy_(log_shares(targets, len(bias)))

    def logits(self, network: ProbabilityHead, features: Tensor, inputs: Tensors) -> dict[str, Tensor]:
        return {"logits": network(features)}

    def loss_sums(self, logits: Tensors, targets: Tensors) -> Tensor:
        return F.cross_entropy(logits["logits"], targets["label"], reduction="none")[:, None]

    @classmethod
    def options_from_weights(cls, weights: Tensors) -> SettingValues:
        mlp_hidden, hidden_dim = weights["mlp.0.weight"].shape
        return {"hidden_dim": hidden_dim, "mlp_hidden": mlp_hidden, "num_classes": len(weights["mlp.3.bias"])}

    def assumed(self) -> SettingValues:
        assumed = {}
        if not self.options.classes:
            assumed["classes"] = f"[{', '.join(self.options.class_list)}]"
        if not self.options.headline:
            assumed["headline"] = self.options.headline_class
        return assumed | super().assumed()
