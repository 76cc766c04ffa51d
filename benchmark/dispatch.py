"""Dispatch and combine in DeepEP's published shapes, through Baton's dispatchers: DeepEP beside the portable one.

    python benchmark/dispatch.py [--ranks 8] [--backends none deepep] [--json results.json]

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
from common.arguments import new_parser
from common.output import Json, print_table, write_json
from timing import device_time_s
from torch.multiprocessing.spawn import spawn

from baton.parallel.groups import Mesh, Rendezvous, join_mesh
from baton.parallel.moe.base import FP8_BLOCK, DispatchOptions, GlobalTokenCounts
from baton.parallel.moe.deepep import load_deepep
from baton.parallel.moe.select import open_dispatcher
from baton.parallel.topology import ParallelRank, Topology
from baton.utils.errors import StartupError
from baton_kernel import load_kernels

HOST = "127.0.0.1"
TIMEOUT_S = 300
ROUNDS = 9
CALLS_PER_ROUND = 10


@dataclass(frozen=True)
class Plan:
    device: str
    ranks: int
    backends: tuple[str, ...]
    hidden: int
    experts: int
    top_k: int
    prefill_tokens: int  # of each rank, eagerly, in DeepEP's normal mode
    decode_tokens: int  # likewise in a graph, in its low-latency mode


FULL = Plan("cuda", 8, ("none", "deepep"), hidden=7168, experts=256, top_k=8, prefill_tokens=4096, decode_tokens=128)
TINY = Plan("cpu", 2, ("none",), hidden=128, experts=8, top_k=2, prefill_tokens=32, decode_tokens=4)


def parse_arguments() -> tuple[Plan, Path | None]:
    parser = new_parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="small shapes on a CPU")
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8))
    parser.add_argument("--backends", nargs="+", choices=FULL.backends, help="as for --moe-a2a-backend")
    arguments = parser.parse_args()
    plan = TINY if arguments.tiny else FULL
    plan = replace(plan, ranks=arguments.ranks or plan.ranks, backends=tuple(arguments.backends or plan.backends))
    if not arguments.tiny and torch.cuda.device_count() < plan.ranks:
        parser.error(f"{plan.ranks} ranks need as many GPUs, not {torch.cuda.device_count()}; --tiny runs without any")
    return plan, arguments.json


def eager_time_s(call: Callable[[], object], mesh: Mesh, device: torch.device) -> float:
    """By the host's clock, since an eager dispatch makes the host wait for its counts."""

    def when_all_are_idle_s() -> float:
        mesh.world.all_reduce(torch.zeros(1, device=device)).item()
        return time.perf_counter()

    def round_s() -> float:
        start_s = when_all_are_idle_s()
        for _ in range(CALLS_PER_ROUND):
            call()
        return (when_all_are_idle_s() - start_s) / CALLS_PER_ROUND

    return statistics.median(round_s() for _ in range(ROUNDS))


def measure(plan: Plan, mesh: Mesh, device: torch.device, backend: str, in_graph: bool) -> Json:
    tokens, mode = (plan.decode_tokens, "low_latency") if in_graph else (plan.prefill_tokens, "normal")
    kernels = load_kernels("triton" if device.type == "cuda" else "torch")
    sizes = plan.experts, plan.top_k, plan.hidden
    options = DispatchOptions(backend, mode, *sizes, torch.bfloat16, device, kernels, True, plan.decode_tokens)
    torch.manual_seed(mesh.place.rank)
    x = torch.randn((tokens, plan.hidden), dtype=torch.bfloat16, device=device)
    weights, experts = torch.rand((tokens, plan.experts), device=device).topk(plan.top_k)
    token_counts = GlobalTokenCounts(
        (tokens,) * plan.ranks, torch.ones(tokens, dtype=torch.bool, device=device) if in_graph else None
    )

    (dispatcher := open_dispatcher(mesh, options)).end_startup()  # or it would wait for all ranks, as in a start
    dispatch = partial(dispatcher.dispatch, x, experts.int(), weights, token_counts)
    time_s = partial(device_time_s, device=device) if in_graph else partial(eager_time_s, mesh=mesh, device=device)
    own_dispatch_s, arrived = time_s(dispatch), dispatch()
    own_combine_s = time_s(partial(arrived.combine, x.new_zeros(arrived.x.shape)))
    own_copies = sum(len(set(owners)) for owners in (experts // (plan.experts // plan.ranks)).tolist())

    of_ranks = mesh.world.gather(torch.tensor([own_dispatch_s, own_combine_s, own_copies], device=device))
    (dispatch_s, combine_s), copies = of_ranks[:, :2].amax(dim=0).tolist(), of_ranks[:, 2].mean().item()
    return {
        "dispatcher": f"deepep {mode}" if backend == "deepep" else "all-to-all",
        "tokens": tokens,
        "ranks_per_token": copies / tokens,
        "dispatch_us": 1e6 * dispatch_s,
        "dispatch_gb_per_s": copies * (plan.hidden + 4 * plan.hidden // FP8_BLOCK[1]) / dispatch_s / 1e9,
        "combine_us": 1e6 * combine_s,
        "combine_gb_per_s": copies * 2 * plan.hidden / combine_s / 1e9,
    }


def run_rank(rank: int, plan: Plan, listener: socket.socket, output: Path | None) -> None:
    device = torch.device("cuda", rank) if plan.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    place = ParallelRank(Topology(tp=plan.ranks, dp=plan.ranks, ep=plan.ranks), rank)
    if "deepep" in plan.backends:
        with suppress(StartupError):  # its turn reports that
            load_deepep()
    rendezvous = Rendezvous(HOST, listener.getsockname()[1], listener if rank == 0 else None, "lo", TIMEOUT_S)
    mesh = join_mesh(place, rendezvous, device, "nccl" if device.type == "cuda" else "gloo")
    try:
        rows = [measure(plan, mesh, device, name, in_graph) for in_graph in (False, True) for name in plan.backends]
    except StartupError as error:
        sys.exit(str(error))
    if rank == 0:
        print_table(f"{plan.ranks} ranks, hidden size {plan.hidden}, top-{plan.top_k} of {plan.experts}, FP8", rows)
        if output:
            write_json(output, {"device": plan.device, "ranks": plan.ranks, "dispatch": rows})
    dist.destroy_process_group()


def main() -> None:
    plan, output = parse_arguments()
    with socket.create_server((HOST, 0)) as listener:
        spawn(run_rank, (plan, listener, output), plan.ranks)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
