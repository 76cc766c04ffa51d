"""The weight formats of published checkpoints. Each function maps a matrix's name and shape to {name: Stored}."""

import math
from typing import NamedTuple


class Stored(NamedTuple):
    """The shape and the dtype of a checkpoint tensor."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


def fp8(name, shape):
    return {name: Stored(shape, "F8_E4M3"), f"{name}_scale_inv": Stored(_blocks(shape), "F32")}


def int4(name, shape):
    rows, columns = shape
    return {
        f"{name}_packed": Stored((rows, columns // 8), "I32"),
        f"{name}_scale": Stored((rows, columns // 32), "BF16"),
        f"{name}_shape": Stored((2,), "I32"),
    }


def nvfp4(name, shape):
    rows, columns = shape
    return {
        name: Stored((rows, columns // 2), "U8"),
        f"{name}_scale": Stored((rows, columns // 16), "F8_E4M3"),
        f"{name}_scale_2": Stored((), "F32"),
        _beside(name, "input_scale"): Stored((), "F32"),
    }


def gpt_oss_mxfp4(name, shape):
    groups = (*shape[:-1], shape[-1] // 32)
    return {f"{name}_blocks": Stored((*groups, 16), "U8"), f"{name}_scales": Stored(groups, "U8")}


def deepseek_v4_mxfp4(name, shape):
    rows, columns = shape
    return {name: Stored((rows, columns // 2), "I8"), _beside(name, "scale"): Stored((rows, columns // 32), "F8_E8M0")}


def deepseek_v4_fp8(name, shape):
    return {name: Stored(shape, "F8_E4M3"), _beside(name, "scale"): Stored(_blocks(shape), "F8_E8M0")}


def _blocks(shape):
    return tuple(math.ceil(size / 128) for size in shape)


def _beside(name, other):
    return name.removesuffix("weight") + other
