"""Long loops on the event loop that let the streams have their turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_TURN_S = 0.002

T = TypeVar("T")


class Pacer:
    """Never suspends a loop that takes less than one turn."""

    def __init__(self) -> None:
        self._until_s = time.monotonic() + _TURN_S

    async def pace(self) -> None:
        if time.monotonic() > self._until_s:
            await asyncio.sleep(0)
            self._until_s = time.monotonic() + _TURN_S


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    pacer = Pacer()
    for item in items:
        await pacer.pace()
        yield item
