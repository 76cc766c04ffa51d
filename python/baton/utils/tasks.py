"""Work that shares an asyncio event loop: background tasks that never fail unseen, and long loops that yield."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_TURN_S = 0.002  # how long a loop may run before it yields
_LONG_TURN_S = 0.02
_running: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly


def spawn(work: Coroutine[Any, Any, None]) -> None:
    """Starts a background task. Its exception goes to the handler that `on_fault` has set."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_reap)


def _reap(task: asyncio.Task[None]) -> None:
    _running.remove(task)
    if not task.cancelled():
        task.result()


def on_fault(loop: asyncio.AbstractEventLoop, handler: Callable[[BaseException], object]) -> None:
    """Sets the handler for exceptions that escape a callback or a task of `spawn`."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The loop also reports here what it survives, such as an accept that found no file descriptor.
        if "handle" in context:
            handler(context["exception"])
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(handle)


def rest_after(turn_s: float) -> float:
    """The pause after a turn. A token takes several passes of the event loop, and must not meet a long turn in each."""
    return _TURN_S if turn_s > _LONG_TURN_S else 0


class Pacer:
    """Lets a long loop yield to the event loop once in each turn. A loop shorter than a turn is never suspended."""

    def __init__(self) -> None:
        self._until_s = time.monotonic() + _TURN_S

    async def pace(self) -> None:
        if (late_s := time.monotonic() - self._until_s) > 0:
            await asyncio.sleep(rest_after(late_s))
            self._until_s = time.monotonic() + _TURN_S


async def as_a_turn(work: Callable[..., T], *arguments: object) -> T:
    """Does work that cannot be divided, and then yields if it has taken long."""
    pacer = Pacer()
    result = work(*arguments)
    await pacer.pace()
    return result


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    pacer = Pacer()
    for item in items:
        await pacer.pace()
        yield item


def call_in_turns(action: Callable[[T], object], items: Iterable[T]) -> None:
    """Like a paced loop, for a caller that cannot wait: the first turn's items are done now, and the rest later."""
    until_s, rest = time.monotonic() + _TURN_S, iter(items)
    for item in rest:
        action(item)
        if time.monotonic() > until_s:
            asyncio.get_running_loop().call_soon(call_in_turns, action, rest)
            return
