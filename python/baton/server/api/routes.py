"""The routes that run the model. Each has its own parser; from there on they are served alike."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response

from baton.errors import RequestError
from baton.server.api import chat, completions, embeddings, native, tokens
from baton.server.api.body import read_json
from baton.server.api.http import Operation, as_request_error, error_body, json_response, json_route
from baton.server.api.reply import Reply
from baton.server.api.schema import Json, Schema
from baton.server.api.streaming import stream_response, unless_disconnected
from baton.server.frontend import Frontend
from baton.server.job import TRACEPARENT

logger = logging.getLogger(__name__)

Prepare = Callable[[Frontend, Json], Awaitable[Reply]]

_JSON, _EVENTS = "application/json", "text/event-stream"

ROUTES: tuple[tuple[type[Schema], str, Prepare], ...] = (
    (chat.ChatRequest, "/v1/chat/completions", chat.prepare),
    (completions.CompletionRequest, "/v1/completions", completions.prepare),
    (native.GenerateRequest, "/generate", native.prepare),
    (embeddings.OpenAIEmbeddingRequest, "/v1/embeddings", embeddings.prepare_openai),
    (embeddings.EncodeRequest, "/encode", embeddings.prepare_native),
)


def model_router(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    for body, path, prepare in ROUTES:
        methods = ("POST",) if path.startswith("/v1/") else ("POST", "PUT")
        media_types = (_JSON, _EVENTS) if "stream" in body.model_fields else (_JSON,)
        router.routes.append(Operation(path, _endpoint(frontend, prepare), methods, body, media_types))
    json_route(router, ("/tokenize", "/v1/tokenize"), tokens.TokenizeRequest, partial(tokens.tokenize, frontend))
    json_route(
        router, ("/detokenize", "/v1/detokenize"), tokens.DetokenizeRequest, partial(tokens.detokenize, frontend)
    )
    return router


def _endpoint(frontend: Frontend, prepare: Prepare) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        TRACEPARENT.set(request.headers.get("traceparent"))
        reply = await prepare(frontend, await read_json(request))
        if reply.streamed:
            return stream_response(_server_sent_events(reply), _EVENTS)
        if frontend.only_prefills(reply.jobs):
            # A router holds back decode's answer until it has prefill's headers. Spaces keep the body on one line.
            return stream_response(_late_body(reply), _JSON, filler=b" ")
        return json_response(await unless_disconnected(request, reply.whole()))

    return answer


async def _server_sent_events(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(reply.events()) as events:
            async for event in events:
                yield _frame(event)
    except Exception as error:
        yield _frame(_late_error(error))
    yield b"data: [DONE]\n\n"


def _frame(event: Json) -> bytes:
    # Routers end a stream at any chunk that holds the end marker, even inside generated text.
    return b"data: %b\n\n" % msgspec.json.encode(event).replace(b"[DONE]", rb"\u005bDONE]")


async def _late_body(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        body = await reply.whole()
    except Exception as error:
        body = _late_error(error)
    yield msgspec.json.encode(body)


def _late_error(error: Exception) -> Json:
    """The status line has been sent, so the body has to tell."""
    if not isinstance(error, RequestError):
        logger.error("A reply failed after its headers were sent", exc_info=error)
    return error_body(as_request_error(error))
