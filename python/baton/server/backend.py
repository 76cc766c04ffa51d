"""What a front end sends its tokens to: its own engine, or the gateway's fleet of workers."""

from collections.abc import Sequence
from typing import Protocol

from baton.core.messages import Abort, Load, Prefill, Sink, Submit


class Backend(Protocol):
    @property
    def loads(self) -> Sequence[Load]:
        """One for each DP rank."""

    @property
    def refusal(self) -> str | None:
        """Why it can take no request now."""

    @property
    def is_healthy(self) -> bool: ...

    @property
    def is_busy(self) -> bool: ...

    @property
    def is_paused(self) -> bool: ...

    @property
    def weight_version(self) -> str: ...

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        """The sink gets every output, ending with exactly one finish for each sample."""

    def abort(self, abort: Abort) -> None: ...

    def drain(self) -> None: ...

    async def flush_cache(self) -> bool: ...
