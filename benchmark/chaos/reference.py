"""Checks every stream against the same request on one undisturbed, unified worker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from benchmark.chaos.cluster import worker_arguments
from benchmark.chaos.load import logprobs_of
from benchmark.chaos.record import Stream
from benchmark.common.output import Json
from benchmark.common.processes import Server, free_ports

# Batches of other shapes sum in another order, which moves an fp32 logprob by far less than this.
LOGPROB_TOLERANCE = 1e-3
_CONCURRENCY = 32

# From a request's body to its tokens and their logprobs.
Replay = Callable[[Json], Awaitable[tuple[list[int], list[float]]]]


@dataclass(frozen=True)
class ReplayDiff:
    """The differences between one stream and its replay on the reference worker."""

    wrong_tokens: int
    near_ties: int
    logprob_error: float  # the largest, as far as the tokens agree


async def judge(session: aiohttp.ClientSession, model: Path, logs: Path, streams: Sequence[Stream]) -> list[ReplayDiff]:
    """Checks the streams that say they were written by this version. One that two had written would match neither."""
    own = [stream for stream in streams if stream.error is None and stream.version == model.name]
    arguments = [*worker_arguments(model), "--disable-radix-cache"]
    slots = asyncio.Semaphore(_CONCURRENCY)
    with Server(session, "reference", arguments, next(free_ports()), logs) as worker:
        await worker.until_ready()
        replay = partial(_replay, session, worker.url, slots)
        return await asyncio.gather(*(check(stream, replay) for stream in own))


async def check(stream: Stream, replay: Replay) -> ReplayDiff:
    """Compares a stream with its replay. A token is wrong if it differs from the reference's, or if its logprob does.

    A difference is a near-tie if the reference takes the stream's token once the two tokens' logprobs are moved towards
    each other by the tolerance. Unlike comparing the logprobs themselves, that holds under noise and penalties too, and
    the rest of the stream is still checked.
    """
    bias: dict[int, float] = {}
    ties: list[int] = []
    while True:
        sampling = stream.body["sampling_params"] | {"logit_bias": bias}
        tokens, logprobs = await replay(stream.body | {"sampling_params": sampling})
        differing = [at for at, (got, right) in enumerate(zip(stream.tokens, tokens, strict=True)) if got != right]
        agreed = min(differing, default=len(tokens))
        if not differing or (ties and agreed <= ties[-1]):
            break
        ties.append(agreed)
        bias = bias | {stream.tokens[agreed]: LOGPROB_TOLERANCE / 2, tokens[agreed]: -LOGPROB_TOLERANCE / 2}
    errors = [abs(got - right) for got, right in zip(stream.logprobs[:agreed], logprobs[:agreed], strict=True)]
    wrong_tokens = len(differing) + sum(error > LOGPROB_TOLERANCE for error in errors)
    return ReplayDiff(wrong_tokens, sum(at < agreed for at in ties), max(errors, default=0.0))


async def _replay(
    session: aiohttp.ClientSession, url: str, slots: asyncio.Semaphore, body: Json
) -> tuple[list[int], list[float]]:
    async with slots, session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        result = await response.json()
    return result["output_ids"], logprobs_of(result)
