"""Workers and a gateway on this host, as `baton up` and `baton demo` run them."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from baton.args import ServerArgs
from baton.errors import StartupError
from baton.lifetime import signal_when_parent_dies
from baton.modes import Mode
from baton.net import http_url
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.local import locate_model
from baton.server.observe.observer import ObserverOptions
from baton.server.serve import READY_PREFIX, Service
from baton.trust import NO_KEYS, Keys, secret_environment

_HOST = "127.0.0.1"
_EXIT_TIMEOUT_S = 5
_AMD_DRIVER = Path("/dev/kfd")
_SHARED_GPU_FRACTION = 0.8  # each worker on a GPU needs its own workspace beside its share


@dataclass(frozen=True)
class HostPart:
    """One worker's part of the host."""

    cores: tuple[int, ...] = ()
    gpu: int | None = None  # its first
    tenants: int = 1  # of its GPUs

    def memory_fraction(self, of_whole_gpu: float | None) -> float | None:
        return of_whole_gpu if self.tenants == 1 else (of_whole_gpu or _SHARED_GPU_FRACTION) / self.tenants


@dataclass(frozen=True)
class _Member:
    mode: Mode
    part: HostPart
    port: int
    bootstrap_port: int

    @property
    def url(self) -> str:
        return http_url(_HOST, self.port)

    def flags(self, args: ServerArgs) -> list[str]:
        own = {
            "--disaggregation-mode": self.mode.flag,
            "--disaggregation-bootstrap-port": self.bootstrap_port,
            "--host": _HOST,
            "--port": self.port,
            "--base-gpu-id": self.part.gpu,
            "--mem-fraction-static": self.part.memory_fraction(args.mem_fraction_static),
        }
        return [f"{name}={value}" for name, value in own.items() if value is not None]


def share_out(workers: int, gpus: Sequence[int], cores: Sequence[int], gpus_each: int = 1) -> list[HostPart]:
    """Runs of GPUs in turn if there are any, and otherwise even runs of cores."""
    if not gpus:
        starts = [index * len(cores) // workers for index in range(workers + 1)]
        return [HostPart(tuple(cores[start : max(end, start + 1)])) for start, end in pairwise(starts)]
    if gpus_each > len(gpus):
        raise StartupError(
            f"A worker needs {gpus_each} GPUs, one for each rank, but has only {len(gpus)} to choose from; "
            "lower --tp, --pp or --dp."
        )
    chosen = [gpus[index % (len(gpus) // gpus_each) * gpus_each] for index in range(workers)]
    return [HostPart((), gpu, chosen.count(gpu)) for gpu in chosen]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]


@asynccontextmanager
async def start_cluster(
    args: ServerArgs, flags: Sequence[str], prefills: int, decodes: int, keys: Keys = NO_KEYS
) -> AsyncIterator[Service]:
    """`flags` go to every worker, and `args` is what they parse to, with the secrets that they must not hold."""
    secrets = secret_environment(args.peer_secret, keys)
    if args.nnodes > 1:
        raise StartupError("This command uses one host; for --nnodes, start workers with `python -m launch_server`.")
    await asyncio.to_thread(locate_model, args)  # one download, and one error if there is no such model
    modes = [Mode.PREFILL] * prefills + [Mode.DECODE] * decodes
    if args.is_embedding:  # which has one phase
        modes = [Mode.UNIFIED] * len(modes)
    ranks = args.topology.ranks
    parts = share_out(len(modes), await asyncio.to_thread(_gpus, args), _cores(), ranks if args.gpu_id_step else 1)
    ports = free_ports(2 * len(modes))
    members = list(map(_Member, modes, parts, ports[::2], ports[1::2]))
    async with AsyncExitStack() as stack:
        workers = [
            stack.enter_context(_worker([*flags, *m.flags(args)], secrets, m.part.cores, ranks)) for m in members
        ]
        await asyncio.gather(*map(_until_ready, workers))
        config = GatewayConfig(
            tuple((member.url, None) for member in members if member.mode is Mode.PREFILL),
            tuple(member.url for member in members if member.mode is not Mode.PREFILL),
            secret=args.peer_secret,
            observing=ObserverOptions.of(args),
            keys=keys,
        )
        yield await stack.enter_async_context(start_gateway(config))


@contextmanager
def _worker(
    flags: Sequence[str], secrets: dict[str, str], cores: Sequence[int], ranks: int
) -> Iterator[subprocess.Popen[bytes]]:
    """It has a session of its own: Ctrl-C reaches only us, and we stop the gateway before its workers."""
    process = subprocess.Popen(
        [sys.executable, "-m", "baton.launch_server", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | secrets | ({"OMP_NUM_THREADS": str(max(1, len(cores) // ranks))} if cores else {}),
        start_new_session=True,
        preexec_fn=partial(_confine, cores),
    )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _confine(cores: Sequence[int]) -> None:
    """Runs in the child: it stays on its cores, and dies with us even if we are killed."""
    signal_when_parent_dies(signal.SIGKILL)
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)


async def _until_ready(worker: subprocess.Popen[bytes]) -> None:
    """A worker says on its standard output when it is ready. Whatever else comes there is passed on."""
    lines = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), worker.stdout)
    async for line in lines:
        if line.startswith(READY_PREFIX.encode()):
            _forwarders.add(loop.create_task(_forward(lines)))
            return
        sys.stderr.buffer.write(line)
    raise StartupError("A worker could not start; its own message is above.")


_forwarders: set[asyncio.Task[None]] = set()


async def _forward(output: asyncio.StreamReader) -> None:
    while data := await output.read(1 << 16):
        sys.stderr.buffer.write(data)


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def _gpus(args: ServerArgs) -> range:
    """Asks the torch that the workers will use, without loading it here."""
    has_driver = shutil.which("nvidia-smi") is not None or _AMD_DRIVER.exists()
    if args.device == "cpu" or (args.device is None and not has_driver):
        return range(0)
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(probe, capture_output=True, check=True).stdout.split()[-1])
    return range(args.base_gpu_id, count, args.gpu_id_step or 1)
