"""Long loops on the event loop that let the streams have their turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_TURN_S = 0.002

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Never suspends a loop that takes less than one turn."""
    until_s = time.monotonic() + _TURN_S
    for item in items:
        if time.monotonic() > until_s:
            await asyncio.sleep(0)
            until_s = time.monotonic() + _TURN_S
        yield item
