"""Bounds a call into torch.distributed, whose own timeouts hold for each of several tries, or not at all."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def call_by(deadline_s: float, call: Callable[[], T], failure: str) -> T:
    """Nothing can interrupt such a call. One that is late runs on in its thread, and its result is dropped."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="baton-trainer", daemon=True).start()
    if not wait([outcome], deadline_s - time.monotonic()).done:
        raise RuntimeError(failure)
    return outcome.result()
