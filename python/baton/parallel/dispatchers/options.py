"""What a dispatcher needs to know of the model and the flags."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton_kernel import Kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of

FP8_BLOCK = (1, 128)


@dataclass(frozen=True)
class DispatchOptions:
    backend: str  # none or deepep
    mode: str  # DeepEP's: normal, low_latency or auto
    experts: int
    top_k: int
    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    kernels: Kernels
    fp8_experts: bool  # whether their weights are Fp8 with blocks of 128 columns
    decode_tokens: int  # the most that an attention group has in a step without prompts

    @property
    def sends_fp8(self) -> bool:
        """With FP8 arithmetic, such experts quantize their input anyway. Given it so, they answer in bfloat16."""
        quantize = self.fp8_experts and limits_of(self.device).has_fp8_arithmetic
        return quantize and self.dtype == torch.bfloat16 and self.hidden_size % FP8_BLOCK[1] == 0

    def for_sending(self, x: Tensor) -> Tensor | Fp8:
        return self.kernels.quantize_tokens(x, FP8_BLOCK[1]) if self.sends_fp8 else x.contiguous()
