"""The engine process: schedules all of a worker's DP ranks, and talks to its peers. It imports no torch."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import uvloop

from baton.config.server_args import ServerArgs, comma_list
from baton.core.config import PrefetchPolicy, PublicHash, WritePolicy
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.protocol import VERSION
from baton.core.messages import Weights
from baton.disaggregation.identity import Identity
from baton.disaggregation.listener import Listener
from baton.disaggregation.manager import HandoffManager, ManagerContext
from baton.engine import messages
from baton.engine.admin import AdminHandler
from baton.engine.experts import ExpertBalancer
from baton.engine.launch import die, run_engine
from baton.engine.rank_group import RankHandle, RankHeartbeat, RankRegistry
from baton.engine.rank_messages import ControlResult, OpenStore
from baton.engine.step_loop import StepLoop
from baton.utils.auth import PeerSecrets, warn_if_exposed
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.process import shorten_gc_pauses
from baton.utils.rpc import receive_frame, send_at_once, send_frame
from baton.utils.tasks import on_fault, spawn

_COMMANDS_AT_ONCE = 32
_YOUNG_OBJECTS = 3_000  # few, since a prompt or a block table is one object with many items to walk


async def _run(folder: str, front_end: socket.socket, start: messages.Start) -> None:
    args = start.args
    args.start_logging(args.log_name)
    on_fault(asyncio.get_running_loop(), partial(die, "The engine"))
    commands, replies = await asyncio.open_unix_connection(sock=front_end)
    send_at_once(replies)

    def reply(content: messages.Reply) -> None:
        send_frame(replies, content)

    try:
        ranks = await RankRegistry(args, start.secrets, lambda loss: reply(messages.EngineFailed(loss))).ranks(folder)
        loop, admin, ready = await _init_engine(args, start.secrets, ranks, reply)
    except StartupError as error:
        reply(messages.EngineFailed(str(error)))
        await asyncio.Event().wait()  # the front end ends this process
    shorten_gc_pauses(_YOUNG_OBJECTS)
    reply(ready)

    async def answer(call: messages.AdminCall) -> None:
        reply(messages.AdminResult(call.id, await admin.handle(call.request)))

    for number in count():
        if number % _COMMANDS_AT_ONCE == 0:  # receiving never suspends while more have come
            await asyncio.sleep(0)
        try:
            command = messages.COMMANDS.decode(await receive_frame(commands))
        except (EOFError, OSError):
            await asyncio.Event().wait()  # the front end has gone, which ends this process
        if isinstance(command, messages.AdminCall):
            spawn(answer(command))
        else:
            loop.take(command)


def _public_hash(args: ServerArgs) -> PublicHash | None:
    """The hash that routers expect. sgl-router goes by the algorithm in /server_info, and Dynamo by the tokens."""
    if args.kv_events is None:
        return None
    has_pairs = args.speculative_algorithm in ("eagle", "eagle3") and args.kv_events.format == "default"
    return PublicHash.PAIRS if has_pairs else PublicHash.TOKENS


async def _init_engine(
    args: ServerArgs, peer_secrets: PeerSecrets, ranks: list[RankHandle], reply: Callable[[messages.Reply], None]
) -> tuple[StepLoop, AdminHandler, messages.EngineReady]:
    topology, first = args.topology, ranks[0].ready
    members = [[ranks[number] for number in topology.members(dp_rank)] for dp_rank in range(topology.dp_ranks)]
    identity = Identity(VERSION, secrets.randbits(63), first.fingerprint, tuple(r.ready.layout for r in members[0]))
    config = replace(
        first.config,
        write_policy=WritePolicy(args.hicache_write_policy),
        has_store=args.hicache_storage_backend is not None,
        public_hash=_public_hash(args),
        prefetch_policy=PrefetchPolicy(args.hicache_storage_prefetch_policy),
    )
    if config.has_store:
        await _open_store(identity, members)
    core = DataParallelController(first.layout, config, topology.dp)
    core.change_weights(Weights(args.weight_version))

    heartbeat = RankHeartbeat([rank.control for rank in ranks], args.disaggregation_peer_timeout)
    loop = StepLoop(core, members, heartbeat, reply, heartbeat_s=min(1.0, args.watchdog_timeout / 4))
    manager = port = None
    if args.has_peers:
        manager, port = _manager(args, peer_secrets, identity, members, loop)
        loop.to_manager = manager.apply
        hang_up = partial(manager.hang_up, "a rank of this worker has gone silent")
        spawn(heartbeat.watch(lambda: loop.is_busy or manager.has_links, hang_up))
    else:
        spawn(heartbeat.watch(lambda: loop.is_busy, lambda: None))
    kernels = {operation: choice for rank in ranks for operation, choice in rank.ready.kernels.items()}
    admin = AdminHandler(core, loop, ranks, manager, args.dist_timeout)  # it gives the core the weights' digest
    if args.counts_experts:
        admin.balancer = ExpertBalancer(args, first.placements, first.layers, admin.on_experts)
        if args.enable_eplb:
            spawn(admin.balancer.run(loop))
    limits = first.config.context_length, first.config.attention_tokens
    ready = messages.EngineReady(identity, port, *limits, first.choices, kernels, core.loads())
    return loop, admin, ready


async def _open_store(identity: Identity, members: list[list[RankHandle]]) -> None:
    places = (place for group in members for place in enumerate(group))
    for opened in await asyncio.gather(
        *(rank.control.call(OpenStore(identity.layouts, index), ControlResult) for index, rank in places)
    ):
        if opened.error:
            raise StartupError(opened.error)


def _manager(
    args: ServerArgs, peer_secrets: PeerSecrets, identity: Identity, members: list[list[RankHandle]], loop: StepLoop
) -> tuple[HandoffManager, int]:
    """Returns the manager, and the port on which it listens."""
    from baton.disaggregation.dialer import Dialer  # spares other workers the import of an HTTP client

    warn_if_exposed(args.host, any(peer_secrets.accepted))
    connections = [[rank.control for rank in group] for group in members]
    timeout_s, checksums = args.disaggregation_peer_timeout, args.disaggregation_enable_kv_checksum
    allowed_peers = comma_list(args.disaggregation_allowed_peers)
    context = ManagerContext(identity, connections, loop.post, timeout_s, checksums, peer_secrets, allowed_peers)
    listener = Listener(context, args.host, args.may_be(Mode.PREFILL))
    return HandoffManager(listener, Dialer(context)), listener.port


if __name__ == "__main__":
    run_engine(lambda folder, front_end, start: uvloop.run(_run(folder, front_end, start)))
