"""Rank initialisation: joins the process groups, loads the model, and opens transports and tiers. It imports torch."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import torch
from msgspec import structs

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.layout import SINK
from baton.device.platforms import Platform
from baton.disaggregation.identity import fingerprint
from baton.disaggregation.kv_transfer import TransferWorker
from baton.disaggregation.transports.base import Transport, TransportError, TransportOptions
from baton.disaggregation.transports.select import open_transports
from baton.disaggregation.transports.tensor_memory import TensorMemory
from baton.engine.messages import Start
from baton.engine.rank_connections import RankConnections
from baton.engine.rank_messages import RankReady
from baton.engine.rank_tiers import TierWorker, stored_model_name
from baton.executor.device import choose_platform, collective_backend
from baton.executor.host_tier import HostBlocks
from baton.executor.kv_pool import KVPool
from baton.executor.worker import RankWorker
from baton.models.config import ModelConfig, read_config
from baton.parallel import nccl
from baton.parallel.affinity import bind_to_numa_node, nearest_ib_devices
from baton.parallel.groups import Mesh, Rendezvous, join_mesh
from baton.parallel.moe.deepep import load_deepep
from baton.parallel.topology import ParallelRank
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.net import advertised_host, interface_of, is_loopback

logger = logging.getLogger(__name__)


def init_rank(
    start: Start, rank: int, connections: RankConnections, rendezvous_port: int
) -> tuple[RankWorker, TransferWorker | None, TierWorker | None, RankReady]:
    """Returns the rank's worker, those for peers and cache tiers if it has any, and its report to the engine."""
    args, folder = start.args, Path(start.model_folder)
    local_rank = args.local_ranks.index(rank)
    config, platform = read_config(folder, args.config_overrides()), choose_platform(args, local_rank)
    if bus_id := platform.pci_bus_id:
        bind_to_numa_node(bus_id)
    nics = nearest_ib_devices(args.disaggregation_ib_device, platform.device.index, bus_id, local_rank)
    if args.moe_a2a_backend == "deepep" and config.moe is not None and args.topology.tp > 1:
        load_deepep()
    mesh = _join_mesh(args, rank, platform, connections, rendezvous_port)
    try:
        worker = RankWorker(args, config, folder, mesh=mesh, vocabulary=start.vocabulary)
        worker.warm_up()
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory; free it, or lower --mem-fraction-static.") from None
    host = advertised_host(args.host) if args.node_rank and args.has_peers else None
    ready, tiers = _describe(start, config, worker, host), None
    if args.has_host_tier:
        blocks = HostBlocks(args, worker.kv_pool, platform, mesh.world)
        logger.info(
            "The host tier holds %d tokens in %.2f GiB",
            ready.layout.tokens_in(blocks.capacity),
            blocks.blocks.nbytes / 2**30,
        )
        tiers = TierWorker(
            args, blocks, platform, stored_model_name(args, folder, _cache_settings(args, config, worker))
        )
        ready = structs.replace(ready, config=replace(ready.config, host_blocks=blocks.capacity))
    transfers = _open_transfers(args, worker.kv_pool, nics, host) if args.has_peers else None
    return worker, transfers, tiers, ready


def _join_mesh(args: ServerArgs, rank: int, platform: Platform, connections: RankConnections, port: int) -> Mesh:
    nccl.use_plain_buffers(platform.description, args.nnodes)
    if args.nnodes == 1 and not is_loopback(args.host):
        nccl.listen_at(args.host)  # its own ranks would need only loopback, but a trainer may be on another host
    rank_info = ParallelRank(args.topology, rank)
    if args.topology.ranks == 1:
        return Mesh(rank_info)
    interface, listener = interface_of(connections.own_address), connections.rendezvous_listener
    rendezvous = Rendezvous(connections.rendezvous_host, port, listener, interface, args.dist_timeout)
    return join_mesh(rank_info, rendezvous, platform.device, collective_backend(args, platform))


def _cache_settings(args: ServerArgs, config: ModelConfig, worker: RankWorker) -> dict[str, str]:
    """What decides the cache's bytes beside the model. Stored pages are named by it, so it must stay as it is."""
    return {
        "dtype": str(worker.choices["dtype"]),
        "kv_cache_dtype": str(worker.choices["kv_cache_dtype"]),
        "mamba_ssm_dtype": args.mamba_ssm_dtype if config.has_recurrent_layers else "none",
        "quantization": config.quant_config.name if config.quant_config else args.quantization or "none",
    }


def _describe(start: Start, config: ModelConfig, worker: RankWorker, host: str | None) -> RankReady:
    layout, placements = worker.kv_pool.layout, worker.expert_maps.first_placements if worker.expert_maps else {}
    extras = {
        "tokenizer": hashlib.sha256(start.vocabulary.tokenizer_json.encode()).hexdigest()[:16],
        "cache fields": ", ".join(field.name for field in layout.groups[0].fields),
        "--init-expert-location": hashlib.sha256(repr(placements).encode()).hexdigest()[:16],
    }
    model = fingerprint(config, _cache_settings(start.args, config, worker))
    chosen = layout, worker.scheduler_config, worker.choices, worker.kernels
    return RankReady(*chosen, model, host, extras, worker.terms, config.num_layers, placements)


def _open_transfers(args: ServerArgs, kv_pool: KVPool, nics: tuple[str, ...], host: str | None) -> TransferWorker:
    memory, backend = TensorMemory(kv_pool.blocks.view(-1), kv_pool.copy_pieces), args.disaggregation_transfer_backend
    trial_offset = SINK * kv_pool.layout.block_bytes
    options = TransportOptions(
        True, args.host, advertised_host(args.host), nics, trial_offset, args.may_be(Mode.PREFILL)
    )
    if backend == "auto" and not (args.mode.hands_off or args.enable_pd_role_switch or nics):
        options = replace(options, finds_rdma=False)  # nobody has asked for Mooncake's open ports
    # Mooncake over TCP would open the whole pool to any host, so only a prefill worker serves over it.
    spare = "tcp" if backend == "mooncake_tcp" or (backend == "mooncake" and not nics) else None

    def open_all() -> list[Transport]:
        return [t for name in filter(None, (backend, spare)) for t in open_transports(name, memory, options)]

    on_filled = kv_pool.mark_filled if args.enable_hisparse else None
    try:
        return TransferWorker(
            kv_pool.layout, memory, open_all, host, args.disaggregation_peer_timeout, on_filled, spare
        )
    except TransportError as error:
        raise StartupError(f"--disaggregation-transfer-backend {backend}: {error}") from None
