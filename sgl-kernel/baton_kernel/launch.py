"""Helpers for declaring and launching Triton kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, told which arguments change from call to call.

    Triton would otherwise compile again, in the middle of serving, whenever one of them became 1, a multiple of 16
    or a differently aligned pointer.
    """
    return lambda function: triton.jit(function, do_not_specialize=varying)


@cache
def sm_count(device: torch.device) -> int:
    """The interpreter, which runs one program at a time, counts as one SM."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 1


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
