"""Starts the workers and the gateway of `baton up`, and divides the host's GPUs or cores among the workers."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from baton.cluster.supervisor import Supervisor
from baton.config.server_args import ServerArgs
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.local import locate_model
from baton.server.observe.observer import ObserverOptions
from baton.server.serve import Service
from baton.utils.auth import NO_KEYS, Keys, secret_environment
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.net import http_url
from baton.utils.process import threads_for, usable_cores

_HOST = "127.0.0.1"
_AMD_DRIVER = Path("/dev/kfd")
_SHARED_GPU_FRACTION = 0.8  # each worker on a GPU needs its own workspace beside its share


@dataclass(frozen=True)
class HostPart:
    """The GPUs or CPU cores that one worker gets."""

    cores: tuple[int, ...] = ()
    gpu: int | None = None  # the index of its first GPU
    tenants: int = 1  # the workers that share its GPUs

    def memory_fraction(self, of_whole_gpu: float | None) -> float | None:
        return of_whole_gpu if self.tenants == 1 else (of_whole_gpu or _SHARED_GPU_FRACTION) / self.tenants


@dataclass(frozen=True)
class _WorkerSpec:
    """The role, resources and ports of one worker."""

    mode: Mode
    part: HostPart
    port: int
    bootstrap_port: int
    number: int = 0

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
            "--kv-events-config": args.kv_events
            and args.kv_events.with_ports_moved(self.number * _events_stride(args)),
        }
        return [f"{name}={value}" for name, value in own.items() if value is not None]

    def supervisor(self, args: ServerArgs, flags: Sequence[str], environment: dict[str, str]) -> Supervisor:
        command = [sys.executable, "-m", "baton.launch_server", *flags, *self.flags(args)]
        if cores := self.part.cores:
            threads = threads_for(len(cores) / len(usable_cores()) / args.topology.ranks)
            environment = environment | {"OMP_NUM_THREADS": str(threads)}
        return Supervisor(f"The {self.mode} worker at {self.url}", command, environment, cores)


def _events_stride(args: ServerArgs) -> int:
    """How far apart the workers' ports for KV events lie."""
    ports = args.kv_events.bound_ports(args.topology.dp_ranks) if args.kv_events else []
    return max(ports) - min(ports) + 1 if ports else args.topology.dp_ranks


def share_out(workers: int, gpus: Sequence[int], cores: Sequence[int], gpus_each: int = 1) -> list[HostPart]:
    """Assigns groups of GPUs to workers round-robin. Without GPUs, divides the cores evenly."""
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
    """Runs the workers and the gateway. Every worker gets `flags`; `args` has the same settings, and the secrets."""
    secret = args.peer_secret or secrets.token_hex(32)  # other users of this host can reach loopback too
    environment = os.environ | secret_environment(secret, keys, args.otlp_traces_endpoint)
    if args.nnodes > 1:
        raise StartupError("This command uses one host; for --nnodes, start workers with `python -m launch_server`.")
    await asyncio.to_thread(locate_model, args)  # one download, and one error if there is no such model
    modes = [Mode.PREFILL] * prefills + [Mode.DECODE] * decodes
    if args.is_embedding:  # which has one phase
        modes = [Mode.UNIFIED] * len(modes)
    gpus_each = args.topology.ranks if args.gpu_id_step else 1
    parts = share_out(len(modes), await asyncio.to_thread(_gpus, args), usable_cores(), gpus_each)
    ports = free_ports(2 * len(modes))
    workers = list(map(_WorkerSpec, modes, parts, ports[::2], ports[1::2], range(len(modes))))
    supervisors = [worker.supervisor(args, flags, environment) for worker in workers]
    failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    async with AsyncExitStack() as stack:
        for supervisor in supervisors:
            await stack.enter_async_context(supervisor.running(failure))
        for started in asyncio.as_completed([supervisor.started for supervisor in supervisors]):
            if not await started:
                raise StartupError("A worker could not start; its own message is above.")
        config = GatewayConfig(
            tuple((worker.url, None) for worker in workers if worker.mode is Mode.PREFILL),
            tuple(worker.url for worker in workers if worker.mode is not Mode.PREFILL),
            secret=args.peer_secret,  # one that nobody was told would lock everybody out of /workers
            observing=ObserverOptions.of(args),
            keys=keys,
        )
        yield replace(await stack.enter_async_context(start_gateway(config)), failure=failure)


def _gpus(args: ServerArgs) -> range:
    """Returns the usable GPUs. It asks torch in a subprocess, so that the gateway never imports it."""
    has_driver = shutil.which("nvidia-smi") is not None or _AMD_DRIVER.exists()
    if args.device == "cpu" or (args.device is None and not has_driver):
        return range(0)
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(probe, capture_output=True, check=True).stdout.split()[-1])
    return range(args.base_gpu_id, count, args.gpu_id_step or 1)
