"""Checkpoints that compressed-tensors matches, rounds, packs and describes. Scales come from the weights' range."""

import json
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from support.quantized import layers
from support.variants import read_tensors

_ALL = ["Linear"]
_CACHE = QuantizationArgs(num_bits=8, type="float", strategy="tensor")
_CHANNEL = {"strategy": "channel", "group_size": None}
# Each group is a preset of the library's, its targets, and changes to the preset's weights.
FORMATS = {
    "ct-int4": {"groups": [("W4A16", _ALL, {})]},
    "ct-int4-asymmetric": {"groups": [("W4A16_ASYM", _ALL, {})]},
    "ct-int4-channel": {"groups": [("W4A16", _ALL, _CHANNEL)]},
    "ct-int4-channel-asymmetric": {"groups": [("W4A16_ASYM", _ALL, _CHANNEL)]},
    "ct-int4-actorder-weight": {"groups": [("W4A16", _ALL, {"actorder": "weight"})]},
    "ct-int4-experts": {  # as Kimi K2.5 is published
        "groups": [("W4A16", _ALL, {})],
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
    "ct-nvfp4": {"groups": [("NVFP4", _ALL, {})]},
    "ct-nvfp4-weight-only": {"groups": [("NVFP4A16", _ALL, {})]},
    "ct-mxfp4": {"groups": [("MXFP4A16", _ALL, {})]},
    "ct-fp8-tensor": {"groups": [("FP8", _ALL, {})]},
    "ct-fp8-channel": {"groups": [("FP8_DYNAMIC", _ALL, {})]},
    "ct-fp8-block": {"groups": [("FP8_BLOCK", _ALL, {})]},
    "ct-fp8-kv": {"groups": [("FP8_DYNAMIC", _ALL, {})], "cache": _CACHE},
    "ct-mixed": {  # a class, a pattern and a name, each of which overrides the one before
        "groups": [
            ("NVFP4", _ALL, {}),
            ("FP8_DYNAMIC", [r"re:.*self_attn\."], {}),
            ("W4A16", ["model.layers.1.self_attn.o_proj"], {}),
        ],
        "ignore": ["model.layers.0.self_attn.o_proj", r"re:model\.layers\.1\.mlp\.(shared_experts\.)?down_proj$"],
        "cache": _CACHE,
    },
}


def write(source, folder, twin, format, group_size):
    recipe, tensors = FORMATS[format], read_tensors(source)
    schemes = [_scheme(*group, group_size) for group in recipe["groups"]]
    _, plain = layers.split_layers(tensors, max(scheme.weights.group_size or 1 for scheme in schemes))
    config = QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        ignore=plain + recipe.get("ignore", []),
        kv_cache_scheme=recipe.get("cache"),
    )
    model = _skeleton(layers.linear_layers(tensors))
    apply_quantization_config(model, config, show_progress=False)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    assert modules, f"{source} has no layer that {format} quantizes"
    for name, module in modules.items():
        _observe(name, module)
    config.format = ModelCompressor.from_pretrained_model(model).quantization_config.format
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    used = {tuple(module.quantization_scheme.targets): module.quantization_scheme for module in modules.values()}
    config.config_groups = {f"group_{index}": scheme for index, scheme in enumerate(used.values())}  # with formats

    stored, dequantized = {}, {}
    for name, module in modules.items():
        stored |= layers.under(name, module.state_dict())
        dequantized[f"{name}.weight"] = _read(module.state_dict(), module.quantization_scheme)
    if config.kv_cache_scheme:
        dtype = next(iter(layers.linear_layers(tensors).values())).dtype
        for name in (f"{layer}.{part}_scale" for layer in layers.attention_layers(tensors) for part in "kv"):
            peak = layers.cache_peak(name).to(dtype)
            stored[name] = calculate_qparams(-peak, peak, config.kv_cache_scheme)[0]
    with tempfile.TemporaryDirectory() as scratch:
        compressor.update_config(scratch)
        written = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
    layers.save(source, folder, twin, stored, dequantized, written)


def pack_mxfp4(weight):
    """The codes and the exponents of a matrix, both as bytes."""
    scheme = preset_name_to_scheme("MXFP4A16", _ALL)
    scale, _ = calculate_qparams(*_ranges(weight, scheme.weights), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry("mxfp4-pack-quantized")
    packed = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    return packed["weight_packed"], packed["weight_scale"]


def _scheme(preset, targets, changes, group_size):
    scheme = preset_name_to_scheme(preset, targets).model_dump()
    if preset.startswith("W4A16"):
        scheme["weights"]["group_size"] = group_size
    if preset == "FP8_BLOCK":
        scheme["weights"]["block_structure"] = [group_size, group_size]
        scheme["input_activations"]["group_size"] = group_size
    scheme["weights"] |= changes
    return QuantizationScheme(**scheme)


def _skeleton(weights):
    """Linear layers under the checkpoint's names. transformers would fuse the experts, which the library skips."""
    model = torch.nn.Module()
    for name, weight in weights.items():
        *path, leaf = name.split(".")
        parent = model
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        parent.add_module(leaf, linear)
    return model


def _observe(name, module):
    scheme, peak = module.quantization_scheme, layers.input_peak(name)
    low, high = _ranges(module.weight, scheme.weights)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    scale, zero_point = calculate_qparams(low, high, scheme.weights, global_scale)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero_point)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(-peak, peak))
    if hasattr(module, "input_scale"):
        module.input_scale.copy_(calculate_qparams(-peak, peak, scheme.input_activations)[0])


def _ranges(weight, args):
    """The least and the greatest weight under each scale."""
    if args.strategy == "tensor":
        return weight.min(), weight.max()
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    low, high = (torch.nn.functional.max_pool2d(side[None], block, ceil_mode=True)[0] for side in (-weight, weight))
    return -low, high


def _read(stored, scheme):
    """The library computes in the type of the scales, so it is given them in fp32."""
    stored = dict(stored)
    if stored["weight_scale"].is_floating_point():
        stored["weight_scale"] = stored["weight_scale"].float()
    if "weight_global_scale" in stored:  # NVFP4's `decompress` always rounds to bf16; these are its two steps
        rows, pairs = stored["weight_packed"].shape
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
        return dequantize(
            codes, stored["weight_scale"], args=scheme.weights, global_scale=stored["weight_global_scale"]
        )
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]
