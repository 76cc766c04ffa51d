"""Compiles the attention kernels of the standard models for an H100, and prints their hot loops as JSON."""

import json
import re
import subprocess
import tempfile
from functools import partial

import torch
import triton

from baton_kernel import load_kernels
from baton_kernel.pdl import set_pdl
from unit.kernels.absent_gpu import absent_gpu, describe
from unit.kernels.compile_for_h100 import FP8, attention, latent_decode, latent_prefill, latent_rope, vector

BF16 = torch.bfloat16
# A rank's query heads, KV heads and head size.
GQA = {"Llama-3.1-8B": (32, 8, 128), "Qwen3-0.6B": (16, 8, 128), "Qwen3-Next at TP 4": (4, 1, 256)}
MLA = {"DeepSeek at TP 8": 16, "DeepSeek at DP 8": 128}


def calls(kernels):
    for suffix, cache in (("", BF16), (", FP8 cache", FP8)):
        for model, (q_heads, kv_heads, dim) in GQA.items():
            yield model + suffix, partial(attention, kernels, 2, BF16, q_heads, kv_heads, 16, dim, cache)
        for model, heads in MLA.items():
            yield model + suffix, partial(latent_decode, kernels, 2, heads, cache)
    yield "DeepSeek's draft at DP 8", partial(latent_decode, kernels, 2, 128, BF16, vector(2))
    yield "DeepSeek's prompts", partial(latent_prefill, kernels, 2)
    yield "DeepSeek's cache writes", partial(latent_rope, kernels, 2, 128, BF16, interleaved=True)


def hot_loops(kernel):
    """The SASS instructions of each loop that uses the tensor cores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code, labels = [], {}
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(?:@\S+ )?(.*?) ?;", sass, re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        jump = re.match(r"BRA.*(\.L_x_\d+)", instruction)
        if jump and jump[1] in labels and count(loop := code[labels[jump[1]] :], "HG?MMA"):
            yield loop


def count(code, pattern):
    return sum(re.match(pattern, instruction) is not None for instruction in code)


def lead_tiles(loop):
    """The fewest products between a copy of KV cache and the wait for it, in turns of the loop. 0 without a copy."""
    groups, leads, products, copies_cache = [], [], 0, False
    for instruction in loop * 5:
        products += count([instruction], "HG?MMA")
        copies_cache |= bool(re.match(r"LDGSTS\S*\.(64|128)", instruction))  # block ids are narrower
        if instruction.startswith("LDGDEPBAR"):
            groups.append(products if copies_cache else None)
            copies_cache = False
        elif wait := re.match(r"DEPBAR\.LE SB0, (\w+)", instruction):
            while len(groups) > int(wait[1], 16):
                if (committed := groups.pop(0)) is not None:
                    leads.append(products - committed)
    return min(leads, default=0) / count(loop, "HG?MMA")


def summary(loop):
    return {
        "instructions": len(loop),
        "spills": count(loop, "LDL|STL"),
        "blocking_loads": count(loop, r"LDG\.\S*(64|128|[US]8|[US]16)"),  # but for block ids, which come a turn ahead
        "byte_loads": count(loop, r"LDS\.U8"),
        "product_waits": count(loop, r"WARPGROUP\.DEPBAR"),
        "lead_tiles": lead_tiles(loop),
    }


def main():
    set_pdl(True)
    compiled = {}
    with absent_gpu("sm_90") as gpu:
        for model, call in calls(load_kernels("triton")):
            gpu.tried.clear()
            call()
            compiled[model] = [describe(k) | {"loops": [summary(loop) for loop in hot_loops(k)]} for k in gpu.tried]
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
