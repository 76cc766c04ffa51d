"""KV transfer bandwidth of each transport on pages scattered over two pools, beside one contiguous buffer.

    python -m benchmark.transfer [--device cuda] [--json results.json]

Two processes on this host each hold a pool. Mooncake listens on every interface while this runs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass

import numpy as np
import torch

from baton.disaggregation.transports.base import Channel, Copies, Transport, TransportError, TransportOptions
from baton.disaggregation.transports.select import open_transports
from baton.disaggregation.transports.tensor_memory import TensorMemory
from benchmark.common.arguments import new_parser

# Llama-3.1-8B: 8 KV heads, 32 layers, K and V, 16 tokens, 128 dimensions, bf16.
PAGE_BYTES = 8 * 32 * 2 * 16 * 128 * 2
POOL_PAGES_PER_PAGE_READ = 3
TARGET_RATIO = 0.8
BACKENDS = ("tcp", "mooncake", "nixl", "mori", "cuda_ipc")
READ_TIMEOUT_S = 120


@dataclass(frozen=True)
class TransferSpeeds:
    """The measured bandwidths of one transport."""

    backend: str
    scattered_gb_per_s: float
    contiguous_gb_per_s: float
    ratio: float
    device_copy_gb_per_s: float | None


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("transfer", __doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--device", default="cpu", help="where both pools are: cpu or cuda")
    parser.add_argument("--ib-devices", nargs="+", default=(), help="the RDMA devices to use")
    parser.add_argument("--pages", type=positive, default=128, help="pages in each read; 128 hold 2048 tokens")
    parser.add_argument("--repeats", type=positive, default=15)
    parser.add_argument("--serve", choices=BACKENDS, help=argparse.SUPPRESS)
    return parser.parse_args()


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return value


def numbered_pool(arguments: argparse.Namespace) -> torch.Tensor:
    """Shape [pages, words]. Each page is filled with its own index, so that a read can be checked."""
    numbers = torch.arange(arguments.pages * POOL_PAGES_PER_PAGE_READ, dtype=torch.int32, device=arguments.device)
    pool = numbers[:, None].repeat(1, PAGE_BYTES // numbers.element_size())
    synchronize(pool)
    return pool


def synchronize(pool: torch.Tensor) -> None:
    if pool.is_cuda:
        torch.cuda.synchronize(pool.device)


def open_transport(backend: str, pool: torch.Tensor, arguments: argparse.Namespace) -> Transport:
    options = TransportOptions(serve=arguments.serve is not None, ib_devices=tuple(arguments.ib_devices))
    (transport,) = open_transports(backend, TensorMemory(pool.view(torch.uint8).view(-1)), options)
    return transport


def serve(arguments: argparse.Namespace) -> None:
    with closing(open_transport(arguments.serve, numbered_pool(arguments), arguments)) as transport:
        print("description", transport.share(lambda offsets, sizes: True).description.hex(), flush=True)
        sys.stdin.read()


@contextmanager
def peer(backend: str) -> Iterator[bytes]:
    """Yields the description of a pool in another process, which ends when its input closes."""
    command = [sys.executable, "-m", "benchmark.transfer", *sys.argv[1:], "--serve", backend]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        # The libraries print there too.
        line = next((line for line in process.stdout or () if line.startswith("description ")), None)
        if line is None:
            raise TransportError("the serving process did not start")
        yield bytes.fromhex(line.split()[1])


def scattered_pages(random: np.random.Generator, pages: int) -> Copies:
    sources, destinations = (random.permutation(pages * POOL_PAGES_PER_PAGE_READ)[:pages] for _ in range(2))
    return np.column_stack([sources * PAGE_BYTES, destinations * PAGE_BYTES, np.full(pages, PAGE_BYTES)])


def check(channel: Channel, pool: torch.Tensor, copies: Copies) -> None:
    pool.fill_(-1)
    synchronize(pool)
    channel.read(copies).result(READ_TIMEOUT_S)
    for source, destination, _ in (copies // PAGE_BYTES).tolist():
        if not (pool[destination] == source).all():
            raise SystemExit(f"page {destination} does not hold the peer's page {source}")


def median_speeds_gb_per_s(moves: dict[str, Callable[[], object]], size_bytes: int, repeats: int) -> dict[str, float]:
    """The moves take turns, in alternating order, so that noise falls on all alike. The first round warms up."""
    times_s: dict[str, list[float]] = {name: [] for name in moves}
    for repeat in range(repeats + 1):
        for name in list(moves)[:: 1 if repeat % 2 else -1]:
            start_s = time.perf_counter()
            moves[name]()
            times_s[name].append(time.perf_counter() - start_s)
    return {name: size_bytes / statistics.median(samples_s[1:]) / 1e9 for name, samples_s in times_s.items()}


def measure(backend: str, pool: torch.Tensor, arguments: argparse.Namespace) -> TransferSpeeds:
    pages: int = arguments.pages
    random = np.random.default_rng(0)
    tables = [scattered_pages(random, pages) for _ in range(arguments.repeats + 2)]
    contiguous = np.array([[0, 0, pages * PAGE_BYTES]])

    def copy_on_device() -> None:
        pool[:pages].copy_(pool[-pages:])
        synchronize(pool)

    with (
        closing(open_transport(backend, pool, arguments)) as transport,
        peer(backend) as description,
        closing(transport.connect("127.0.0.1", description)) as channel,
    ):
        check(channel, pool, tables.pop())
        moves: dict[str, Callable[[], object]] = {
            "scattered": lambda: channel.read(tables.pop()).result(READ_TIMEOUT_S),
            "contiguous": lambda: channel.read(contiguous).result(READ_TIMEOUT_S),
        }
        if backend == "cuda_ipc":
            moves["device copy"] = copy_on_device
        speeds = median_speeds_gb_per_s(moves, pages * PAGE_BYTES, arguments.repeats)
    ratio = speeds["scattered"] / speeds["contiguous"]
    return TransferSpeeds(backend, speeds["scattered"], speeds["contiguous"], ratio, speeds.get("device copy"))


def row(result: TransferSpeeds) -> str:
    text = (
        f"{result.backend:<10}{result.scattered_gb_per_s:>16.2f}{result.contiguous_gb_per_s:>17.2f}{result.ratio:>7.0%}"
    )
    if result.ratio < TARGET_RATIO:
        text += f"  below the target of {TARGET_RATIO:.0%}"
    if (copy_gb_per_s := result.device_copy_gb_per_s) is not None:
        text += f"  {result.scattered_gb_per_s / copy_gb_per_s:.0%} of a plain device copy ({copy_gb_per_s:.2f} GB/s)"
    return text


def compare(arguments: argparse.Namespace) -> None:
    pool = numbered_pool(arguments)
    print(f"{arguments.pages} of {len(pool)} pages of {PAGE_BYTES >> 20} MiB on {pool.device}")
    print(f"{'transport':<10}{'scattered GB/s':>16}{'contiguous GB/s':>17}{'ratio':>7}")
    results: list[TransferSpeeds] = []
    unavailable: dict[str, str] = {}
    for backend in arguments.backends:
        try:
            results.append(measure(backend, pool, arguments))
            print(row(results[-1]), flush=True)
        except TransportError as error:
            unavailable[backend] = str(error)
            print(f"{backend:<10}  not measured: {error}", flush=True)
    if arguments.json:
        setup = {
            "device": arguments.device,
            "pages": arguments.pages,
            "page_bytes": PAGE_BYTES,
            "repeats": arguments.repeats,
        }
        report = {**setup, "results": [asdict(result) for result in results], "unavailable": unavailable}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    parsed = parse_arguments()
    (serve if parsed.serve else compare)(parsed)
