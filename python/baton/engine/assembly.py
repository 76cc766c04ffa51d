"""Assembles a rank inside its process."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from baton.args import ServerArgs
from baton.core.layout import SINK
from baton.disaggregation.identity import fingerprint
from baton.disaggregation.mover import Mover
from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.select import open_transports
from baton.disaggregation.transports.tensor_memory import TensorMemory
from baton.engine.chores import Chores
from baton.engine.rank_lines import Lines
from baton.engine.rank_wire import Loaded
from baton.engine.wire import Start
from baton.errors import StartupError
from baton.executor.arena import Arena
from baton.executor.build import Built, build_executor
from baton.executor.device import choose_platform, collective_backend
from baton.executor.warm_up import warm_up
from baton.models.config import ModelConfig, read_config
from baton.modes import Mode
from baton.net import advertised_host, interface_of, is_loopback
from baton.parallel import nccl
from baton.parallel.affinity import bind_to_numa_node, nearest_ib_devices
from baton.parallel.dispatchers.deepep_setup import load_deepep
from baton.parallel.mesh import Meeting, Mesh, join_mesh
from baton.parallel.topology import Place
from baton.platforms import Platform


@dataclass(frozen=True)
class Assembled:
    built: Built
    mover: Mover | None
    chores: Chores
    loaded: Loaded
    answers: bool  # whether the engine takes the results of steps from this rank
    platform: Platform


def assemble(start: Start, rank: int, lines: Lines, meeting_port: int) -> Assembled:
    args, folder = start.args, Path(start.model_folder)
    place, local_rank = Place(args.topology, rank), args.local_ranks.index(rank)
    config, platform = read_config(folder, args.config_overrides()), choose_platform(args, local_rank)
    if bus_id := platform.pci_bus_id:
        bind_to_numa_node(bus_id)
    nics = nearest_ib_devices(args.disaggregation_ib_device, platform.device.index, bus_id, local_rank)
    if args.moe_a2a_backend == "deepep" and config.moe is not None and place.topology.tp > 1:
        load_deepep()
    mesh = _mesh(args, place, platform, lines, meeting_port)
    try:
        built = build_executor(args, config, folder, mesh=mesh, vocabulary=start.vocabulary)
        if not args.skip_server_warmup:
            warm_up(built.executor, built.core_config)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory; free it, or lower --mem-fraction-static.") from None
    if built.executor.guides is not None and args.mode is not Mode.PREFILL and not args.is_embedding:
        built.executor.guides.warm_up()
    if built.meter is not None:
        built.meter.reset()

    host = advertised_host(args.host) if args.node_rank and args.mode is Mode.PREFILL else None
    mover = _mover(args, built.executor.arena, nics, host) if args.mode.hands_off else None
    answers = place.is_last_stage and place.shard.index == 0
    return Assembled(built, mover, Chores(args, built, place), _describe(start, config, built, host), answers, platform)


def _mesh(args: ServerArgs, place: Place, platform: Platform, lines: Lines, meeting_port: int) -> Mesh:
    nccl.use_plain_buffers(platform.description, args.nnodes)
    if args.nnodes == 1 and not is_loopback(args.host):
        nccl.listen_at(args.host)  # its own ranks would need only loopback, but a trainer may be on another host
    if place.topology.ranks == 1:
        return Mesh(place)
    interface = interface_of(lines.own_address)
    meeting = Meeting(lines.meeting_host, meeting_port, lines.meeting_listener, interface, args.dist_timeout)
    return join_mesh(place, meeting, platform.device, collective_backend(args, platform))


def _describe(start: Start, config: ModelConfig, built: Built, host: str | None) -> Loaded:
    layout = built.executor.arena.layout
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
    return Loaded(layout, built.core_config, built.choices, built.kernels, model, host, extras, built.terms)


def _mover(args: ServerArgs, arena: Arena, nics: tuple[str, ...], host: str | None) -> Mover:
    memory, backend = TensorMemory(arena.blocks.view(-1), arena.copy_pieces), args.disaggregation_transfer_backend
    timeout_s = args.disaggregation_peer_timeout
    trial_offset = SINK * arena.layout.block_bytes
    options = TransportOptions(args.mode is Mode.PREFILL, args.host, advertised_host(args.host), nics, trial_offset)
    try:
        return Mover(arena.layout, memory, partial(open_transports, backend, memory, options), host, timeout_s)
    except TransportError as error:
        raise StartupError(f"--disaggregation-transfer-backend {backend}: {error}") from None
