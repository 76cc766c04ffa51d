"""The engine's process: `python -m baton.engine.process FOLDER`. It schedules, and imports no torch."""

import asyncio
import gc
import secrets
import sys
from collections.abc import Callable
from functools import partial

import uvloop
import zmq
import zmq.asyncio

from baton.args import ServerArgs
from baton.core.data_parallel import DataParallel
from baton.core.handoff.protocol import VERSION
from baton.core.messages import Weights
from baton.disaggregation.identity import Identity
from baton.engine import wire
from baton.engine.child import die, run_child
from baton.engine.control import Control
from baton.engine.loop import StepLoop
from baton.engine.pulse import Pulse
from baton.engine.roll_call import Rank, RollCall
from baton.errors import StartupError
from baton.logs import configure_logging
from baton.tasks import on_fault, spawn

_NAME = "The engine"


async def _run(folder: str, args: ServerArgs) -> None:
    configure_logging(args.log_level, args.log_name)
    on_fault(asyncio.get_running_loop(), partial(die, _NAME))
    replies, commands = wire.open_sockets(zmq.Context(), folder, "replies", "commands")

    def reply(content: wire.Reply) -> None:
        replies.send(wire.encode(content))

    try:
        ranks = await RollCall(args, lambda loss: reply(wire.Failed(loss))).ranks(folder)
        loop, control, ready = _assemble(args, ranks, reply)
    except StartupError as error:
        reply(wire.Failed(str(error)))
        await asyncio.Event().wait()  # the front end ends this process
    gc.freeze()
    reply(ready)
    incoming = zmq.asyncio.Socket.from_socket(commands)

    async def answer(call: wire.Call) -> None:
        reply(wire.Outcome(call.id, await control.obey(call.order)))

    while True:
        if isinstance(command := wire.COMMANDS.decode(await incoming.recv()), wire.Call):
            spawn(answer(command))
        else:
            loop.take(command)


def _assemble(
    args: ServerArgs, ranks: list[Rank], reply: Callable[[wire.Reply], None]
) -> tuple[StepLoop, Control, wire.Ready]:
    topology, first = args.topology, ranks[0].loaded
    members = [[ranks[number] for number in topology.members(dp_rank)] for dp_rank in range(topology.dp_ranks)]
    identity = Identity(VERSION, secrets.randbits(63), first.fingerprint, tuple(r.loaded.layout for r in members[0]))
    core = DataParallel(first.layout, first.config, topology.dp)
    core.change_weights(Weights(args.weight_version, first.extras["weights"]))

    pulse = Pulse([rank.orders for rank in ranks], args.disaggregation_peer_timeout)
    steppers, heartbeat_s = [[rank.steps for rank in group] for group in members], min(1.0, args.watchdog_timeout / 4)
    loop = StepLoop(core, steppers, [rank.orders for rank in ranks], pulse, reply, heartbeat_s)
    manager = None
    if args.disaggregation_mode == "null":
        spawn(pulse.watch(lambda: loop.is_busy, lambda: None))
    else:
        from baton.disaggregation.manager import Manager  # spares other workers the import of an HTTP client

        manager = Manager(args, identity, [[rank.orders for rank in group] for group in members], loop.post)
        loop.to_manager = manager.apply
        hang_up = partial(manager.hang_up, "a rank of this worker has gone silent")
        spawn(pulse.watch(lambda: loop.is_busy or manager.has_links, hang_up))
    loads = [worker.load() for worker in core.workers]
    ready = wire.Ready(identity, manager.port if manager else None, first.config.context_length, first.choices, loads)
    return loop, Control(core, loop, ranks, manager, args.dist_timeout), ready


if __name__ == "__main__":
    run_child(_NAME, sys.argv[1], lambda settings: uvloop.run(_run(sys.argv[1], settings().args)))
