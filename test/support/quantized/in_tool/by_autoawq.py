"""Checkpoints that AutoAWQ packs and reads. Weights are rounded to nearest, since its search changes no layout."""

import importlib.util
import sys
from types import SimpleNamespace

import layers

from support.variants import read_tensors


def write(source, folder, twin, format, group_size):
    # The package's __init__ imports every model, and those no longer load with today's transformers.
    for package in ("awq", "awq.modules.linear"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    chosen, plain = layers.split_layers(read_tensors(source), group_size)
    stored, dequantized = {}, {}
    for layer, weight in chosen.items():
        if len(weight) % 32:  # AutoAWQ cannot pack it
            plain.append(layer)
            continue
        low, high = weight.float().unflatten(1, (-1, group_size)).aminmax(dim=2)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        # Packing does not clamp, so a weight must not lie beyond its group's last code.
        step, zero = (tensor.repeat_interleave(group_size, dim=1) for tensor in (scales, zeros))
        clamped = weight.float().clamp(-zero * step, (15 - zero) * step)
        linear = SimpleNamespace(weight=clamped, bias=None, in_features=weight.shape[1], out_features=len(weight))
        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
        stored |= layers.under(layer, packed.state_dict())
        read = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size)
        dequantized[f"{layer}.weight"] = read.T
    plain.remove("lm_head")  # AutoAWQ never converts it, and does not say so
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    layers.save(source, folder, twin, stored, dequantized, config | {"modules_to_not_convert": plain or None})
