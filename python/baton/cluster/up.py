"""Starts the workers and the gateway of `baton up`, and divides the host's GPUs or cores among the workers."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from baton.cluster.options import Layout, Role
from baton.cluster.supervisor import Supervisor
from baton.config.server_args import ServerArgs
from baton.models.config import read_config
from baton.models.sizing import check_topology
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.local import locate_model
from baton.server.observe.observer import ObserverOptions
from baton.server.serve import Service
from baton.utils.auth import NO_KEYS, Keys, secret_environment
from baton.utils.errors import ErrorCollector, StartupError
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
    tenants: int = 1  # the most workers that share one of its GPUs

    def memory_fraction(self, of_whole_gpu: float | None) -> float | None:
        return of_whole_gpu if self.tenants == 1 else (of_whole_gpu or _SHARED_GPU_FRACTION) / self.tenants


@dataclass(frozen=True)
class _WorkerSpec:
    """The role, resources and ports of one worker."""

    mode: Mode
    role: Role
    part: HostPart
    port: int
    bootstrap_port: int
    events_offset: int  # by which its ports for KV events are moved

    @property
    def url(self) -> str:
        return http_url(_HOST, self.port)

    def flags(self) -> list[str]:
        args = self.role.args
        own = {
            "--disaggregation-mode": self.mode.flag,
            "--disaggregation-bootstrap-port": self.bootstrap_port,
            "--host": _HOST,
            "--port": self.port,
            "--base-gpu-id": self.part.gpu,
            "--mem-fraction-static": self.part.memory_fraction(args.mem_fraction_static),
            "--kv-events-config": args.kv_events and args.kv_events.with_ports_moved(self.events_offset),
        }
        return [f"{name}={value}" for name, value in own.items() if value is not None]

    def supervisor(self, environment: dict[str, str]) -> Supervisor:
        args = self.role.args
        command = [sys.executable, "-m", "baton.launch_server", *self.role.flags, *self.flags()]
        if cores := self.part.cores:
            threads = threads_for(len(cores) / len(usable_cores()) / args.topology.ranks)
            environment = environment | {"OMP_NUM_THREADS": str(threads)}
        kind = "worker" if args.enable_pd_role_switch else f"{self.mode} worker"
        return Supervisor(f"The {kind} at {self.url}", command, environment, cores)


def _events_offsets(workers: Sequence[ServerArgs]) -> Iterator[int]:
    """Moves each worker's ports for KV events past those of the earlier workers that were given the same ones."""
    taken: Counter[object] = Counter()
    for args in workers:
        events, dp_ranks = args.kv_events, args.topology.dp_ranks
        ports, first = (events.bound_ports(dp_ranks), events.live) if events else ([], None)
        yield taken[first]
        taken[first] += max(ports) - min(ports) + 1 if ports else dp_ranks


def share_out(sizes: Sequence[int], gpus: Sequence[int], cores: Sequence[int]) -> list[HostPart]:
    """Gives each worker a run of `size` GPUs: the least shared one, and to the largest worker first.

    Without GPUs, it divides the cores in proportion to the sizes.
    """
    if not gpus:
        bounds = [before * len(cores) // sum(sizes) for before in accumulate(sizes, initial=0)]
        return [HostPart(tuple(cores[start : max(end, start + 1)])) for start, end in pairwise(bounds)]
    if max(sizes) > len(gpus):
        raise StartupError(
            f"A worker needs {max(sizes)} GPUs, one for each rank, but has only {len(gpus)} to choose from; "
            "lower --tp, --pp or --dp."
        )
    tenants, runs = [0] * len(gpus), dict[int, slice]()
    for worker, size in sorted(enumerate(sizes), key=lambda each: -each[1]):
        _, start = min((max(tenants[first : first + size]), first) for first in range(len(gpus) - size + 1))
        runs[worker] = run = slice(start, start + size)
        tenants[run] = [count + 1 for count in tenants[run]]
    return [HostPart((), gpus[run.start], max(tenants[run])) for _, run in sorted(runs.items())]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]


@asynccontextmanager
async def start_cluster(shared: Role, layout: Layout, keys: Keys = NO_KEYS) -> AsyncIterator[Service]:
    """Runs the workers and the gateway. `shared` is for the gateway, and for every role without settings of its own."""
    args = shared.args
    secret = args.peer_secret or secrets.token_hex(32)  # other users of this host can reach loopback too
    environment = os.environ | secret_environment(secret, keys, args.otlp_traces_endpoint)
    if args.nnodes > 1:
        raise StartupError("This command uses one host; for --nnodes, start workers with `python -m launch_server`.")
    await asyncio.to_thread(_check_model, args, layout)
    modes = [Mode.PREFILL] * layout.prefills + [Mode.DECODE] * layout.decodes
    if args.is_embedding:  # which has one phase
        modes = [Mode.UNIFIED] * len(modes)
    roles = [layout.roles.get(mode, shared) for mode in modes]
    sizes = [role.args.topology.ranks if args.gpu_id_step else 1 for role in roles]
    parts = share_out(sizes, await asyncio.to_thread(_gpus, args), usable_cores())
    ports, offsets = free_ports(2 * len(modes)), _events_offsets([role.args for role in roles])
    workers = list(map(_WorkerSpec, modes, roles, parts, ports[::2], ports[1::2], offsets))
    supervisors = [worker.supervisor(environment) for worker in workers]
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
            local_prefill_tokens=layout.local_prefill_tokens,
            secret=args.peer_secret,  # one that nobody was told would lock everybody out of /workers
            observing=ObserverOptions.of(args),
            keys=keys,
            targets=layout.targets,
            storing=args,
            front_ends=args.tokenizer_worker_num,
            logs=args,
        )
        yield replace(await stack.enter_async_context(start_gateway(config)), failure=failure)


def _check_model(args: ServerArgs, layout: Layout) -> None:
    """Downloads the model once, and checks each role's own topology before the other role spends minutes loading."""
    folder = locate_model(args)
    for mode, role in layout.roles.items():
        config = read_config(folder, args.config_overrides())
        with ErrorCollector().collect(f"The {mode} workers cannot start: "):
            check_topology(config, role.args.topology, role.args.ep_num_redundant_experts)


def _gpus(args: ServerArgs) -> range:
    """Returns the usable GPUs. It asks torch in a subprocess, so that the gateway never imports it."""
    has_driver = shutil.which("nvidia-smi") is not None or _AMD_DRIVER.exists()
    if args.device == "cpu" or (args.device is None and not has_driver):
        return range(0)
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(probe, capture_output=True, check=True).stdout.split()[-1])
    return range(args.base_gpu_id, count, args.gpu_id_step or 1)
