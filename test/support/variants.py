"""Rewrites a tiny checkpoint into the other forms in which models are published."""

import json
import re
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file

_FP8 = torch.float8_e4m3fn
# Embeddings, the head, norms, routers, convolutions and the delta net's narrow projections stay as they are.
_QUANTIZED = re.compile(
    r"\.(\w+_proj|kv_a_proj_with_mqa|in_proj_(qkvz|qkv|z)|(in|out)put_linear)\.weight$|\.experts\.\w+_proj$"
)
_QUANTIZED_W = re.compile(r"(attn\.w(q_[ab]|kv|o_[ab])|indexer\.w(q_b|k)|\.w[123])\.weight$")
_PACKED = re.compile(r"(.*)\.(?:experts\.(gate_up|down)_proj|(in|out)put_linear\.weight)(_scale_inv)?")


def is_quantized(name):
    """Whether an FP8 checkpoint of DeepSeek's or Qwen's stores this tensor in FP8."""
    return bool(_QUANTIZED.search(name) or _QUANTIZED_W.search(name)) and not re.search(
        r"visual\.|vision_tower\.|\.(eh|weights)_proj\.", name
    )


def read_tensors(folder):
    return load_file(folder / "model.safetensors")


def rewrite(source, target, tensors, **config_keys):
    """Copies a checkpoint, with other tensors and with keys added to its config.json."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, target / "model.safetensors", metadata={"format": "pt"})
    edit_json(target / "config.json", **config_keys)
    return target


def reconfigure(source, target, without=(), **config_keys):
    shutil.copytree(source, target, dirs_exist_ok=True)
    edit_json(target / "config.json", without, **config_keys)
    return target


def edit_json(path, without=(), **keys):
    content = json.loads(path.read_text())
    for key in without:
        del content[key]
    path.write_text(json.dumps(content | keys))


def as_shards(source, target, shard_of):
    """`shard_of` takes a tensor's name to the number of its file."""
    tensors = read_tensors(source)
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    files = {name: f"model-{shard_of(name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, target / file)
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return target


def as_packed_experts(source, target):
    """Two tensors for all of a layer's experts, as Qwen3.5 has them."""
    tensors = read_tensors(source)
    blocks = [name.removesuffix(".0.up_proj.weight") for name in tensors if name.endswith(".experts.0.up_proj.weight")]
    assert blocks, "there are no separate experts to pack"
    for block in blocks:
        count = sum(name.startswith(f"{block}.") for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.gate_up_proj": torch.cat((gate, up), dim=1), f"{block}.down_proj": down}
    return rewrite(source, target, tensors)


def as_per_expert(source, target):
    """Three tensors for each expert. transformers writes this form itself, but cannot even read it for Granite."""
    tensors = read_tensors(source)
    matches = [match for name in tensors if (match := _PACKED.fullmatch(name))]
    assert matches, "there are no packed experts to separate"
    for match in matches:
        parts = ("gate", "up") if (match[2] or match[3]) in ("gate_up", "in") else ("down",)
        for expert, weight in enumerate(tensors.pop(match[0])):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                tensors[f"{match[1]}.experts.{expert}.{part}_proj.weight{match[4] or ''}"] = rows
    return rewrite(source, target, tensors)


def as_fp8(source, target, block=(32, 32), scale_dtype=torch.float32):
    """Returns two folders in `target`: a block-scaled FP8 checkpoint, and its dequantized twin for the oracle."""
    stored = read_tensors(source)
    twin = {name: tensor.float() for name, tensor in stored.items()}
    for name in filter(is_quantized, list(twin)):
        if f"{name}_bias" in stored:
            continue  # nobody publishes gpt-oss's transposed stacks in FP8
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # whatever else the checkpoint holds
        scales = _block_scales(twin[name], block, generator).to(scale_dtype)
        rows, columns = twin[name].shape[-2:]
        spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
        stored |= {name: (twin[name] / spread).to(_FP8), f"{name}_scale_inv": scales}
        twin[name] = stored[name].float() * spread
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return (
        rewrite(source, target / "fp8", stored, quantization_config=quantization),
        rewrite(source, target / "dequantized", twin, dtype="float32"),
    )


def as_rounded_on_load(source, target):
    """The weights that `--quantization fp8` stands for, in fp32."""
    tensors = {name: tensor.float() for name, tensor in read_tensors(source).items()}
    for name in filter(is_quantized, tensors):
        if ".kv_b_proj." not in name:
            matrices = list(tensors[name].view(-1, *tensors[name].shape[-2:]))
            if name.endswith("gate_up_proj") and f"{name}_bias" in tensors:  # gpt-oss's alternate
                matrices = [matrix[:, parity::2] for matrix in matrices for parity in (0, 1)]
            for matrix in matrices:
                for block in (block for band in matrix.split(128) for block in band.split(128, dim=1)):
                    block.copy_(through_fp8(block, block.abs().max()))
    return rewrite(source, target, tensors, dtype="float32")


def through_fp8(x, peak):
    """Rounds `x` as e4m3 does when `peak` is scaled to its largest value."""
    scale = peak * (1 / torch.finfo(_FP8).max)
    return (x * scale.reciprocal()).to(_FP8).float() * scale


def _block_scales(weight, block, generator):
    # The blocks at the edges may be partial.
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    # Random blocks all peak alike. Uneven headroom makes a scale from the wrong block a gross error.
    headroom = 2 ** torch.randint(4, peaks.shape, generator=generator)
    return peaks * headroom / torch.finfo(_FP8).max
