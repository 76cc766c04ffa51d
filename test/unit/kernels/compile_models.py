"""Compiles the kernels that published models launch on other GPUs, and prints what each needs as JSON.

An argument is TARGET[:MODELS[:KERNELS]], where the last two are regular expressions:

    python -m unit.kernels.compile_models gfx942 'sm_89:Qwen3.5-4B:_attend_tile|scan_chunks'
"""

import json
import os
import re
import sys

import torch

from baton.parallel.topology import Topology
from baton_kernel.pdl import set_pdl
from support.published_shapes import SHAPES
from unit.kernels.absent_gpu import absent_gpu
from unit.kernels.meta_model import MetaModel

TP8, DP8 = {" at TP 8": Topology(tp=8)}, {" at DP 8": Topology(tp=8, dp=8, ep=8)}
SPLIT = {
    **dict.fromkeys(("DeepSeek-V3.1", "DeepSeek-V4-Flash"), TP8 | DP8),
    **dict.fromkeys(("GLM-4.7", "GLM-5.2-NVFP4", "Kimi-K2.5"), TP8),
    "DeepSeek-V3.2": DP8,
    "gpt-oss-120b": {"": Topology(), " at TP 4": Topology(tp=4)},
}
# With quantized weights only the KV cache would change, which other models show for all but sparse attention.
MODELS = {
    name + split + precision: (keys, topology, bool(precision))
    for name, keys in SHAPES.items()
    for split, topology in SPLIT.get(name, {"": Topology()}).items()
    for precision in ("", " in FP8")
    if not precision or "index_topk" in keys or "quantization_config" not in keys.get("text_config", keys)
}


@torch.inference_mode()
def compile_models(target, models=".*", kernels=".*"):
    with absent_gpu(target, merges_sizes=True) as gpu:
        gpu.only = kernels
        set_pdl(gpu.limits.has_dependent_launch)
        first_users = {}
        for name in (name for name in MODELS if re.fullmatch(models, name)):
            gpu.tried.clear()
            MetaModel(*MODELS[name]).serve()
            first_users = dict.fromkeys(gpu.tried, name) | first_users
        return [summary(kernel, model, bool(gpu.refusal(kernel))) for kernel, model in first_users.items()]


def summary(kernel, model, is_refused):
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    return {
        "name": kernel.name,
        "model": model,
        "is_refused": is_refused,
        "shared_bytes": kernel.metadata.shared,
        "mma_instructions": sorted(set(re.findall(r"\b(?:(?:wg|tcgen05\.)?mma\.|v_mfma_)[\w.:]+", code))),
    }


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # nothing here reads it, and it takes time
    print(json.dumps({case: compile_models(*case.split(":")) for case in sys.argv[1:]}))
