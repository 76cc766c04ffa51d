"""What every library's writer needs to know of a checkpoint's layers."""

import re
import zlib

import torch

from support.variants import is_quantized, read_tensors, rewrite

_OTHER_NAMES = re.compile(r"\.(w[123]|wq_[ab]|wkv|wo_[ab])\.weight$")
_SPARED = re.compile(r"\.compressor\.|\.weights_proj\.")
_NOT_LINEAR = re.compile(r"embed\w*\.weight$|\.(gate|router)\.weight$")
_FIRST_IN_BLOCK = re.compile(r"\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|(gate|up)_proj|w[13]|in_proj_\w+)$")


def linear_layers(tensors):
    """The weights of the modules that are an nn.Linear, by the module's name."""
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.ndim == 2 and not _NOT_LINEAR.search(name)
    }


def split_layers(tensors, group_size=1):
    """The weights to quantize by their module's name, and the names of the linear layers that stay plain."""
    assert not any(name.endswith(("experts.down_proj", "output_linear.weight")) for name in tensors), (
        "the experts are packed; separate them with variants.as_per_expert"
    )
    layers = linear_layers(tensors)
    chosen = {
        layer: weight
        for layer, weight in layers.items()
        if (is_quantized(name := f"{layer}.weight") or _OTHER_NAMES.search(name))
        and not _SPARED.search(name)
        and weight.shape[1] % group_size == 0
    }
    return chosen, sorted({"lm_head", *layers} - set(chosen))


def attention_layers(tensors):
    return sorted({name.removesuffix(".o_proj.weight") for name in tensors if name.endswith("self_attn.o_proj.weight")})


def input_of(layer):
    """A name that layers share if they read the same input, as q, k and v do."""
    return _FIRST_IN_BLOCK.sub("", layer)


def generator_for(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def input_peak(layer):
    """Stands in for calibration, with room for whatever a tiny model computes."""
    return 64 * (1 + torch.rand(1, generator=generator_for(input_of(layer))))


def cache_peak(name):
    """Stands in for calibration. It differs among layers and between keys and values."""
    return 12 * (1 + 3 * torch.rand(1, generator=generator_for(name)))


def save(source, folder, twin, stored, dequantized, config, **config_keys):
    """Writes both checkpoints. `stored` takes the place of the weights that `dequantized` names."""
    assert dequantized, f"{source} has no layer that this format quantizes"
    kept = {name: tensor for name, tensor in read_tensors(source).items() if name not in dequantized}
    rewrite(source, folder, kept | stored, quantization_config=config, **config_keys)
    rewrite(source, twin, in_fp32(kept | dequantized), dtype="float32")


def in_fp32(tensors):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def under(layer, tensors):
    return {f"{layer}.{suffix}": tensor for suffix, tensor in tensors.items()}
