"""The engine process, on node 0: it starts the ranks and the schedulers, and runs the broker. It imports no torch."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count

import uvloop

from baton.config.server_args import ServerArgs
from baton.core.config import PrefetchPolicy, PublicHash, SchedulerConfig, WritePolicy
from baton.core.coordinator import Coordinator
from baton.core.handoff.protocol import VERSION
from baton.core.messages import Load, Weights
from baton.disaggregation.identity import Identity
from baton.disaggregation.listener import Listener
from baton.disaggregation.manager import HandoffManager
from baton.engine import messages
from baton.engine.admin import AdminHandler
from baton.engine.broker import Broker, SchedulerHandle
from baton.engine.experts import ExpertBalancer
from baton.engine.launch import die, run_engine
from baton.engine.rank_group import Registry
from baton.engine.rank_messages import ControlResult, OpenStore, RankReady
from baton.engine.scheduler import YOUNG_OBJECTS, LocalScheduler, manager_context
from baton.engine.scheduler_messages import InitScheduler
from baton.models.loader.digest import tensor_hashes, weights_digest
from baton.utils.admin_messages import aborts_requests
from baton.utils.auth import PeerSecrets, warn_if_exposed
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.process import shorten_gc_pauses
from baton.utils.rpc import Caller, receive_frame, send_at_once, send_frame
from baton.utils.tasks import on_fault, spawn

_COMMANDS_AT_ONCE = 32

FrontEnd = Callable[[messages.Reply], None]


async def _run(folder: str, sockets: Sequence[socket.socket], start: messages.Start) -> None:
    args = start.args
    args.start_logging(args.log_name)
    on_fault(asyncio.get_running_loop(), partial(die, "The engine"))
    streams = [await asyncio.open_unix_connection(sock=each) for each in sockets]
    front_ends: list[FrontEnd] = [partial(send_frame, replies) for _, replies in streams]
    for _, replies in streams:
        send_at_once(replies)

    def tell_all(reply: messages.Reply) -> None:
        for send in front_ends:
            send(reply)

    nodes = list(args.schedulers) if len(args.schedulers) > 1 else []
    registry = Registry(
        args, start.secrets, range(args.topology.ranks), nodes, lambda loss: tell_all(messages.EngineFailed(loss))
    )
    try:
        broker, admin, ready = await _init_engine(args, start.secrets, registry, folder, front_ends)
    except StartupError as error:
        tell_all(messages.EngineFailed(str(error)))
    else:
        shorten_gc_pauses(YOUNG_OBJECTS)
        tell_all(ready)
        for (commands, _), reply in zip(streams, front_ends, strict=True):
            spawn(_take_commands(commands, reply, broker, admin))
    await asyncio.Event().wait()  # the front end ends this process


async def _take_commands(commands: asyncio.StreamReader, reply: FrontEnd, broker: Broker, admin: AdminHandler) -> None:
    async def answer(call: messages.AdminCall) -> None:
        reply(messages.AdminResult(call.id, await admin.handle(call.request)))

    for number in count():
        if number % _COMMANDS_AT_ONCE == 0:  # receiving never suspends while more have come
            await asyncio.sleep(0)
        try:
            command = messages.COMMANDS.decode(await receive_frame(commands))
        except (EOFError, OSError):
            return  # the front end has gone, which ends the worker
        if isinstance(command, messages.AdminCall):
            if aborts_requests(command.request):
                broker.abort_all()
            spawn(answer(command))
        else:
            broker.take(command)


async def _init_engine(
    args: ServerArgs, peer_secrets: PeerSecrets, registry: Registry, folder: str, front_ends: Sequence[FrontEnd]
) -> tuple[Broker, AdminHandler, messages.EngineReady]:
    reports = await registry.load(folder)
    ranks, topology, first = await registry.ranks(), args.topology, reports[0]
    members = [[ranks[number].control for number in topology.members(dp_rank)] for dp_rank in range(topology.dp_ranks)]
    layouts = tuple(reports[number].layout for number in topology.members(0))
    identity = Identity(VERSION, secrets.randbits(63), first.fingerprint, layouts)
    hashes = tensor_hashes(report.terms for report in reports)
    weights = Weights(args.weight_version, weights_digest(hashes))
    init = InitScheduler(identity, _scheduler_config(args, first), weights, args.tokenizer_worker_num)
    if init.config.has_store:
        await _open_store(identity, members)

    shares = list(args.schedulers.values())
    schedulers: Sequence[SchedulerHandle] = registry.schedulers or [
        LocalScheduler(args, peer_secrets, shares[0], ranks, lambda message: broker.receive(0, message))
    ]
    loads = await asyncio.gather(*(scheduler.call(init, list[Load]) for scheduler in schedulers))
    coordinator = Coordinator(first.layout, init.config, topology.dp, shares)
    broker: Broker = Broker(args, coordinator, schedulers, front_ends, init.weights)
    registry.on_message, port = broker.receive, None
    if args.has_peers:
        warn_if_exposed(args.host, any(peer_secrets.accepted))
        context = manager_context(args, peer_secrets, init, members, broker.post)
        listener = Listener(context, args.host, args.may_be(Mode.PREFILL))
        broker.manager, port = HandoffManager(listener), listener.port

    admin = AdminHandler(args, broker, [rank.control for rank in ranks.values()], hashes)
    if args.counts_experts:
        admin.balancer = ExpertBalancer(args, first.placements, first.layers, admin.on_experts)
        if args.enable_eplb:
            spawn(admin.balancer.run(broker))
    kernels = {operation: choice for report in reports for operation, choice in report.kernels.items()}
    limits = first.config.context_length, first.config.attention_tokens
    ready = messages.EngineReady(identity, port, *limits, first.choices, kernels, list(chain(*loads)), init.weights)
    return broker, admin, ready


def _scheduler_config(args: ServerArgs, first: RankReady) -> SchedulerConfig:
    return replace(
        first.config,
        write_policy=WritePolicy(args.hicache_write_policy),
        has_store=args.hicache_storage_backend is not None,
        public_hash=_public_hash(args),
        prefetch_policy=PrefetchPolicy(args.hicache_storage_prefetch_policy),
    )


def _public_hash(args: ServerArgs) -> PublicHash | None:
    """The hash that routers expect. sgl-router goes by the algorithm in /server_info, and Dynamo by the tokens."""
    if args.kv_events is None:
        return None
    has_pairs = args.speculative_algorithm in ("eagle", "eagle3") and args.kv_events.format == "default"
    return PublicHash.PAIRS if has_pairs else PublicHash.TOKENS


async def _open_store(identity: Identity, members: Sequence[Sequence[Caller]]) -> None:
    places = (place for group in members for place in enumerate(group))
    for opened in await asyncio.gather(
        *(rank.call(OpenStore(identity.layouts, index), ControlResult) for index, rank in places)
    ):
        if opened.error:
            raise StartupError(opened.error)


if __name__ == "__main__":
    run_engine(lambda folder, front_ends, start: uvloop.run(_run(folder, front_ends, start)))
