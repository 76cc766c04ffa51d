"""The hardware limits that kernels adapt to. This module imports no Triton, so that any host can ask."""

from dataclasses import dataclass
from functools import cache

import torch

# ROCm builds of torch do not report the shared memory (LDS) that a program may use.
_AMD_SHARED_MEMORY_BYTES = {"gfx950": 160 * 1024}
_USUAL_AMD_SHARED_MEMORY_BYTES = 64 * 1024
_AMD_TARGETS_WITH_FP8 = ("gfx942", "gfx950", "gfx1200", "gfx1201")


@dataclass(frozen=True)
class Limits:
    """A device's instruction set, size and features, as far as kernels depend on them."""

    target: str  # the instruction set, such as "sm_90" or "gfx942"
    sm_count: int
    shared_memory_bytes: int  # the most that one program may use
    fp8_dtype: torch.dtype  # of weights and quantized activations; an FP8 KV cache is float8_e4m3fn everywhere
    has_fp8_arithmetic: bool  # without it, kernels widen FP8 weights and activations keep their 16 bits
    has_ptx: bool
    has_dependent_launch: bool  # PDL


def nvidia_limits(capability: int, sm_count: int, shared_memory_bytes: int) -> Limits:
    """`capability` is the compute capability without its point, such as 89."""
    return Limits(
        target=f"sm_{capability}",
        sm_count=sm_count,
        shared_memory_bytes=shared_memory_bytes,
        fp8_dtype=torch.float8_e4m3fn,
        has_fp8_arithmetic=capability >= 89,
        has_ptx=True,
        has_dependent_launch=capability >= 90,
    )


def amd_limits(target: str, sm_count: int) -> Limits:
    return Limits(
        target=target,
        sm_count=sm_count,
        shared_memory_bytes=_AMD_SHARED_MEMORY_BYTES.get(target, _USUAL_AMD_SHARED_MEMORY_BYTES),
        fp8_dtype=torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn,
        has_fp8_arithmetic=target in _AMD_TARGETS_WITH_FP8,
        has_ptx=False,
        has_dependent_launch=False,
    )


@cache
def limits_of(device: torch.device) -> Limits:
    """A GPU's limits. Any other device stands for Triton's interpreter: a Hopper that runs one program at a time."""
    if device.type != "cuda":
        return nvidia_limits(90, 1, 227 * 1024)
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        # The name goes on with features, as in "gfx942:sramecc+:xnack-".
        return amd_limits(found.gcnArchName.partition(":")[0], found.multi_processor_count)
    shared_memory_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return nvidia_limits(10 * found.major + found.minor, found.multi_processor_count, shared_memory_bytes)
