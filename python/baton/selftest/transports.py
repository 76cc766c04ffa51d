"""The selftest's transport check, which reads scattered pages from another process. `python -m` serves them."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch

from baton.device.platforms import Platform, platform_of
from baton.disaggregation.transports.base import Transport, TransportError, TransportOptions
from baton.disaggregation.transports.catalog import TRANSPORTS
from baton.disaggregation.transports.select import open_transports
from baton.disaggregation.transports.tensor_memory import TensorMemory
from baton.selftest.report import Row, Speed, Status

_PAGE_BYTES = 2 << 20  # Llama-3.1-8B's
_POOL_PAGES, _READ_PAGES = 128, 64
_READS = 5
_READ_TIMEOUT_S = 60
_MARK = "description "


def check_transport(name: str, platform: Platform) -> Row:
    try:
        if name == "cuda_ipc" and not platform.has_cuda_libraries:
            raise TransportError("it needs a CUDA device")
        TRANSPORTS[name].load().probe()
    except TransportError as error:
        return Row("transport", name, Status.ABSENT, str(error))
    expected, random, times_s = _numbered_pool(platform), np.random.default_rng(0), []
    pool = torch.empty_like(expected)
    with (
        closing(_open(name, pool, serves=False)) as transport,
        _peer(name, platform) as description,
        closing(transport.connect("127.0.0.1", description)) as channel,
    ):
        for _ in range(_READS):
            sources, targets = (random.permutation(_POOL_PAGES)[:_READ_PAGES] for _ in range(2))
            pool.fill_(-1)
            platform.synchronize()
            copies = np.column_stack([sources, targets, np.ones_like(sources)]) * _PAGE_BYTES
            began_s = time.perf_counter()
            channel.read(copies).result(_READ_TIMEOUT_S)
            times_s.append(time.perf_counter() - began_s)
            wanted = torch.full_like(pool, -1)
            wanted[targets.tolist()] = expected[sources.tolist()]
            if not torch.equal(pool, wanted):
                return Row("transport", name, Status.FAIL, "the pages that it read differ from the peer's")
    size_bytes = _READ_PAGES * _PAGE_BYTES
    note = f"{size_bytes / min(times_s) / 1e9:.1f} GB/s of pages, each read and written"
    return Row("transport", name, Status.PASS, note, Speed(min(times_s), 2 * size_bytes))


def _numbered_pool(platform: Platform) -> torch.Tensor:
    """A pool of pages in which no two words are equal."""
    pool = torch.arange(_POOL_PAGES * _PAGE_BYTES // 4, dtype=torch.int32, device=platform.device)
    platform.synchronize()
    return pool.view(_POOL_PAGES, -1)


def _open(name: str, pool: torch.Tensor, serves: bool) -> Transport:
    (transport,) = open_transports(name, TensorMemory(pool.view(torch.uint8).view(-1)), TransportOptions(serves))
    return transport


@contextmanager
def _peer(name: str, platform: Platform) -> Iterator[bytes]:
    """Gives the description of a pool in another process, which ends when its input closes."""
    command = [sys.executable, "-m", __name__, name, str(platform.device)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        # The libraries print there too.
        if (line := next((line for line in process.stdout or () if line.startswith(_MARK)), None)) is None:
            raise TransportError("the process that serves the pages did not start")
        yield bytes.fromhex(line.removeprefix(_MARK))


def _serve(name: str, platform: Platform) -> None:
    platform.bind_thread()
    with closing(_open(name, _numbered_pool(platform), serves=True)) as transport:
        print(_MARK + transport.share(lambda offsets, sizes: True).description.hex(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1], platform_of(torch.device(sys.argv[2])))
