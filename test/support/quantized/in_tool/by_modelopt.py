"""Checkpoints that ModelOpt calibrates, quantizes and exports, from the whole model."""

import copy
import re

import layers
import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

from support.variants import edit_json, read_tensors, rewrite

_SCALES = re.compile(r"\.(weight_scale|weight_scale_2|input_scale|[kv]_scale)$")
_CACHE = mtq.FP8_KV_CFG["quant_cfg"]


def _only(preset, pattern):
    """The preset's rules for weights and inputs, held to the layers that match the pattern."""
    return [
        rule | {"quantizer_name": pattern + rule["quantizer_name"]}
        for rule in preset["quant_cfg"]
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
    ]


def _spare(pattern):
    return [{"quantizer_name": pattern, "enable": False}]


_FP8_ATTENTION = _only(mtq.FP8_DEFAULT_CFG, "*self_attn.")
# A preset, and rules that override it.
_RECIPES = {
    "modelopt-nvfp4": (mtq.NVFP4_DEFAULT_CFG, []),
    "modelopt-nvfp4-weight-only": (mtq.W4A16_NVFP4_CFG, []),
    "modelopt-nvfp4-kv": (mtq.NVFP4_DEFAULT_CFG, _spare("*layers.0.self_attn.*_proj*") + _CACHE),
    "modelopt-fp8-tensor": (mtq.FP8_DEFAULT_CFG, []),
    "modelopt-fp8-channel": (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, []),
    "modelopt-fp8-kv": (mtq.FP8_DEFAULT_CFG, _CACHE),
    "modelopt-mixed": (mtq.NVFP4_DEFAULT_CFG, _FP8_ATTENTION + _spare("*layers.0.self_attn.o_proj*") + _CACHE),
    # As Qwen3.6 is published.
    "modelopt-mixed-head": (mtq.W4A16_NVFP4_CFG, _FP8_ATTENTION + _only(mtq.W4A16_NVFP4_CFG, "lm_head.")),
}


def write(source, folder, twin, format, group_size):
    preset, rules = _RECIPES[format]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens = torch.randint(model.config.vocab_size, (4, 128), generator=layers.generator_for("calibration"))
    recipe = copy.deepcopy(preset | {"quant_cfg": preset["quant_cfg"] + rules})
    mtq.quantize(model, recipe, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    if format == "modelopt-nvfp4-kv":  # as in older releases, only hf_quant_config.json tells of the format
        edit_json(folder / "config.json", without=["quantization_config"])

    stored = read_tensors(folder)
    tensors = {name: tensor for name, tensor in stored.items() if not _SCALES.search(name)}
    tensors |= {name: _read(stored, name) for name in tensors if f"{name}_scale" in stored}
    rewrite(source, twin, layers.in_fp32(tensors), dtype="float32")


def _read(stored, name):
    codes, scale = stored[name], stored[f"{name}_scale"]
    if codes.dtype != torch.uint8:
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
    weight = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
    return weight.dequantize(scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16})
