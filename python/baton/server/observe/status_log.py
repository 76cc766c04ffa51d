"""A worker's periodic line in the log. The engine's updates drive it, so an idle worker needs no timer."""

import logging
import time

from msgspec.structs import astuple

from baton.core.messages import Counters, Load, total
from baton.engine.wire import Update

logger = logging.getLogger(__name__)

_INTERVAL_S = 5.0


class StatusLog:
    def __init__(self, least_steps: int) -> None:
        self._least_steps = least_steps
        self._told = Counters()
        self._told_s = self._updated_s = time.monotonic()
        self._told_busy = self._was_busy = False
        self._busy_s = 0.0  # since the last line; rates leave idle time out

    def observe(self, update: Update) -> None:
        """Only a line that said busy is followed by one that says idle, or each lone request would get a line."""
        now_s, is_busy = time.monotonic(), any(map(_is_busy, update.loads))
        self._busy_s += now_s - self._updated_s if self._was_busy else 0.0
        self._updated_s, self._was_busy = now_s, is_busy
        if (self._told_busy and not is_busy) or self._is_due(update, self._busy_s if is_busy else now_s - self._told_s):
            counters = total(update.counters)
            done = Counters(*(new - old for new, old in zip(astuple(counters), astuple(self._told), strict=True)))
            logger.info("%s: %s", "Busy" if is_busy else "Idle", _describe(total(update.loads), done, self._busy_s))
            self._told, self._told_s, self._told_busy, self._busy_s = counters, now_s, is_busy, 0.0

    def _is_due(self, update: Update, elapsed_s: float) -> bool:
        """Tokens are counted when they are planned, so the rates of work in progress need seconds of it."""
        if elapsed_s < _INTERVAL_S:
            return False
        return sum(counters.steps for counters in update.counters) >= self._told.steps + self._least_steps


def _is_busy(load: Load) -> bool:
    return bool(load.running or load.waiting or load.unwanted or load.exporting)


def _describe(load: Load, done: Counters, busy_s: float) -> str:
    busy_s = max(busy_s, 1e-3)
    parts = [
        f"{load.running} running",
        f"{load.waiting} waiting",
        f"cache {load.usage:.0%} used",
        f"{done.steps} steps",
        f"prefill {done.prefill_tokens / busy_s:.0f} tokens/s",
        f"decode {done.decode_tokens / busy_s:.0f} tokens/s",
    ]
    if_any = {
        "cached tokens": done.cached_tokens,
        "accepted drafts": done.accepted_drafts,
        "retractions": done.retractions,
        "paused": load.paused,
        "head starts": load.unwanted,
        "sending": load.exporting,
        "awaiting blocks": load.awaiting_blocks,
        "receiving": load.importing,
    }
    return ", ".join([*parts, *(f"{count} {what}" for what, count in if_any.items() if count)])
