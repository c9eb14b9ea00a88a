"""Dropout that is quick on CPUs too."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """torch draws a CPU mask one double at a time, a tenth of a training step. 16 bits a value are enough."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.device.type != "cpu" or not 0 < self.p < 0.99:
            return super().forward(input)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        kept = torch.ge(draws, round(self.p * 2**16) - 2**15, out=draws)  # integers convert faster than booleans
        return input * kept.to(input.dtype).div_(1 - self.p)
