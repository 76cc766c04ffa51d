"""Selection of the attention group's all-reduce: torch's symmetric memory or NCCL, for each class of sizes."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.device.platforms import Launch, Platform
from baton.parallel.groups import AllReduce, GroupCoordinator, Mesh
from baton.parallel.symmetric_memory import DTYPES, GROUP_SIZES, VECTOR_BYTES, SymmetricBuffer, have_nvlink
from baton.selection.compare import MANY_ROUNDINGS, KernelCall, Mismatch, Work, tolerance_for
from baton.selection.selector import Benchmark, Implementation, Operation, Selector
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

# A choice is timed at one of these sizes, and holds down to the one before. Anything larger is left to NCCL.
_TIMED_KIB = 16, 64, 256, 512, 1024, 4096, 16_384
_TIMED_CALLS = 64  # in a graph, so that it matters little which rank begins the replay first
_CHECKED_CALLS = 3  # in a row, so that a read of the buffer's previous contents shows
_HUNG_AFTER_S = 300  # far more than the waits for the timing lock and the rendezvous
_FLAG = "--enable-torch-symm-mem"


def choose_all_reduce(selector: Selector, args: ServerArgs, mesh: Mesh, dtype: torch.dtype) -> None:
    """Chooses the all-reduces of `mesh.attention`. Call it before memory is divided, since it takes a buffer."""
    flag = _FLAG * args.enable_torch_symm_mem
    if mesh.attention.size == 1 or (args.disable_custom_all_reduce and not flag):
        return
    obstacle = _obstacle(selector.platform, args, mesh, dtype)
    if obstacle and flag:
        raise StartupError(f"{flag} needs {obstacle}; leave the flag out.")
    if obstacle and selector.platform.is_gpu:
        logger.info("All-reduces do not use symmetric memory, which needs %s", obstacle)
    if selector.on_every_rank(not obstacle):
        tune_all_reduce(selector, mesh, dtype, flag)


def _obstacle(platform: Platform, args: ServerArgs, mesh: Mesh, dtype: torch.dtype) -> str:
    """What symmetric memory needs and this rank lacks, if anything."""
    group, step, ranks_on_host = mesh.attention, args.gpu_id_step, len(args.local_ranks)
    if not (platform.has_cuda_libraries and step):
        return "an NVIDIA GPU for each rank"
    if group.size not in GROUP_SIZES or ranks_on_host % group.size:
        return "attention groups of 2, 4 or 8 ranks on one node"
    if dtype not in DTYPES:
        return "bfloat16 or float32"
    first = args.base_gpu_id + (mesh.rank_info.rank - group.rank) % ranks_on_host * step
    return "" if have_nvlink(range(first, first + group.size * step, step)) else "NVLink between all GPUs of a group"


def tune_all_reduce(selector: Selector, mesh: Mesh, dtype: torch.dtype, flag: str = "") -> None:
    """Sets up symmetric memory, and gives the group the fastest all-reduce at each size. All ranks call it together."""
    group, device, shapes = mesh.attention, selector.platform.device, f"{mesh.rank_info} {dtype}"
    assert group.handle is not None
    buffer, symmetric = SymmetricBuffer(group.handle), Implementation("symmetric_memory", lambda: True)
    set_up = Operation("all_reduce", [symmetric, Implementation("nccl", lambda: False)], shapes, flag)

    if not selector.choose_together(set_up):
        return
    with _ending_a_hang(partial(selector.remember_failure, set_up, symmetric, "it hung at start-up")):
        for step in (partial(buffer.allocate, _TIMED_KIB[-1] << 10, dtype, device), buffer.rendezvous):
            with selector.attempt(set_up, symmetric):
                step()
            if not selector.choose_together(set_up):
                return
        implementations: list[Implementation[AllReduce]] = [
            Implementation("one_shot", lambda: buffer.one_shot),
            Implementation("two_shot", lambda: buffer.two_shot),
            Implementation("nccl", lambda: group.backend_all_reduce),
        ]
        operations = {
            kib << 10: Operation(f"all_reduce_at_{kib}_kib", implementations, shapes, flag) for kib in _TIMED_KIB
        }
        selector.autotune_collectives([_benchmark(*each, group, dtype, device) for each in operations.items()])
    chosen = {most_bytes: selector.choose(operation) for most_bytes, operation in operations.items()}

    def by_size(x: Tensor) -> Tensor:
        if x.dtype == dtype and x.nbytes % VECTOR_BYTES == 0:
            for most_bytes, all_reduce in chosen.items():
                if x.nbytes <= most_bytes:
                    return all_reduce(x)
        return group.backend_all_reduce(x)

    group.chosen_all_reduce = by_size


def _benchmark(
    size_bytes: int, operation: Operation[AllReduce], group: GroupCoordinator, dtype: torch.dtype, device: torch.device
) -> Benchmark[AllReduce]:
    # Short rows, so that one wrong vector shows, and an odd number of them, which no group divides evenly.
    shape = size_bytes // VECTOR_BYTES - 1, VECTOR_BYTES // dtype.itemsize
    generator = torch.Generator(device).manual_seed(size_bytes + group.rank)

    def call() -> KernelCall[AllReduce]:
        terms = torch.empty((_CHECKED_CALLS, *shape), dtype=dtype, device=device).normal_(generator=generator)

        def run(all_reduce: AllReduce) -> Tensor:
            sums = torch.stack([all_reduce(x) for x in terms.clone()])
            if len(set(group.all_gather(sums.view(torch.int32).sum()).tolist())) > 1:
                raise Mismatch("its sums differ between the ranks")
            return sums

        return KernelCall(run, tolerance_for(dtype, MANY_ROUNDINGS), lambda sums: Work(sums.nbytes))

    def launch(all_reduce: AllReduce) -> Launch:
        x = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=device)

        def run() -> None:
            for _ in range(_TIMED_CALLS):
                all_reduce(x)

        return run

    return Benchmark(operation, call, launch)


@contextmanager
def _ending_a_hang(remember: Callable[[], None]) -> Iterator[None]:
    """Ends the rank if the body hangs. Nothing else stops a kernel that waits for a rank whose launch has failed."""
    is_over = threading.Event()

    def watch() -> None:
        # It counts ticks, not seconds: a worker that was stopped as a whole has not hung.
        if not any(is_over.wait(1) for _ in range(_HUNG_AFTER_S)):
            remember()
            logger.error("symmetric_memory has hung in all_reduce. Start again, and it is left out.")
            os._exit(1)

    threading.Thread(target=watch, name="baton-watchdog", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
