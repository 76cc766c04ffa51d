"""What one decode rank holds for a prefill worker of many DP ranks: connections, threads and staging memory.

    python -m benchmark.links [--dp-ranks 32] [--json results.json]

The ranks' transfer workers share this process, and talk over `tcp`. Their pools are staged, as a GPU's would be.
"""

import asyncio
import json
import statistics
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass

import numpy as np
import psutil

from baton.core.kv_cache.layout import FIRST_BLOCK, CacheField, Extent, KVCacheGroup, KVCacheLayout
from baton.disaggregation import channel_cache
from baton.disaggregation.kv_transfer import TransferWorker
from baton.disaggregation.rank_messages import Attach, Attached, Endpoint, ExposeMemory, Grant, ReadPages, ReadResult
from baton.disaggregation.transports.base import Copies, TransportOptions
from baton.disaggregation.transports.tcp import TcpTransport
from baton.disaggregation.transports.tensor_memory import STAGING_BYTES
from benchmark.common.arguments import new_parser

PAGE_TOKENS = 16
PAGE_BYTES = 2 << 20  # Llama-3.1-8B's
LAYOUT = KVCacheLayout(PAGE_TOKENS, (KVCacheGroup("full", (CacheField("kv", (0,), (0,), 1, PAGE_BYTES // 16),)),))
PEER_TIMEOUT_S = 60
SHORT_IDLE_TIMEOUT_S = 3


class HostStaging:
    """A staging buffer of a GPU's size, for memory that is on the host."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.buffer = np.empty(STAGING_BYTES, np.uint8).data

    def download(self, copies: Copies) -> None:
        for source, destination, size in copies.tolist():
            self.buffer[destination : destination + size] = self._memory[source : source + size]

    def upload(self, copies: Copies) -> None:
        for source, destination, size in copies.tolist():
            self._memory[destination : destination + size] = self.buffer[source : source + size]


class Rank:
    """One rank's transfer worker, and the memory that it registers, which counts its staging buffers."""

    address = 0
    cuda_device = None

    def __init__(self, pages: int, serves: bool) -> None:
        self.blocks = np.zeros((FIRST_BLOCK + pages, PAGE_BYTES), np.uint8)
        self.size_bytes = self.blocks.size
        self.stagings: list[HostStaging] = []
        options = TransportOptions(serves)
        self.worker = TransferWorker(LAYOUT, self, lambda: [TcpTransport(self, options)], None, PEER_TIMEOUT_S)

    def staging(self) -> HostStaging:
        self.stagings.append(staging := HostStaging(self.blocks.reshape(-1).data))
        return staging

    async def expose(self, link: str) -> Endpoint:
        """Offers its first page."""
        endpoint = await self.worker.handle(ExposeMemory(link))
        assert isinstance(endpoint, Endpoint)
        self.worker.permit(Grant(link, 0, [FIRST_BLOCK]))
        return endpoint

    async def attach(self, link: str, endpoints: list[Endpoint]) -> Attached:
        attached = await self.worker.handle(Attach(link, "127.0.0.1", (LAYOUT,), tuple((each,) for each in endpoints)))
        assert isinstance(attached, Attached)
        return attached

    async def read(self, link: str, dp_rank: int) -> ReadResult:
        """Reads a DP rank's first page into the page of that number."""
        source, target = (Extent(0, PAGE_TOKENS, (FIRST_BLOCK + page,)) for page in (0, dp_rank))
        result = await self.worker.handle(ReadPages(link, dp_rank, 0, (source,), (target,), verifies=False))
        assert isinstance(result, ReadResult)
        return result


@asynccontextmanager
async def open_ranks(decode_ranks: int, prefill_ranks: int) -> AsyncIterator[tuple[list[Rank], list[Rank]]]:
    """Yields the DP ranks of two workers. Each page on offer is filled with its rank's number plus one."""
    decode = [Rank(prefill_ranks, serves=False) for _ in range(decode_ranks)]
    prefill = [Rank(1, serves=True) for _ in range(prefill_ranks)]
    for number, rank in enumerate(prefill):
        rank.blocks[FIRST_BLOCK] = (number + 1) % 256
    try:
        yield decode, prefill
    finally:
        for rank in (*decode, *prefill):
            await rank.worker.close()


def count_connections() -> int:
    """Those that have both ends in this process."""
    sockets = psutil.Process().net_connections("tcp")
    ports = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    return sum(each.status == psutil.CONN_ESTABLISHED and each.raddr in ports for each in sockets)


def count_threads() -> int:
    """Those that read or serve a connection."""
    return sum(thread.name.startswith(("baton-read", "baton-tcp-serve")) for thread in threading.enumerate())


@dataclass(frozen=True)
class Holdings:
    """The connections, the threads at both of their ends, and the decode rank's staging memory."""

    connections: int
    threads: int
    staging_mib: int

    @staticmethod
    def of(rank: Rank) -> "Holdings":
        return Holdings(count_connections(), count_threads(), len(rank.stagings) * STAGING_BYTES >> 20)


async def measure(dp_ranks: int) -> dict[str, object]:
    async def read_ms(dp_rank: int) -> float:
        start_s = time.perf_counter()
        if error := (await rank.read("link", dp_rank)).error:
            raise SystemExit(error)
        return (time.perf_counter() - start_s) * 1e3

    async def holdings_after(seconds: float) -> dict[str, int]:
        await asyncio.sleep(seconds)
        return asdict(Holdings.of(rank))

    channel_cache.IDLE_TIMEOUT_S = SHORT_IDLE_TIMEOUT_S
    async with open_ranks(1, dp_ranks) as ([rank], prefill):
        await rank.attach("link", [await peer.expose("link") for peer in prefill])
        report: dict[str, object] = {"linked": await holdings_after(1)}
        await asyncio.gather(*map(read_ms, range(dp_ranks)))
        report["reading from all at once"] = asdict(Holdings.of(rank))
        report["a second later"] = await holdings_after(1)
        report["after the idle timeout"] = await holdings_after(SHORT_IDLE_TIMEOUT_S)
        pairs = [(await read_ms(dp_rank), await read_ms(dp_rank)) for dp_rank in range(dp_ranks)]
    first_ms, next_ms = (round(statistics.median(times_ms), 2) for times_ms in zip(*pairs, strict=True))
    return report | {"ms for a page, with connecting": first_ms, "ms for a page, on an open channel": next_ms}


def main() -> None:
    parser = new_parser("links", __doc__)
    parser.add_argument("--dp-ranks", type=int, default=32, help="of the prefill worker")
    arguments = parser.parse_args()
    report = asyncio.run(measure(arguments.dp_ranks))
    for name, value in report.items():
        print(f"{name}: {value}")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
