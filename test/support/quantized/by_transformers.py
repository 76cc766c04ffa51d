"""The formats that transformers reads itself. It packs FP4 only on a GPU, so compressed-tensors does that for it."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.quantized import layers
from support.quantized.by_compressed_tensors import pack_mxfp4
from support.variants import read_tensors

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# The names of the scales of a weight, of its input and of the cache.
_BY_TENSOR = {
    "fp8-tensor-dynamic": ("weight_scale", None, None),
    "fp8-tensor-static": ("weight_scale", "input_scale", None),
    "fp8-tensor-kv": ("weight_scale", "input_scale", "kv_scale"),
    "fp8-tensor-scale-inv": ("weight_scale_inv", "activation_scale", None),  # as Mistral publishes
}
FORMATS = (*_BY_TENSOR, "fp8-fp4-experts", "mxfp4")


def write(source, folder, twin, format, group_size):
    tensors = read_tensors(source)
    if format == "mxfp4":
        layers.save(source, folder, twin, *_gpt_oss(tensors))
    elif format == "fp8-fp4-experts":
        layers.save(source, folder, twin, *_deepseek_v4(tensors, group_size), expert_dtype="fp4")
    else:
        layers.save(source, folder, twin, *_by_tensor(tensors, *_BY_TENSOR[format]))


def _by_tensor(tensors, weight_scale, input_scale, cache_scale):
    chosen, plain = layers.split_layers(tensors)
    stored, dequantized = {}, {}
    for layer, weight in chosen.items():
        codes, scale = _round(weight, weight_block_size=None)
        stored |= layers.under(layer, {"weight": codes, weight_scale: scale.reshape(())})
        dequantized[f"{layer}.weight"] = _read(codes, scale)
        if input_scale:
            stored[f"{layer}.{input_scale}"] = layers.input_peak(layer)[0] / _FP8_MAX
    config = {"quant_method": "fp8", "activation_scheme": "static" if input_scale else "dynamic"}
    if weight_scale == "weight_scale_inv":
        config |= {"modules_to_not_convert": plain, "weight_block_size": None}
    else:
        config["ignored_layers"] = plain
    if cache_scale:
        config["kv_cache_scheme"] = "static"
        for layer in layers.attention_layers(tensors):
            stored[f"{layer}.{cache_scale}"] = layers.cache_peak(layer)[0] / _FP8_MAX
    return stored, dequantized, config


def _deepseek_v4(tensors, size):
    """Routed experts in MXFP4, and the rest in blocks of FP8. Every scale is a power of two."""
    chosen, _ = layers.split_layers(tensors)
    assert any(".experts." in layer for layer in chosen), "the model has no experts"
    keys = {"activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [size, size]}
    stored, dequantized = {}, {}
    for layer, weight in chosen.items():
        rows, columns = weight.shape
        if ".experts." in layer:
            codes, scale = pack_mxfp4(weight)
            codes, scale = codes.view(torch.int8), scale.view(torch.float8_e8m0fnu)
            stored |= layers.under(layer, {"weight": codes, "scale": scale})
        else:
            # transformers takes only whole blocks.
            codes, scale = _round(torch.nn.functional.pad(weight, (0, -columns % size, 0, -rows % size)), **keys)
            stored |= layers.under(layer, {"weight": codes[:rows, :columns], "scale": scale})
        dequantized[f"{layer}.weight"] = _read(codes, scale)[:rows, :columns]
    return stored, dequantized, {"quant_method": "fp8", "fmt": "e4m3", **keys}


def _gpt_oss(tensors):
    stored, dequantized = {}, {}
    for name in (name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, columns, rows = tensors[name].shape
        codes, scales = pack_mxfp4(tensors[name].transpose(1, 2).reshape(-1, columns))
        blocks, scales = codes.view(experts, rows, -1, 16), scales.view(experts, rows, -1)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return stored, dequantized, {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def _round(weight, **keys):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**keys))
    rounded = Fp8Quantize(quantizer).convert({"layer.weight": weight})
    return rounded["layer.weight"], rounded["layer.weight_scale_inv"]


def _read(codes, scale):
    return Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
