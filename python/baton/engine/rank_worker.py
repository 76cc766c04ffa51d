"""Assembles a rank inside its process."""

import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.layout import SINK
from baton.device.platforms import Platform
from baton.disaggregation.identity import fingerprint
from baton.disaggregation.kv_transfer import TransferWorker
from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.select import open_transports
from baton.disaggregation.transports.tensor_memory import TensorMemory
from baton.engine.messages import Start
from baton.engine.rank_connections import RankConnections
from baton.engine.rank_messages import (
    CommitWeights,
    ControlResult,
    DiscardWeights,
    KeepReleased,
    RankCommand,
    RankReady,
    RecordGraphs,
    StageWeights,
)
from baton.executor.build import Built, build_executor
from baton.executor.device import choose_platform, collective_backend
from baton.executor.kv_pool import KVPool
from baton.executor.profiler import Profiler
from baton.executor.warm_up import warm_up
from baton.models.config import ModelConfig, read_config
from baton.parallel import nccl
from baton.parallel.affinity import bind_to_numa_node, nearest_ib_devices
from baton.parallel.groups import Mesh, Rendezvous, join_mesh
from baton.parallel.moe.deepep import load_deepep
from baton.parallel.topology import ParallelRank
from baton.parallel.weight_sync import TrainerGroup
from baton.utils.admin_messages import FromDisk, FromGroup, JoinGroup, LeaveGroup, StartProfile, StopProfile
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.net import advertised_host, interface_of, is_loopback

logger = logging.getLogger(__name__)

_MAX_GROUPS = 64


class Chores:
    def __init__(self, args: ServerArgs, built: Built, place: ParallelRank) -> None:
        self._device = built.executor.kv_pool.blocks.device
        self.profiler = Profiler(self._device, _name_in_traces(args, place))
        self._built = built
        self._rank = place.rank
        self._ranks_on_host = len(args.local_ranks)
        self._groups: dict[str, TrainerGroup] = {}

    def do(self, command: RankCommand | JoinGroup) -> ControlResult:
        # A failure in the first two ends the worker: half of two models must not serve, nor ranks wait for each other.
        if isinstance(command, CommitWeights):
            self._built.updater.commit()
        elif isinstance(command, RecordGraphs):
            self._built.memory_saver.record_graphs()
        else:
            try:
                return self._try(command)
            except (StartupError, OSError, ValueError, RuntimeError, MemoryError) as error:
                logger.debug("%s has failed", type(command).__name__, exc_info=error)
                return ControlResult(str(error).partition("\n")[0] or type(error).__name__)
        return ControlResult()

    def _try(self, command: RankCommand | JoinGroup) -> ControlResult:
        match command:
            case StageWeights(FromDisk(folder)):
                return ControlResult(terms=self._built.updater.stage_checkpoint(Path(folder), self._ranks_on_host))
            case StageWeights(FromGroup() as source):
                return ControlResult(terms=self._built.updater.stage_tensors(self._receive(source)))
            case DiscardWeights():
                self._built.updater.discard()
            case KeepReleased(memory):
                self._built.memory_saver.keep_released(memory, self._ranks_on_host)
            case JoinGroup(name):
                self._leave(name)  # a trainer that has restarted uses the name again
                if len(self._groups) >= _MAX_GROUPS:
                    raise ValueError(f"this worker is in {_MAX_GROUPS} groups already")
                self._groups[name] = TrainerGroup(command, self._rank, self._device)
            case LeaveGroup(name):
                self._leave(name)
            case StartProfile():
                self.profiler.start(command)
            case StopProfile():
                self.profiler.stop()
        return ControlResult()

    def _receive(self, source: FromGroup) -> dict[str, torch.Tensor]:
        if source.group not in self._groups:
            raise ValueError(f"this worker is in no group {source.group!r}; call /init_weights_update_group")
        try:
            return self._groups[source.group].receive(source.tensors, self._ranks_on_host)
        except (RuntimeError, StartupError) as error:
            self._leave(source.group)  # what is left of these broadcasts would be taken for the next
            raise ValueError(f"the broadcast failed, and this worker has left the group: {error}") from error

    def _leave(self, name: str) -> None:
        if (group := self._groups.pop(name, None)) is not None:
            group.close()


