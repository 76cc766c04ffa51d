"""Helpers for declaring and launching Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from baton_kernel.limits import limits_of


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, told which arguments change from call to call.

    Triton would otherwise compile again, in the middle of serving, whenever one of them became 1, a multiple of 16
    or a differently aligned pointer.
    """
    return lambda function: triton.jit(function, do_not_specialize=varying)


def sm_count(device: torch.device) -> int:
    return limits_of(device).sm_count


def register_cap(device: torch.device, registers: int | None) -> dict[str, int | None]:
    """The launch option that limits a thread's registers. Only PTX has one."""
    return {"maxnreg": registers} if limits_of(device).has_ptx else {}


# Triton's own versions of these two cost microseconds a call on the host.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
