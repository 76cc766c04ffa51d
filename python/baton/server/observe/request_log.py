"""The log's lines about single requests. None holds a prompt, a reply, a grammar or a cache salt."""

import json
import logging

from baton.core.messages import Bootstrap, Period, Prefill, SamplingParams, Submit
from baton.server.observe.record import Origin, Record, clipped

logger = logging.getLogger(__name__)

_DEFAULTS = SamplingParams()
_ALWAYS = ("max_new_tokens", "temperature")
_IF_CHANGED = (
    *("min_new_tokens", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("seed", "top_logprobs", "score_from"),
)


def request_name(request: Submit | Prefill, origin: Origin) -> str:
    """The room is what the lines of two workers have in common. A request from a gateway has no rid."""
    name = f"#{request.id} rid={_quoted(origin.rid)}" if origin.rid else f"#{request.id}"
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


def log_end(name: str, record: Record) -> None:
    fields = {
        "finish": record.outcome,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens,
        "first_token_ms": None if record.first_token_s is None else _ms(record.first_token_s),
        "total_ms": _ms(record.end_s),
        "error": None if record.error is None else _quoted(record.error),
    }
    logger.info("Request %s ended: %s", name, _joined(fields))


def log_timeline(name: str, record: Record) -> None:
    parts = list(map(_period, record.timeline))
    if record.first_token_s is not None:
        parts.append(f"decode {_ms(record.first_token_s)}..{_ms(record.end_s)}")
    logger.info("Request %s timeline in ms: %s", name, ", ".join([*parts, f"end {_ms(record.end_s)}"]))


def _parameters(params: SamplingParams) -> dict[str, object]:
    changed = [name for name in _IF_CHANGED if getattr(params, name) != getattr(_DEFAULTS, name)]
    sizes = {"logit_biases": len(params.logit_bias) or None, "grammar": params.grammar is not None or None}
    return {name: getattr(params, name) for name in (*_ALWAYS, *changed)} | sizes


def _period(period: Period) -> str:
    return f"{period.activity}{'@prefill' if period.on_peer else ''} {_ms(period.start_s)}..{_ms(period.end_s)}"


def _joined(fields: dict[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


def _quoted(text: str) -> str:
    """In ASCII, so that it can neither begin a line of its own nor steer a terminal."""
    return json.dumps(clipped(text)).replace("\x7f", "\\u007f")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"