def _name_in_traces(args: ServerArgs, place: ParallelRank) -> str:
    topology = place.topology
    parts = (
        (args.mode.value, args.mode.hands_off),
        (f"TP-{place.rank % topology.tp}", True),
        (f"DP-{place.dp_rank}", topology.dp_ranks > 1),
        (f"PP-{place.stage}", topology.pp > 1),
    )
    return "-".join(part for part, is_shown in parts if is_shown)


@dataclass(frozen=True)
class Assembled:
    built: Built
    transfer_worker: TransferWorker | None
    chores: Chores
    loaded: RankReady
    answers: bool  # whether the engine takes the results of steps from this rank
    platform: Platform


def assemble(start: Start, rank: int, lines: RankConnections, rendezvous_port: int) -> Assembled:
    args, folder = start.args, Path(start.model_folder)
    place, local_rank = ParallelRank(args.topology, rank), args.local_ranks.index(rank)
    config, platform = read_config(folder, args.config_overrides()), choose_platform(args, local_rank)
    if bus_id := platform.pci_bus_id:
        bind_to_numa_node(bus_id)
    nics = nearest_ib_devices(args.disaggregation_ib_device, platform.device.index, bus_id, local_rank)
    if args.moe_a2a_backend == "deepep" and config.moe is not None and place.topology.tp > 1:
        load_deepep()
    mesh = _mesh(args, place, platform, lines, rendezvous_port)
    try:
        built = build_executor(args, config, folder, mesh=mesh, vocabulary=start.vocabulary)
        if not args.skip_server_warmup:
            warm_up(built.executor, built.core_config)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory; free it, or lower --mem-fraction-static.") from None
    if built.executor.grammars is not None and args.mode is not Mode.PREFILL and not args.is_embedding:
        built.executor.grammars.warm_up()
    if built.meter is not None:
        built.meter.reset()

    host = advertised_host(args.host) if args.node_rank and args.mode is Mode.PREFILL else None
    transfer_worker = _transfer_worker(args, built.executor.kv_pool, nics, host) if args.mode.hands_off else None
    answers = place.is_last_stage and place.shard.index == 0
    return Assembled(
        built, transfer_worker, Chores(args, built, place), _describe(start, config, built, host), answers, platform
    )


def _mesh(
    args: ServerArgs, place: ParallelRank, platform: Platform, lines: RankConnections, rendezvous_port: int
) -> Mesh:
    nccl.use_plain_buffers(platform.description, args.nnodes)
    if args.nnodes == 1 and not is_loopback(args.host):
        nccl.listen_at(args.host)  # its own ranks would need only loopback, but a trainer may be on another host
    if place.topology.ranks == 1:
        return Mesh(place)
    interface = interface_of(lines.own_address)
    rendezvous = Rendezvous(
        lines.rendezvous_host, rendezvous_port, lines.rendezvous_listener, interface, args.dist_timeout
    )
    return join_mesh(place, rendezvous, platform.device, collective_backend(args, platform))


def _describe(start: Start, config: ModelConfig, built: Built, host: str | None) -> RankReady:
    layout = built.executor.kv_pool.layout
    settings = {
        "dtype": built.choices["dtype"],
        "kv_cache_dtype": built.choices["kv_cache_dtype"],
        "mamba_ssm_dtype": start.args.mamba_ssm_dtype if config.delta else "none",
        "quantization": "fp8" if config.fp8_block else start.args.quantization or "none",
    }
    extras = {
        "tokenizer": hashlib.sha256(start.vocabulary.tokenizer_json.encode()).hexdigest()[:16],
        "cache fields": ", ".join(field.name for field in layout.groups[0].fields),
    }
    model = fingerprint(config, settings)
    return RankReady(layout, built.core_config, built.choices, built.kernels, model, host, extras, built.terms)


def _transfer_worker(args: ServerArgs, kv_pool: KVPool, nics: tuple[str, ...], host: str | None) -> TransferWorker:
    memory, backend = TensorMemory(kv_pool.blocks.view(-1), kv_pool.copy_pieces), args.disaggregation_transfer_backend
    timeout_s = args.disaggregation_peer_timeout
    trial_offset = SINK * kv_pool.layout.block_bytes
    options = TransportOptions(args.mode is Mode.PREFILL, args.host, advertised_host(args.host), nics, trial_offset)
    try:
        return TransferWorker(
            kv_pool.layout, memory, partial(open_transports, backend, memory, options), host, timeout_s
        )
    except TransportError as error:
        raise StartupError(f"--disaggregation-transfer-backend {backend}: {error}") from None
