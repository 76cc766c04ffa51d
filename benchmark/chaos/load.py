"""Steady streamed load: a few lanes, each with one request after another.

Replies do not name their worker, but the gateway's `/workers` gives each decode worker's load, which is the sum of its
prompts' lengths. Lane i's prompts are 2**i longer than a multiple of 2**LANES, so that sum's low bits name the lanes.
"""

import asyncio
import random

import aiohttp
import msgspec

from benchmark.chaos.record import RunRecord, Stream
from benchmark.common.models import SHAPES
from benchmark.common.output import Json

LANES = 6
_PROMPT_MULTIPLES = (1, 8)
_NEW_TOKENS = (48, 160)
_SHARED_PREFIXES, _SHARED_PREFIX_TOKENS = 4, 200
_PAUSE_S = (0.0, 0.2)  # keeps the lanes out of step
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=120)
_SAMPLED = {
    "temperature": 0.8,
    "top_k": 50,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "repetition_penalty": 1.1,
}


class _Progress(msgspec.Struct):
    """The part of an SSE event that is read each time. Events repeat the whole reply, so only the last is decoded in
    full.
    """

    output_ids: list[int] = []
    error: Json | None = None


class StreamingLoad:
    """The clients: each lane streams one request after another, and records when its tokens arrive."""

    def __init__(self, session: aiohttp.ClientSession, url: str, record: RunRecord, seed: int) -> None:
        self.open: dict[int, Stream] = {}  # by lane
        self._session = session
        self._url = url
        self._record = record
        self._seed = seed
        generator = random.Random(f"{seed}/prefixes")
        self._prefixes = [_random_tokens(generator, _SHARED_PREFIX_TOKENS) for _ in range(_SHARED_PREFIXES)]
        self._is_stopping = False

    async def run(self) -> None:
        await asyncio.gather(*map(self._run_lane, range(LANES)))

    def stop(self) -> None:
        """Sends no more requests. The open streams still run to their ends."""
        self._is_stopping = True

    async def _run_lane(self, lane: int) -> None:
        generator = random.Random(f"{self._seed}/{lane}")
        while not self._is_stopping:
            stream = self.open[lane] = Stream(self._body(generator, lane), self._record.now_s())
            self._record.streams.append(stream)
            try:
                await self._follow(stream)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                stream.error = f"{type(error).__name__}: {error}"
            del self.open[lane]
            await asyncio.sleep(generator.uniform(*_PAUSE_S))

    def _body(self, generator: random.Random, lane: int) -> Json:
        length = generator.randint(*_PROMPT_MULTIPLES) * 2**LANES + 2**lane
        prefix = generator.choice(self._prefixes)[: length // 2] if generator.random() < 0.5 else []
        sampled = _SAMPLED | {"sampling_seed": generator.getrandbits(31)}
        sampling = generator.choice([sampled, {"temperature": 0.0}])
        return {
            "input_ids": prefix + _random_tokens(generator, length - len(prefix)),
            "sampling_params": {**sampling, "max_new_tokens": generator.randint(*_NEW_TOKENS), "ignore_eos": True},
            "return_logprob": True,
        }

    async def _follow(self, stream: Stream) -> None:
        body, last_event = stream.body | {"stream": True}, b"{}"
        async with self._session.post(f"{self._url}/generate", json=body, timeout=_REQUEST_TIMEOUT) as response:
            if not response.ok:
                raise ValueError(f"HTTP {response.status}: {await response.text()}")
            async for line in response.content:
                if (event := line.removeprefix(b"data: ").strip()) == b"[DONE]":
                    return _finish(stream, msgspec.json.decode(last_event))
                if event:
                    self._advance(stream, msgspec.json.decode(event, type=_Progress))
                    last_event = event
        raise ValueError("the stream broke off")

    def _advance(self, stream: Stream, progress: _Progress) -> None:
        if progress.error is not None:
            raise ValueError(progress.error)
        if progress.output_ids[: len(stream.tokens)] != stream.tokens:
            raise ValueError("an event took back tokens that had been sent")
        if len(progress.output_ids) > len(stream.tokens):
            stream.tokens = progress.output_ids
            stream.arrivals_s.append(self._record.now_s())


def lanes_in(load_tokens: int) -> set[int]:
    """The lanes on a decode worker with this load. A resumed stream spoils the sum, as its prompt has grown."""
    return {lane for lane in range(LANES) if load_tokens >> lane & 1}


def logprobs_of(result: Json) -> list[float]:
    return [value for value, _, _ in result["meta_info"]["output_token_logprobs"]]


def _finish(stream: Stream, result: Json) -> None:
    if len(stream.tokens) != stream.body["sampling_params"]["max_new_tokens"]:
        reason = result.get("meta_info", {}).get("finish_reason")
        raise ValueError(f"it ended after {len(stream.tokens)} tokens, with {reason}")
    stream.logprobs = logprobs_of(result)
    stream.was_handed_off = "handoff" in result["meta_info"]
    stream.version = result["meta_info"]["weight_version"]


def _random_tokens(generator: random.Random, count: int) -> list[int]:
    return generator.choices(range(SHAPES["tiny"]["vocab_size"]), k=count)
