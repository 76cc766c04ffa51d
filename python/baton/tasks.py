"""Background tasks whose faults are never lost."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> None:
    """A fault goes to the handler that `on_fault` has set."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_reap)


def _reap(task: asyncio.Task[None]) -> None:
    _running.remove(task)
    if not task.cancelled():
        task.result()


def on_fault(loop: asyncio.AbstractEventLoop, handler: Callable[[BaseException], object]) -> None:
    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The loop also reports here what it survives, such as an accept that found no file descriptor.
        if "handle" in context:
            handler(context["exception"])
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(handle)
