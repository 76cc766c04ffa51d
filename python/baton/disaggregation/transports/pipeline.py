"""Reading through a library whose transfers cannot be cancelled: keep few in flight, and see each to its end."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from baton.disaggregation.transports.base import TransportError

_MIN_POLL_S = 50e-6
_MAX_POLL_S = 0.02

Transfer = TypeVar("Transfer")


def poll_while(pending: Callable[[], bool]) -> None:
    """Sleeps longer the longer it has waited, so that a frozen peer costs next to no CPU."""
    start_s = time.monotonic()
    while pending():
        time.sleep(min(_MAX_POLL_S, _MIN_POLL_S + (time.monotonic() - start_s) / 4))


class PipelinedLink:
    """The part of a `Link` that such libraries share."""

    _interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True

    def _pipeline(self, transfers: Iterable[Transfer], wait: Callable[[Transfer], str | None], window: int) -> None:
        """Taking a transfer from `transfers` starts it. `wait` gives the cause if it failed, and does not raise."""
        in_flight: deque[Transfer] = deque()

        def finish_oldest() -> None:
            if (cause := wait(in_flight.popleft())) is not None:
                raise TransportError(cause)

        try:
            for transfer in transfers:
                in_flight.append(transfer)
                if len(in_flight) == window:
                    finish_oldest()
                if self._interrupted:
                    raise TransportError("interrupted")
            while in_flight:
                finish_oldest()
        finally:
            for transfer in in_flight:
                wait(transfer)
