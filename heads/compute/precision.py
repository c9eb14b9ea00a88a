"""Where and in which dtype a head computes."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from heads.spec import HeadSpec

Precision = Literal["auto", "fp32", "bf16"]
ONEDNN_FROM_WEIGHTS = 1 << 16


def _has_onednn_avx512() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_beats_mkl() -> bool:
    """In fp32 it is twice as fast with AMD's AVX-512, and slower on Intel's CPUs. Only AMD's have SSE4a."""
    return _has_onednn_avx512() and bool(torch.cpu.get_capabilities()["sse4a"])


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products are native. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _has_onednn_avx512() and bool(torch.cpu.get_capabilities()["avx512_bf16"])


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, spec: HeadSpec, precision: Precision = "auto", device: torch.device | None = None) -> Self:
        device = device or torch.device("cpu")
        narrow = spec.task.allows_bf16 and (precision == "bf16" or (precision == "auto" and has_bf16(device)))
        return cls(device, torch.bfloat16 if narrow else torch.float32)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device. From pinned memory the copy runs while the host goes on."""
        if self.on_gpu and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def place(self, head: nn.Module) -> nn.Module:
        """Move a head to the device. Its large fp32 products go to the faster library."""
        if self.device.type == "cpu" and self.dtype == torch.float32 and _onednn_beats_mkl():
            for layer in head.modules():
                if isinstance(layer, nn.Linear) and layer.weight.numel() >= ONEDNN_FROM_WEIGHTS:
                    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to_mkldnn())
                    layer.register_forward_hook(lambda _, __, output: output.to_dense())
        return head.to(self.device)

    def freeze(self, head: nn.Module) -> nn.Module:
        """Ready a head for inference: cast once what autocast would cast for every batch."""
        head = self.place(head).eval().requires_grad_(False)
        outputs = [block[-1] for block in head.children() if isinstance(block, nn.Sequential)]
        for layer in head.modules():
            if isinstance(layer, nn.Linear | nn.MultiheadAttention) and layer not in outputs:
                layer.to(self.dtype)
        return head
