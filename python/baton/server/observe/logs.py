"""The log lines for each request, and a worker's periodic status line."""

import json
import logging
import time

from msgspec.structs import astuple

from baton.core.messages import Bootstrap, Counters, Load, Period, Prefill, SamplingParams, Source, Submit, total
from baton.engine.messages import Update
from baton.server.observe.record import Origin, RequestRecord, clipped

logger = logging.getLogger(__name__)

_INTERVAL_S = 5.0
_DEFAULTS = SamplingParams()
_ALWAYS = ("max_new_tokens", "temperature")
_IF_CHANGED = (
    *("min_new_tokens", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("seed", "top_logprobs", "score_from"),
)


def request_name(request: Submit | Prefill, origin: Origin) -> str:
    """A request's name in the log. The rid is the same in every process, and the room on both sides of a hand-off."""
    name = f"#{request.id} rid={quoted(origin.rid)}" if origin.rid else f"#{request.id}"
    if isinstance(request, Prefill):
        return f"{name} room={request.room}"
    return f"{name} room={request.source.room}" if isinstance(request.source, Bootstrap) else name


def log_start(name: str, request: Submit | Prefill, origin: Origin) -> None:
    fields: dict[str, object] = {"prompt_tokens": len(request.prompt)}
    if isinstance(request, Submit):
        fields |= {"n": request.n, "stream": origin.streamed, **_parameters(request.params)}
    if request.priority:
        fields["priority"] = request.priority
    logger.info("Request %s began: %s", name, _joined(fields))


def log_end(name: str, record: RequestRecord) -> None:
    fields = {
        "finish": record.outcome,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens,
        "first_token_ms": None if record.first_token_s is None else _ms(record.first_token_s),
        "total_ms": _ms(record.end_s),
        "error": None if record.error is None else quoted(record.error),
    }
    logger.info("Request %s ended: %s", name, _joined(fields))


def log_timeline(name: str, record: RequestRecord) -> None:
    parts = list(map(_period, record.timeline))
    if record.first_token_s is not None:
        parts.append(f"decode {_ms(record.first_token_s)}..{_ms(record.end_s)}")
    hits = ", ".join(f"{source} {tokens}" for source, tokens in record.cached.items() if tokens)
    notes = "".join(f"; {kind}: {note}" for kind, note in (("hits", hits), ("workers", _workers(record))) if note)
    logger.info("Request %s timeline in ms: %s%s", name, ", ".join([*parts, f"end {_ms(record.end_s)}"]), notes)


def _workers(record: RequestRecord) -> str:
    """The URL of each worker in a gateway's timeline, with what it did."""
    activities: dict[str, dict[str, None]] = {}
    for period in record.timeline:
        activities.setdefault(period.worker, {})[period.activity] = None
    return ", ".join(f"{quoted(url)} ({' '.join(done)})" for url, done in activities.items() if url)


def _parameters(params: SamplingParams) -> dict[str, object]:
    changed = [name for name in _IF_CHANGED if getattr(params, name) != getattr(_DEFAULTS, name)]
    sizes = {"logit_biases": params.biased_tokens or None, "grammar": params.grammar is not None or None}
    return {name: getattr(params, name) for name in (*_ALWAYS, *changed)} | sizes


def _period(period: Period) -> str:
    return f"{period.activity}{'@prefill' if period.on_peer else ''} {_ms(period.start_s)}..{_ms(period.end_s)}"


def _joined(fields: dict[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


def quoted(text: str) -> str:
    """Quotes a text in ASCII, so that it can neither begin a line of its own nor control a terminal."""
    return json.dumps(clipped(text)).replace("\x7f", "\\u007f")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


class StatusLog:
    """The periodic status line. The engine's updates drive it, so an idle worker needs no timer."""

    def __init__(self, min_steps: int) -> None:
        self._min_steps = min_steps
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
        return sum(counters.steps for counters in update.counters) >= self._told.steps + self._min_steps


def _is_busy(load: Load) -> bool:
    return bool(load.running or load.waiting or load.unwanted or load.sending)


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
        **{f"of them from {source}": n for source, n in done.cached_by_source.items() if source is not Source.DEVICE},
        "accepted drafts": done.accepted_drafts,
        "retractions": done.retractions,
        "paused": load.paused,
        "optimistic prefills": load.unwanted,
        "sending": load.sending,
        "awaiting blocks": load.awaiting_blocks,
        "receiving": load.receiving,
    }
    return ", ".join([*parts, *(f"{count} {what}" for what, count in if_any.items() if count)])
