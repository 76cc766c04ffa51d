"""Decode and prefill speed of the gated delta rule, beside a plain copy and flash-linear-attention (fla).

    python -m benchmark.kernels.delta_net [--tp-size 4] [--state-dtype bfloat16] [--json results.json]

This needs a GPU, and `fla-core` for fla's columns. fla is given its best case: contiguous inputs and an unpaged state.
Where FlashInfer suits the GPU, prefill is also timed through its adapter, which leaves short prompts to Baton's kernel.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton_kernel import kernel_module, load_kernel
from benchmark.common.arguments import new_parser, parse_for_gpu
from benchmark.common.output import MIB, Json, print_table, write_json
from benchmark.kernels.timing import copy_bandwidth, device_time_s

DECODE_BATCHES = [1, 2, 4, 8, 16, 32, 64, 128, 256]
PREFILL_LENGTHS = {
    "1 x 512": [512],
    "1 x 2048": [2048],
    "1 x 8192": [8192],
    "4 x 2048": [2048] * 4,
    "32 x 256": [256] * 32,
    "4096 + 64 x 1": [4096] + [1] * 64,
}
# Decode takes turns over layers that hold this much state, so that it does not find a state in the cache.
COLD_BYTES = 256 * MIB
# Qwen3-Next's pages, of 384 KiB, in lines of 128 fp32 values.
LINES_PER_BLOCK = 768
MAX_RELATIVE_DIFFERENCE = 0.03


@dataclass(frozen=True)
class DeltaSetup:
    """The device, kernel implementation and head sizes of a run."""

    device: torch.device
    kind: str
    state_dtype: torch.dtype
    key_heads: int
    value_heads: int
    dim: int
    cold_bytes: int
    has_fla: bool

    @property
    def state_elements(self) -> int:
        return self.value_heads * self.dim**2


class DeltaLayer:
    """The inputs and the state of one layer, for sequences of these lengths."""

    def __init__(self, setup: DeltaSetup, lengths: list[int]) -> None:
        self.setup, self.longest = setup, max(lengths)
        batch, tokens, heads = len(lengths), sum(lengths), setup.value_heads
        block_elements = LINES_PER_BLOCK * setup.dim
        width = cdiv(setup.state_elements, block_elements)
        with setup.device:
            self.qkv = torch.randn(tokens, (2 * setup.key_heads + heads) * setup.dim, dtype=torch.bfloat16)
            self.a, self.b = torch.randn(2, tokens, heads, dtype=torch.bfloat16)
            self.a_log, self.dt_bias = torch.linspace(-6, 1, heads), torch.randn(heads)
            self.pool = torch.randn(batch * width, block_elements, dtype=setup.state_dtype)
            self.table = torch.randperm(batch * width, dtype=torch.int32).view(batch, width)
            self.offsets = torch.arange(heads, dtype=torch.int32) * setup.dim**2
            self.rows, self.starts = torch.arange(batch), torch.tensor([0, *accumulate(lengths)])

    def baton(self, phase: str, kind: str | None = None) -> Callable[[], Tensor]:
        name = "delta_prefill" if phase == "prefill" else "delta_runs"
        kernel = load_kernel(name, kind or self.setup.kind)
        inputs = (self.qkv, self.a, self.b, self.a_log, self.dt_bias)
        paged = (self.pool, self.table, self.offsets, self.rows)
        ragged = (self.starts, self.longest) if phase == "prefill" else (1, False)
        return partial(kernel, *inputs, *paged, self.setup.key_heads, self.setup.dim, *ragged)

    def fla(self, phase: str) -> Callable[[], tuple[Tensor, Tensor]]:
        setup, rules = self.setup, import_module("fla.ops.gated_delta_rule")
        rule = rules.chunk_gated_delta_rule if phase == "prefill" else rules.fused_recurrent_gated_delta_rule
        heads = self.qkv.view(len(self.qkv), -1, setup.dim)
        qkv = torch.split(heads, [setup.key_heads, setup.key_heads, setup.value_heads], dim=1)
        # Its inputs are [batch, tokens, ...], and ragged sequences go in a batch of one.
        q, k, v, a, b = (x.unsqueeze(0 if phase == "prefill" else 1).contiguous() for x in (*qkv, self.a, self.b))
        state = self.pool[self.table].flatten(1)[:, : setup.state_elements]
        options = {
            "initial_state": state.contiguous().view(-1, setup.value_heads, setup.dim, setup.dim),
            "output_final_state": True,
            "state_v_first": True,
            "cu_seqlens": self.starts if phase == "prefill" else None,
            "A_log": self.a_log,
            "dt_bias": self.dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }
        return partial(rule, q, k, v, g=a, beta=b, **options)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("kernels.delta_net", __doc__)
    parser.add_argument("--value-heads", type=int, choices=(16, 32, 48, 64), default=32)
    parser.add_argument(
        "--tp-size", type=int, choices=(1, 2, 4, 8), default=1, help="time one rank's share of the heads"
    )
    parser.add_argument("--state-dtype", choices=("float32", "bfloat16"), default="float32")
    return parse_for_gpu(parser)


def check_agreement(layer: DeltaLayer, phase: str) -> None:
    """fla goes first, as Baton changes the state that both start from."""
    theirs, ours = layer.fla(phase)()[0].flatten(0, 1).float(), layer.baton(phase)().float()
    difference = float((ours - theirs).norm() / theirs.norm())
    if not difference < MAX_RELATIVE_DIFFERENCE:
        raise SystemExit(f"the outputs of {phase} differ from fla's by {difference:.1%}")


def mean_time_us(calls: list[Callable[[], object]], device: torch.device) -> float:
    # The results are kept, or fla would write every layer's new state to the same memory, which stays in the cache.
    return device_time_s(lambda: [call() for call in calls], device) / len(calls) * 1e6


def compare(setup: DeltaSetup, layers: list[DeltaLayer], phase: str) -> Json:
    baton_us = mean_time_us([layer.baton(phase) for layer in layers], setup.device)
    if not setup.has_fla:
        return {"baton_us": baton_us, "fla_us": None, "speedup": None}
    check_agreement(layers[0], phase)
    fla_us = mean_time_us([layer.fla(phase) for layer in layers], setup.device)
    return {"baton_us": baton_us, "fla_us": fla_us, "speedup": fla_us / baton_us}


def measure_decode(setup: DeltaSetup, batch: int, copy_bytes_per_s: float) -> Json:
    state_bytes = batch * setup.state_elements * setup.state_dtype.itemsize
    layers = [DeltaLayer(setup, [1] * batch) for _ in range(max(1, setup.cold_bytes // state_bytes))]
    times = compare(setup, layers, "decode")
    bytes_per_s = 2 * state_bytes / times["baton_us"] * 1e6
    return {"batch": batch, **times, "gb_per_s": bytes_per_s / 1e9, "share_of_copy": bytes_per_s / copy_bytes_per_s}


def measure_prefill(setup: DeltaSetup, name: str, lengths: list[int]) -> Json:
    layer = DeltaLayer(setup, lengths)
    row = {"sequences": name, **compare(setup, [layer], "prefill"), "flashinfer_us": None}
    if setup.device.type == "cuda" and kernel_module("delta_prefill", "flashinfer").suits(setup.device):
        row["flashinfer_us"] = mean_time_us([layer.baton("prefill", "flashinfer")], setup.device)
    return row


def main(arguments: argparse.Namespace) -> None:
    state_dtype = getattr(torch, arguments.state_dtype)
    if arguments.tiny:
        setup = DeltaSetup(torch.device("cpu"), "reference", state_dtype, 1, 2, 16, cold_bytes=0, has_fla=False)
        batches, prefills = DECODE_BATCHES[:3], {"70 + 2 x 1": [70, 1, 1]}
    else:
        heads, has_fla = (16 // arguments.tp_size, arguments.value_heads // arguments.tp_size), bool(find_spec("fla"))
        setup = DeltaSetup(torch.device("cuda"), "fused", state_dtype, *heads, 128, COLD_BYTES, has_fla)
        batches, prefills = DECODE_BATCHES, PREFILL_LENGTHS

    device = "cpu" if arguments.tiny else torch.cuda.get_device_name()
    copy_bytes_per_s = copy_bandwidth(setup.device)
    decode = [measure_decode(setup, batch, copy_bytes_per_s) for batch in batches]
    print_table(f"Decode on {device}, where a copy reads and writes {copy_bytes_per_s / 1e9:,.0f} GB/s", decode)
    prefill = [measure_prefill(setup, name, lengths) for name, lengths in prefills.items()]
    print_table("Prefill", prefill)
    if arguments.json:
        settings = {"device": device, "value_heads": setup.value_heads, "state_dtype": arguments.state_dtype}
        results = {"copy_gb_per_s": copy_bytes_per_s / 1e9, "decode": decode, "prefill": prefill}
        write_json(arguments.json, settings | results)


if __name__ == "__main__":
    with torch.no_grad():
        main(parse_arguments())
