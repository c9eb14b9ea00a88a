"""Where and in which dtype a head computes."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from heads.specs import HeadSpec

Precision = Literal["auto", "fp32", "bf16"]


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products are native. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # torch has no public test for this that covers all the versions we support.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu._is_avx512_bf16_supported())


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, spec: HeadSpec, precision: Precision = "auto", device: torch.device | None = None) -> Self:
        device = device or torch.device("cpu")
        narrow = spec.allows_bf16 and (precision == "bf16" or (precision == "auto" and has_bf16(device)))
        return cls(device, torch.bfloat16 if narrow else torch.float32)

    def autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device. From pinned memory the copy runs while the host goes on."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def freeze(self, head: nn.Module) -> nn.Module:
        """Ready a head for inference: cast once what autocast would cast for every batch."""
        head = head.to(self.device).eval().requires_grad_(False)
        outputs = [block[-1] for block in head.children() if isinstance(block, nn.Sequential)]
        for layer in head.modules():
            if isinstance(layer, nn.Linear | nn.MultiheadAttention) and layer not in outputs:
                layer.to(self.dtype)
        return head
