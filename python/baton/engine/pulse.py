"""Notices a frozen rank. The engine would otherwise vouch for it, to peers and to the gateway, for good."""

import asyncio
from collections.abc import Callable, Sequence

from baton.core.handoff.link import BEATS_PER_TIMEOUT
from baton.engine.rank_wire import Ping
from baton.rpc import Caller


class Pulse:
    def __init__(self, ranks: Sequence[Caller], timeout_s: float) -> None:
        self.is_lost = False
        self._ranks = ranks
        self._beat_s = timeout_s / BEATS_PER_TIMEOUT

    async def watch(self, matters: Callable[[], bool], on_loss: Callable[[], None]) -> None:
        """Counts its own beats, not seconds: a worker that was paused as a whole has lost nothing."""
        while True:
            await asyncio.sleep(self._beat_s)
            if not matters():
                continue
            answered, silent_beats = asyncio.gather(*(rank.call(Ping(), bool) for rank in self._ranks)), 1
            while not (await asyncio.wait([answered], timeout=self._beat_s))[0]:
                silent_beats += 1
                self.is_lost = silent_beats >= BEATS_PER_TIMEOUT
                if self.is_lost:
                    on_loss()
            self.is_lost = False
