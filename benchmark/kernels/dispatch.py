"""Dispatch and combine in DeepEP's published shapes, through Baton's dispatchers: DeepEP beside the portable one.

    python -m benchmark.kernels.dispatch [--ranks 8] [--backends none deepep] [--json results.json]

It starts a rank on each of 8 GPUs. A time is the slowest rank's, and includes all that a layer pays: the layout,
quantizing to FP8, and counting tokens. Bytes are those that must move, whatever does: a token once for each rank that
holds any of its experts, in FP8 on the way there and in bf16 on the way back. DeepEP's own benchmark, on 8 H200s, takes
41 us for the layout of 4,096 tokens and 504 us to dispatch them, quantized already: 318 GB/s by the same count.

With --tiny it runs the portable dispatcher on two CPU ranks, which only shows that it works.
"""

import socket
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from baton.parallel.groups import Mesh, Rendezvous, join_mesh
from baton.parallel.moe.base import FP8_BLOCK, DispatchOptions, GlobalTokenCounts
from baton.parallel.moe.deepep import load_deepep
from baton.parallel.moe.select import open_dispatcher
from baton.parallel.topology import ParallelRank, Topology
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json
from benchmark.kernels.timing import device_time_s

HOST = "127.0.0.1"
TIMEOUT_S = 300
ROUNDS = 9
CALLS_PER_ROUND = 10


@dataclass(frozen=True)
class DispatchSetup:
    """The ranks, back ends and MoE shapes of a run."""

    device: str
    ranks: int
    backends: tuple[str, ...]
    hidden: int
    experts: int
    top_k: int
    prefill_tokens: int  # of each rank, eagerly, in DeepEP's normal mode
    decode_tokens: int  # likewise in a graph, in its low-latency mode


FULL = DispatchSetup(
    "cuda", 8, ("none", "deepep"), hidden=7168, experts=256, top_k=8, prefill_tokens=4096, decode_tokens=128
)
TINY = DispatchSetup("cpu", 2, ("none",), hidden=128, experts=8, top_k=2, prefill_tokens=32, decode_tokens=4)


def parse_arguments() -> tuple[DispatchSetup, Path | None]:
    parser = new_parser("kernels.dispatch", __doc__)
    parser.add_argument("--tiny", action="store_true", help="small shapes on a CPU")
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8))
    parser.add_argument("--backends", nargs="+", choices=FULL.backends, help="as for --moe-a2a-backend")
    arguments = parser.parse_args()
    setup = TINY if arguments.tiny else FULL
    setup = replace(setup, ranks=arguments.ranks or setup.ranks, backends=tuple(arguments.backends or setup.backends))
    if not arguments.tiny and torch.cuda.device_count() < setup.ranks:
        parser.error(f"{setup.ranks} ranks need as many GPUs, not {torch.cuda.device_count()}; --tiny runs without any")
    return setup, arguments.json


def eager_time_s(call: Callable[[], object], mesh: Mesh, device: torch.device) -> float:
    """Times a call by the host's clock, since an eager dispatch makes the host wait for its counts."""

    def when_all_are_idle_s() -> float:
        mesh.world.all_reduce(torch.zeros(1, device=device)).item()
        return time.perf_counter()

    def round_s() -> float:
        start_s = when_all_are_idle_s()
        for _ in range(CALLS_PER_ROUND):
            call()
        return (when_all_are_idle_s() - start_s) / CALLS_PER_ROUND

    return statistics.median(round_s() for _ in range(ROUNDS))


def measure(setup: DispatchSetup, mesh: Mesh, device: torch.device, backend: str, in_graph: bool) -> Json:
    tokens, mode = (setup.decode_tokens, "low_latency") if in_graph else (setup.prefill_tokens, "normal")
    kernels = load_kernels("triton" if device.type == "cuda" else "torch")
    sizes = setup.experts, setup.top_k, setup.hidden
    options = DispatchOptions(backend, mode, *sizes, torch.bfloat16, device, kernels, True, setup.decode_tokens)
    torch.manual_seed(mesh.rank_info.rank)
    x = torch.randn((tokens, setup.hidden), dtype=torch.bfloat16, device=device)
    weights, experts = torch.rand((tokens, setup.experts), device=device).topk(setup.top_k)
    token_counts = GlobalTokenCounts(
        (tokens,) * setup.ranks, torch.ones(tokens, dtype=torch.bool, device=device) if in_graph else None
    )

    (dispatcher := open_dispatcher(mesh, options)).end_startup()  # or it would wait for all ranks, as in a start
    dispatch = partial(dispatcher.dispatch, x, experts, weights, token_counts)
    time_s = partial(device_time_s, device=device) if in_graph else partial(eager_time_s, mesh=mesh, device=device)
    own_dispatch_s, arrived = time_s(dispatch), dispatch()
    own_combine_s = time_s(partial(arrived.combine, x.new_zeros(arrived.x.shape)))
    own_copies = sum(len(set(owners)) for owners in (experts // (setup.experts // setup.ranks)).tolist())

    of_ranks = mesh.world.all_gather(torch.tensor([own_dispatch_s, own_combine_s, own_copies], device=device))
    (dispatch_s, combine_s), copies = of_ranks[:, :2].amax(dim=0).tolist(), of_ranks[:, 2].mean().item()
    return {
        "dispatcher": f"deepep {mode}" if backend == "deepep" else "all-to-all",
        "tokens": tokens,
        "ranks_per_token": copies / tokens,
        "dispatch_us": 1e6 * dispatch_s,
        "dispatch_gb_per_s": copies * (setup.hidden + 4 * setup.hidden // FP8_BLOCK[1]) / dispatch_s / 1e9,
        "combine_us": 1e6 * combine_s,
        "combine_gb_per_s": copies * 2 * setup.hidden / combine_s / 1e9,
    }


def run_rank(rank: int, setup: DispatchSetup, listener: socket.socket, output: Path | None) -> None:
    device = torch.device("cuda", rank) if setup.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank_info = ParallelRank(Topology(tp=setup.ranks, dp=setup.ranks, ep=setup.ranks), rank)
    if "deepep" in setup.backends:
        with suppress(StartupError):  # its turn reports that
            load_deepep()
    rendezvous = Rendezvous(HOST, listener.getsockname()[1], listener if rank == 0 else None, "lo", TIMEOUT_S)
    mesh = join_mesh(rank_info, rendezvous, device, "nccl" if device.type == "cuda" else "gloo")
    try:
        rows = [measure(setup, mesh, device, name, in_graph) for in_graph in (False, True) for name in setup.backends]
    except StartupError as error:
        sys.exit(str(error))
    if rank == 0:
        print_table(f"{setup.ranks} ranks, hidden size {setup.hidden}, top-{setup.top_k} of {setup.experts}, FP8", rows)
        if output:
            write_json(output, {"device": setup.device, "ranks": setup.ranks, "dispatch": rows})
    dist.destroy_process_group()


def main() -> None:
    setup, output = parse_arguments()
    with socket.create_server((HOST, 0)) as listener:
        spawn(run_rank, (setup, listener, output), setup.ranks)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
