"""The benchmark's HTTP client, which times one streamed request and classifies its failure."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from baton.bench_serving.server import quoted, refusal

_GOOD_ENDINGS = ("length", "stop", "tool_calls")


class FailureKind(StrEnum):
    """The ways in which a request can fail."""

    CONNECTION = "connection"  # no answer began
    STATUS = "status"
    ERROR_EVENT = "error_event"
    BAD_EVENT = "bad_event"
    CUT_STREAM = "cut_stream"
    SHORT_REPLY = "short_reply"
    TIMEOUT = "timeout"
    NOT_SENT = "not_sent"  # an earlier turn of its conversation failed


@dataclass
class RequestOutcome:
    """The timings, token counts and any failure of one request."""

    sent_s: float
    arrivals_s: list[float] = field(default_factory=list)  # of the events that brought output
    text: str = ""
    input_tokens: int | None = None  # as the server counts them, if it does
    cached_tokens: int = 0
    cached_by_source: dict[str, int] = field(default_factory=dict)  # if the server was asked, and tells
    output_tokens: int = 0
    failure: FailureKind | None = None
    detail: str = ""


class _ChatDelta(Struct):
    """The `delta` of a chat chunk."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct):
    """One of the `choices` of a chunk."""

    text: str | None = None
    delta: _ChatDelta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    """The `prompt_tokens_details` of `usage`."""

    cached_tokens: int | None = None


class _Usage(Struct):
    """The `usage` of a chunk."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Extensions(Struct):
    """The `sglext` of a chunk."""

    cached_tokens_details: dict[str, Any] | None = None  # counts, and in SGLang also the store's name


class _Event(Struct):
    """The fields of an SSE event that the benchmark reads."""

    object: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _Extensions | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class _RequestFailed(Exception):
    """Ends a request as failed."""

    def __init__(self, failure: FailureKind, detail: str) -> None:
        self.failure, self.detail = failure, detail


def now_s() -> float:
    return asyncio.get_running_loop().time()


@dataclass(frozen=True)
class StreamingClient:
    """Sends streamed completion or chat requests to one server."""

    session: aiohttp.ClientSession
    url: str
    model: str
    is_chat: bool = False
    ignore_eos: bool = True
    timeout_s: float = 600.0
    extra_fields: dict[str, Any] = field(default_factory=dict)

    async def ask(self, history: Sequence[str], output_tokens: int) -> RequestOutcome:
        """Sends one request. `history` alternates between the user and the model, and begins and ends with the user."""
        body, outcome = self._body(history, output_tokens), RequestOutcome(now_s())
        try:
            async with asyncio.timeout(self.timeout_s):
                await self._stream(body, _EventReader(outcome), output_tokens)
        except _RequestFailed as failed:
            outcome.failure, outcome.detail = failed.failure, failed.detail
        except TimeoutError:
            outcome.failure, outcome.detail = FailureKind.TIMEOUT, f"it had not ended after {self.timeout_s:g} s"
        except aiohttp.ClientError as error:
            outcome.failure, outcome.detail = FailureKind.CONNECTION, str(error)
        return outcome

    def _body(self, history: Sequence[str], output_tokens: int) -> dict[str, Any]:
        messages = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(history)]
        # A completion's prompt goes on exactly as the model wrote, so that the reply's cache is of use too.
        prompt = "".join(f"\n\n{text}" if i and not i % 2 else text for i, text in enumerate(history))
        return {
            "model": self.model,
            **({"messages": messages} if self.is_chat else {"prompt": prompt}),
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if self.ignore_eos else {}),
            **self.extra_fields,
        }

    async def _stream(self, body: dict[str, Any], parser: "_EventReader", output_tokens: int) -> None:
        route = "/v1/chat/completions" if self.is_chat else "/v1/completions"
        async with self.session.post(self.url + route, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise _RequestFailed(FailureKind.STATUS, await refusal(response))
            try:
                async for line in response.content:
                    parser.add(line)
            except (aiohttp.ClientError, HttpProcessingError, ValueError) as error:
                raise _RequestFailed(FailureKind.CUT_STREAM, str(error)) from None
        parser.end(output_tokens, must_be_whole=self.ignore_eos)


class _EventReader:
    """Parses the SSE stream of one reply into its `RequestOutcome`."""

    def __init__(self, outcome: RequestOutcome) -> None:
        self._outcome = outcome
        self._texts: list[str] = []
        self._ending: str | None = None
        self._usage = _Usage()

    def add(self, line: bytes) -> None:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            return
        try:
            event = _decode(data)
        except ValueError:
            failure = FailureKind.BAD_EVENT if line.endswith(b"\n") else FailureKind.CUT_STREAM
            raise _RequestFailed(failure, quoted(data)) from None
        if event.error is not None or event.object == "error":
            raise _RequestFailed(FailureKind.ERROR_EVENT, quoted(data))
        self._usage = event.usage or self._usage
        if sources := event.sglext and event.sglext.cached_tokens_details:
            self._outcome.cached_by_source = {name: count for name, count in sources.items() if type(count) is int}
        for choice in event.choices or ():
            self._add_choice(choice)

    def _add_choice(self, choice: _Choice) -> None:
        delta, arrivals_s = choice.delta or _ChatDelta(), self._outcome.arrivals_s
        if text := choice.text or delta.content:
            self._texts.append(text)
        has_output = text or delta.reasoning_content or delta.reasoning or delta.tool_calls
        # A reply of special tokens alone has no text, and is first heard of when it ends.
        if has_output or (choice.finish_reason and not arrivals_s):
            arrivals_s.append(now_s())
        self._ending = choice.finish_reason or self._ending

    def end(self, asked_tokens: int, must_be_whole: bool) -> None:
        outcome, usage = self._outcome, self._usage
        if self._ending is None:
            raise _RequestFailed(FailureKind.CUT_STREAM, "the stream ended with no finish_reason")
        if self._ending not in _GOOD_ENDINGS:
            raise _RequestFailed(FailureKind.ERROR_EVENT, f"its finish_reason is {self._ending}")
        guessed_tokens = asked_tokens if self._ending == "length" else len(outcome.arrivals_s)
        outcome.output_tokens = guessed_tokens if usage.completion_tokens is None else usage.completion_tokens
        outcome.input_tokens, outcome.text = usage.prompt_tokens, "".join(self._texts)
        outcome.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
        # SGLang gives the total only with --enable-cache-report.
        outcome.cached_tokens = outcome.cached_tokens or sum(outcome.cached_by_source.values())
        if must_be_whole and outcome.output_tokens < asked_tokens:
            raise _RequestFailed(
                FailureKind.SHORT_REPLY, f"{outcome.output_tokens} of {asked_tokens} tokens, with ignore_eos"
            )
