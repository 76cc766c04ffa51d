"""Loading holds the model's own weights and one shard, and no more. Each load runs in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.covering import INTEGRATION
from support.inline import InlineEngine
from support.variants import as_fp8, as_packed_experts, as_shards, read_tensors

pytestmark = [INTEGRATION, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

LARGE = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 12, "vocab_size": 8192}


def status_bytes(key):
    return int(re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak_growth_bytes(tiny, large, dtype, quantization):
    """Resident memory counts the pages of mapped files too."""
    flags = {"dtype": dtype, "quantization": quantization or None, "max_total_tokens": 16, "max_running_requests": 1}
    InlineEngine(Path(tiny), **flags)  # brings in the code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    InlineEngine(Path(large), **flags)
    return status_bytes("VmHWM") - before


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("plain", "bfloat16"),
        ("plain", "float32"),
        ("tied", "float32"),
        ("packed", "bfloat16"),
        ("fp8", "bfloat16"),
        ("quantized on load", "bfloat16"),
    ],
)
def test_peak_memory(checkpoint, tmp_path, pytestconfig, form, dtype):
    model = checkpoint("qwen3_moe", dtype="bfloat16", tie_word_embeddings=form == "tied", **LARGE)
    weights_bytes = sum(tensor.numel() for tensor in read_tensors(model).values()) * 2  # in fp32 too
    if form == "packed":
        model = as_packed_experts(model, tmp_path / "packed")
    elif form == "fp8":
        model, _ = as_fp8(model, tmp_path, block=(128, 128))
    folder = as_shards(model, tmp_path / "sharded", lambda name: int((re.findall(r"\d+", name) or [0])[0]) // 2)
    shard_bytes = max(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    code = "import sys, unit.checkpoint.test_streaming as t; print(t.peak_growth_bytes(*sys.argv[1:]))"
    arguments = checkpoint("qwen3_moe"), folder, dtype, "fp8" * (form == "quantized on load")
    peak_bytes = int(
        subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=pytestconfig.rootpath / "test")
    )
    print(f"weights {weights_bytes >> 20} MiB, shard {shard_bytes >> 20} MiB, peak growth {peak_bytes >> 20} MiB")
    assert weights_bytes <= peak_bytes <= weights_bytes + shard_bytes
