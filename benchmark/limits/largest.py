"""The largest request that each limit allows. Two limits together give the largest that both allow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from math import isqrt

import msgspec

from baton.core.arithmetic import cdiv
from baton.server import checks
from baton.server.api import parsing, tokens
from baton.server.api.conversation import MAX_TOOLS
from baton.server.api.http import MAX_BODY_BYTES
from baton.server.api.parsing import MAX_OBJECTS
from baton.utils.grammar import MAX_SOURCE_CHARACTERS
from benchmark.common.output import Json

CONTEXT = 131_072
VOCAB_SIZE = 131_072
GENERATE, COMPLETIONS, CHAT, TOKENIZE = ROUTES = "/generate", "/v1/completions", "/v1/chat/completions", "/tokenize"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_GENERATING = GENERATE, COMPLETIONS, CHAT
_ROOM = 1024  # left for a template, and for the other fields


@dataclass
class RequestShape:
    """The sizes and fields from which a request's body is made. Each character of a text is one token."""

    prompts: int = 1
    prompt_tokens: int = 8
    messages: int = 1
    is_text: bool = False
    n: int = 1
    top_logprobs: int | None = None
    fills_items: bool = False
    fills_logprobs: bool = False
    fills_body: bool = False
    sampling: Json = field(default_factory=dict)
    fields: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Limit:
    """One of the server's limits, as the change to a `RequestShape` that reaches it."""

    name: str
    change: Json
    routes: tuple[str, ...] = _GENERATING


