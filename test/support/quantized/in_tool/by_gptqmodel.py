"""Checkpoints that GPTQModel quantizes, packs and describes, layer by layer, from random inputs."""

import json
import re

import layers
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.gptq import GPTQ
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

from support.variants import read_tensors

_SETTINGS = {
    "gptq": {},
    "gptq-asymmetric": {"sym": False},
    "gptq-v2": {"sym": False, "format": "gptq_v2"},
    "gptq-channel": {"group_size": -1},
    "gptq-desc-act": {"desc_act": True},
    "gptq-dynamic": {
        "dynamic": {r"-:model\.layers\.0\.self_attn\.o_proj": {}, r"+:.*\.down_proj": {"group_size": 16, "sym": False}}
    },
}


def write(source, folder, twin, format, group_size):
    chosen, plain = layers.split_layers(read_tensors(source), group_size)
    settings = {"bits": 4, "group_size": group_size, "sym": True, "desc_act": False} | _SETTINGS[format]
    settings |= {"act_group_aware": False, "offload_to_disk": False}
    dynamic = {f"-:{re.escape(name)}$": {} for name in plain if name != "lm_head"} | settings.pop("dynamic", {})
    config = QuantizeConfig(**settings, dynamic=dynamic or None)
    stored, dequantized = {}, {}
    for layer, weight in chosen.items():
        if (changes := config.dynamic_get(layer)) is False:
            continue
        own = QuantizeConfig(**settings | (changes or {}))
        packed = _quantize(layer, weight, own)
        if own.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, own)
        stored |= layers.under(layer, {name: tensor.clone() for name, tensor in packed.state_dict().items()})
        if own.format == "gptq":
            convert_gptq_v1_to_v2_format_module(packed, own.bits, own.pack_dtype)
        packed.scales = packed.scales.float()
        dequantized[f"{layer}.weight"] = packed.dequantize_weight().T
    layers.save(source, folder, twin, stored, dequantized, config.to_dict())
    (folder / "quantize_config.json").write_text(json.dumps(config.to_dict()))


@torch.no_grad()
def _quantize(layer, weight, config):
    rows, columns = weight.shape
    linear = torch.nn.Linear(columns, rows, bias=False)
    linear.weight.copy_(weight)
    inputs = torch.randn(1, 8 * columns, columns, generator=layers.generator_for(layers.input_of(layer)))
    solver = GPTQ(linear, config)
    solver.quantizer.configure(perchannel=True)
    solver.add_batch(inputs, None)
    rounded, scales, zeros, g_idx, *_ = solver.quantize()
    linear.weight.copy_(rounded)
    packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, columns, rows)
    packed.pack_original(linear, scales, zeros, g_idx)
    return packed
