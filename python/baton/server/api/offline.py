"""The routes as `baton.Engine` calls them: with Python values, and with batches of any size."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from pydantic import Field
from tqdm.auto import tqdm

from baton.server.api import embeddings, native
from baton.server.api.chat import ChatReply
from baton.server.api.chat import prepare as prepare_one_chat
from baton.server.api.chat_request import ChatRequest
from baton.server.api.parsing import Items, Json
from baton.server.api.reply import NUMBERS_AT_ONCE, Body, LazyArray, Prepare, Reply, expanded
from baton.server.api.request import is_batch
from baton.server.api.sampling import NativeSampling
from baton.server.checks import prompt_at
from baton.server.frontend import Frontend
from baton.server.types import Job
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

_OF_ONE_PROMPT = re.compile(r"(text|input_ids|sampling_params)\[(\d+)\]")


class _GenerateRequest(native.GenerateRequest):
    """The fields of `/generate`, for any number of prompts."""

    is_bounded = False

    sampling_params: NativeSampling | Items[NativeSampling] = Field(default_factory=NativeSampling)


class _EncodeRequest(embeddings.EncodeRequest):
    """The fields of `/encode`, for any number of prompts."""

    is_bounded = False


class _ChatRequest(ChatRequest):
    """One of any number of chats."""

    is_bounded = False


class _ChatBatch(Reply):
    """The completions of several chats, which run as one request."""

    def __init__(self, frontend: Frontend, replies: Sequence[ChatReply], jobs: Sequence[Job]) -> None:
        super().__init__(frontend, jobs)
        self._replies = replies
        self.samples = [sample for reply in replies for sample in reply.samples]

    async def prepare_body(self) -> None:
        async for reply in paced(self._replies):
            await reply.prepare_body()

    def body(self) -> Body:
        return LazyArray((reply.body() for reply in self._replies), at_once=1)


async def prepare_generate(frontend: Frontend, body: Json) -> Reply:
    return await native.prepare(frontend, body, _GenerateRequest)


async def prepare_encode(frontend: Frontend, body: Json) -> Reply:
    return await embeddings.prepare_native(frontend, body, _EncodeRequest)


async def prepare_chat(frontend: Frontend, body: Json) -> Reply:
    """`messages` is one chat, or a list of chats that share the other fields."""
    chats = body["messages"]
    if not (isinstance(chats, list) and chats and isinstance(chats[0], list)):
        return await prepare_one_chat(frontend, body)
    if body.get("stream"):
        raise RequestError("A stream takes one chat, and not a list of them.", param="stream")
    requests, jobs, syntaxes = [], [], []
    async for index, messages in paced(enumerate(chats)):
        with prompt_at(index, len(chats)):
            request = await _ChatRequest.read(frontend, body | {"messages": messages})
            with request.renaming_params():
                job, syntax = await request.job(frontend)
        requests.append(request)
        jobs.append(job)
        syntaxes.append(syntax)
    with request.renaming_params():
        await request.admit(frontend, request.request_id("chatcmpl-"), jobs)
    columns = paced(zip(requests, jobs, syntaxes, strict=True))
    replies = [ChatReply(frontend, request, job.rid, [job], syntax) async for request, job, syntax in columns]
    return _ChatBatch(frontend, replies, jobs)


async def whole(prepare: Prepare, frontend: Frontend, body: Json, progress: bool | None = False) -> Any:
    """Checks every prompt, and then runs them. With `progress` None, a batch has a bar on a terminal or a notebook."""
    if any(isinstance(batch := body.get(name), list) and not batch for name in ("text", "messages")):
        return []
    try:
        reply = await prepare(frontend, body | {"stream": False})
    except RequestError as error:
        if (match := _OF_ONE_PROMPT.match(error.param or "")) and is_batch(body[match[1]]):
            error.index = int(match[2])
        raise
    if progress or (progress is None and len(reply.samples) > 1):
        with tqdm(total=len(reply.samples), unit=" replies", disable=False if progress else None) as bar:
            result = await reply.whole(on_finish=bar.update)
    else:
        result = await reply.whole()
    if all(numbers <= NUMBERS_AT_ONCE for numbers in accumulate(sample.numbers for sample in reply.samples)):
        return expanded(result)  # in less time than it takes to wake a thread
    return await asyncio.to_thread(expanded, result)


async def stream(prepare: Prepare, frontend: Frontend, body: Json) -> AsyncGenerator[Json, None]:
    reply = await prepare(frontend, body | {"stream": True})
    has_logprobs = any(sample.wants_logprobs for sample in reply.samples)
    async with aclosing(reply.events()) as events:
        async for event in events:
            yield expanded(event) if has_logprobs else event
