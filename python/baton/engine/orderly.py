"""Answers the orders that a rank must not keep waiting behind its steps."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from baton.core.control import JoinGroup
from baton.disaggregation.orders import CloseTransports, Grant, OpenTransports, Order, Revoke
from baton.engine.child import die
from baton.engine.rank_wire import Compile, Discard, Done, Ping
from baton.rpc import Answer, Callee
from baton.tasks import on_fault, spawn

if TYPE_CHECKING:
    from baton.disaggregation.mover import Mover
    from baton.engine.assembly import Assembled

_Slow = Order | CloseTransports | OpenTransports | Compile | Discard | JoinGroup
_Request = _Slow | Grant | Revoke | Ping
_COMPILERS = 2
_BLOCKING_CALLS = 256  # connects that hang must leave threads for the rest


class Orderly:
    rank: "Assembled"  # set before the first order comes

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(
            ThreadPoolExecutor(_BLOCKING_CALLS, "baton-peer", lambda: self.rank.platform.bind_thread())
        )
        self._compilers = ThreadPoolExecutor(_COMPILERS, "baton-grammar")
        self._grammars: dict[int, object] = {}  # keeps them compiled
        on_fault(self._loop, partial(die, "This rank"))

    def serve(self, line: Callee) -> NoReturn:
        """Its thread is never inside a collective, so it is the one that sees the engine go, also during a load."""
        threading.Thread(target=self._loop.run_forever, name="baton-mover", daemon=True).start()
        while True:
            order, answer = line.receive(_Request)
            # These come during every step of a busy prefill worker. Waking the loop would take the GIL once more.
            if isinstance(order, Grant | Revoke):
                self._mover.permit(order)
            if isinstance(order, Grant | Revoke | Ping):
                answer(True)
            else:
                self._loop.call_soon_threadsafe(spawn, self._answer(order, answer))

    @property
    def _mover(self) -> "Mover":
        assert self.rank.mover is not None
        return self.rank.mover

    async def _answer(self, order: _Slow, answer: Answer) -> None:
        match order:
            case Compile(id, source):
                if (guides := self.rank.built.executor.guides) is not None:
                    compiling = self._grammars[id] = self._loop.run_in_executor(self._compilers, guides.compile, source)
                    await compiling
                answer(True)
            case Discard(id):
                self._grammars.pop(id, None)
            case JoinGroup():
                answer(await asyncio.to_thread(self.rank.chores.do, order))
            case CloseTransports():
                answer(Done(await self._mover.close()))
            case OpenTransports():
                answer(Done(await self._mover.reopen()))
            case _:
                answer(await self._mover.obey(order))