def _schema(characters: int) -> Json:
    return {"type": "object", "properties": {f"field_{n:06}": {"type": "string"} for n in range(characters // 48)}}


def _tool(number: int) -> Json:
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": _schema(120)}}


_STOPS = [f"{n:0{checks.MAX_STOP_CHARACTERS}}" for n in range(checks.MAX_STOP_STRINGS)]
_NAMES = dict.fromkeys(("rid", "cache_salt", "extra_key"), "x" * (checks.MAX_NAME_CHARACTERS - 8))
LIMITS = (
    Limit("body", {"fills_body": True}, ROUTES),
    Limit("JSON items", {"fills_items": True}, (GENERATE, COMPLETIONS)),
    Limit("context", {"prompt_tokens": CONTEXT - _ROOM, "is_text": True}),
    Limit("prompts", {"prompts": MAX_OBJECTS}, (GENERATE, COMPLETIONS)),
    Limit("messages", {"messages": MAX_OBJECTS}, (CHAT,)),
    Limit("n", {"n": checks.MAX_N}),
    Limit("top_logprobs", {"top_logprobs": checks.MAX_TOP_LOGPROBS}),
    Limit("token_ids_logprob", {"fields": {"token_ids_logprob": [*range(checks.MAX_CHOSEN_LOGPROBS)]}}, (GENERATE,)),
    Limit("logprobs", {"fills_logprobs": True}, (CHAT, GENERATE, COMPLETIONS)),
    Limit("logit_bias", {"sampling": {"logit_bias": dict.fromkeys(map(str, range(VOCAB_SIZE)), 0.5)}}),
    Limit("stop strings", {"sampling": {"stop": _STOPS}}),
    Limit("stop tokens", {"sampling": {"stop_token_ids": [*range(2, 2 + checks.MAX_STOP_TOKENS)]}}),
    Limit("tools", {"fields": {"tools": [*map(_tool, range(MAX_TOOLS))], "tool_choice": "required"}}, (CHAT,)),
    Limit("grammar", {"sampling": {"json_schema": _schema(MAX_SOURCE_CHARACTERS - _ROOM)}}),
    Limit("names", {"fields": _NAMES}),
    Limit("text to tokenize", {"prompt_tokens": tokens.MAX_CHARACTERS, "is_text": True}, (TOKENIZE,)),
)


@dataclass(frozen=True)
class LargestRequest:
    """The request that reaches one limit or two, and its route."""

    name: str
    route: str
    body: Callable[[bool], bytes]  # streamed or not


def cases() -> list[LargestRequest]:
    """A request for each limit and each pair of limits, on the first route that has all its fields."""
    chosen = [(limit,) for limit in LIMITS] + [*combinations(LIMITS, 2)]
    routed = ((limits, [r for r in limits[-1].routes if r in limits[0].routes]) for limits in chosen)
    translated = [
        LargestRequest(f"tool loop on {route}", route, partial(_tool_loop, route)) for route in (RESPONSES, MESSAGES)
    ]
    return [*(_case(limits, routes[0]) for limits, routes in routed if routes), *translated]


def _tool_loop(route: str, is_streamed: bool) -> bytes:
    """As many calls and results as the limit on messages allows, of which the context takes the last."""
    turns: list[Json] = [{"role": "user", "content": "a"}]
    for id in map(str, range(MAX_OBJECTS // 2 - 1)):
        if route == RESPONSES:
            turns.append({"type": "function_call", "call_id": id, "name": "tool", "arguments": "{}"})
            turns.append({"type": "function_call_output", "call_id": id, "output": "a"})
        else:
            turns.append({"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "tool"}]})
            turns.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "a"}]})
    fields = {"input" if route == RESPONSES else "messages": turns, "max_tokens": 1, "truncate_prompt_tokens": -1}
    return msgspec.json.encode(fields | {"stream": is_streamed})


def _case(limits: tuple[Limit, ...], route: str) -> LargestRequest:
    shape = RequestShape()
    for name, value in (item for limit in limits for item in limit.change.items()):
        setattr(shape, name, getattr(shape, name) | value if isinstance(value, dict) else value)
    return LargestRequest(" + ".join(limit.name for limit in limits), route, partial(_encoded, shape, route))


def _encoded(shape: RequestShape, route: str, is_streamed: bool) -> bytes:
    body = _body(shape, route) | {"stream": is_streamed}
    if shape.fills_body:
        body["user"] = "x" * (MAX_BODY_BYTES - len(msgspec.json.encode(body)) - 16)
    return msgspec.json.encode(body)


def _body(shape: RequestShape, route: str) -> Json:
    prompts, length, n, top = shape.prompts, shape.prompt_tokens, shape.n, shape.top_logprobs
    if shape.fills_items:
        items = parsing.MAX_JSON_ITEMS - 4 * len(shape.sampling.get("logit_bias", ())) - 4 * MAX_OBJECTS - 2**17
        prompts = max(prompts, cdiv(items, CONTEXT - _ROOM))
        length = items // prompts
    is_text = shape.is_text and not shape.fills_items
    if is_text:
        length = min(length, (MAX_BODY_BYTES - 2**22) // prompts)
    n = min(n, max(isqrt(n), checks.MAX_SAMPLES // prompts))
    prompts = min(prompts, checks.MAX_SAMPLES // n)
    chosen, new_tokens = len(shape.fields.get("token_ids_logprob", ())), 1
    if shape.fills_logprobs:
        top, n = checks.MAX_TOP_LOGPROBS, max(n, 128 // prompts)
        new_tokens = max(1, checks.MAX_LOGPROBS // (prompts * n * (1 + top + chosen)))
    sampling = shape.sampling | {"n": n, "ignore_eos": True}
    rows = [f"{row:08}".ljust(length, "a") if is_text else [row + 2] * length for row in range(prompts)]
    if route == TOKENIZE:
        return {"prompt": rows[0]}
    if route == GENERATE:
        logprobs = {"return_logprob": top is not None or chosen > 0, "top_logprobs_num": top or 0}
        sampling["max_new_tokens"] = new_tokens
        return {"text" if is_text else "input_ids": rows, "sampling_params": sampling} | logprobs | shape.fields
    if route == COMPLETIONS:
        return {"prompt": rows, "max_tokens": new_tokens, "logprobs": top} | sampling | shape.fields
    message = {"role": "user", "content": "a" * max(1, length // shape.messages - 2)}
    logprobs = {} if top is None else {"logprobs": True, "top_logprobs": top}
    return {"messages": [message] * shape.messages, "max_tokens": new_tokens} | logprobs | sampling | shape.fields
