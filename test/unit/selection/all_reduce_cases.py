"""What each rank runs in the tests of the all-reduce's selection."""

import os
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import reduce
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.distributed import _symmetric_memory

from baton.config.server_args import ServerArgs
from baton.device.platforms import GraphCapture, platform_of
from baton.parallel.symmetric_memory import SymmetricBuffer
from baton.selection.all_reduce import choose_all_reduce, tune_all_reduce
from baton.selection.selector import Selector
from baton.utils.errors import StartupError
from support import symmetric_memory as double

KIB = 1, 4, 16
WINNERS = "one_shot", "two_shot", "nccl"  # at those sizes, as the first rank times them
SUMMED_BYTES = 16, 1024, 1040, 4096, 4112, 16_400, 24


@dataclass
class Start:
    """The circumstances of one start. Where a field holds ranks, it applies to those alone."""

    folder: object  # each rank keeps its verdicts in a folder of its own under it
    faults: dict = field(default_factory=dict)  # by call of the double: the fault's name, and the ranks
    forgetful: tuple = ()
    without_time: tuple = ()
    locked_out: dict = field(default_factory=dict)  # how often each finds the timing lock taken
    flag: str = ""
    hung_after_s: int = 300


def _raise(tensor):
    raise RuntimeError("CUDA driver error")


_FAULTS = {
    "raises": _raise,
    "drops the last vector": lambda out: out.view(-1)[-8:].zero_(),
    "rounds otherwise": lambda out: out.view(-1)[:1].view(torch.int16).bitwise_xor_(1),
    "spins": lambda out: threading.Event().wait(),
}


def terms_of(ranks, size_bytes, seed=0):
    generator = torch.Generator().manual_seed(size_bytes + seed)
    return torch.randn((ranks, size_bytes // 8, 4), generator=generator).bfloat16()


def start_and_sum(rank, start):
    """Selects the all-reduces, and then sums tensors of several sizes with them."""
    double.install(_symmetric_memory)
    group, calls, timed = rank.mesh.attention, [], []
    backend, lock_outs = group.backend_all_reduce, iter(range(start.locked_out.get(rank.index, 0)))

    def observe(call, tensor):
        calls.append((call, tensor.nbytes))
        fault, ranks = start.faults.get(call, ("", ()))
        if rank.index in ranks:
            _FAULTS[fault](tensor)

    def timer(launch):
        launch()
        timed.append(calls[-1])
        call, size_bytes = calls[-1]
        winner = WINNERS[KIB.index(size_bytes >> 10)] if rank.index == 0 else "nccl"
        return 1 if call == winner else 2 if call != "nccl" else 3

    folder = start.folder / f"{rank.index}{'-empty' * (rank.index in start.forgetful)}"
    replaced = {
        "support.symmetric_memory.observe": observe,
        "baton.parallel.symmetric_memory._RENDEZVOUS_TIMEOUT": timedelta(seconds=2 if start.faults else 60),
        "baton.selection.all_reduce._TIMED_KIB": KIB,
        "baton.selection.all_reduce._TIMED_CALLS": 2,
        "baton.selection.all_reduce._HUNG_AFTER_S": start.hung_after_s,
        "baton.selection.selector.GraphTimer": lambda platform: timer,
        "baton.selection.selector.gpu_of": lambda device: None,
        "baton.selection.selector.try_timing": lambda platform: nullcontext(next(lock_outs, None) is None),
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        stack.enter_context(patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)))
        stack.enter_context(patch.object(group, "chosen_all_reduce", None))
        stack.enter_context(patch.object(group, "backend_all_reduce", lambda x: observe("nccl", x) or backend(x)))
        selector = Selector(platform_of(rank.device), rank.mesh.world, 0 if rank.index in start.without_time else 60)
        timeout = group.handle.get_group_store().timeout
        try:
            tune_all_reduce(selector, rank.mesh, torch.bfloat16, start.flag)
        except StartupError as error:
            return str(error)
        assert group.handle.get_group_store().timeout == timeout
        at_start, calls[:] = list(calls), []
        sums = [group.all_reduce(terms_of(group.size, size)[group.rank]).tolist() for size in SUMMED_BYTES]
    ran = [call for call, _ in calls]
    return SimpleNamespace(choices=selector.choices(), at_start=at_start, timed=timed, ran=ran, sums=sums)


def choose_on_gpus(rank):
    args = ServerArgs(model_path="any", tp_size=rank.mesh.topology.tp, enable_torch_symm_mem=True)
    choose_all_reduce(
        selector := Selector(platform_of(rank.device), rank.mesh.world, 60), args, rank.mesh, torch.bfloat16
    )
    return selector.choices()


def replay_both_kernels(rank, size_bytes, calls):
    """A graph runs the kernels in turn through one buffer. Each sum has the bits of adding in the ranks' order."""
    group = rank.mesh.attention
    (buffer := SymmetricBuffer(group.handle)).allocate(size_bytes, torch.bfloat16, rank.device)
    buffer.rendezvous()
    terms, sums = torch.zeros((2, calls, size_bytes // 8, 4), dtype=torch.bfloat16, device=rank.device)

    def launch():
        for number in range(calls):
            sums[number] = (buffer.one_shot, buffer.two_shot)[number % 2](terms[number])

    replay = GraphCapture()(launch)
    for first_seed in (0, calls):
        everyones = torch.stack([terms_of(group.size, size_bytes, first_seed + n) for n in range(calls)], dim=1)
        terms.copy_(everyones[group.rank])
        replay()
        assert torch.equal(sums.cpu(), reduce(torch.add, everyones))
