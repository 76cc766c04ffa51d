"""The routes that run the model. Each has its own parser; from there on they are served alike."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request, Response

from baton.server.api import chat, completions, embeddings, native, tokens
from baton.server.api.http import (
    RouteSpec,
    Unfinished,
    as_request_error,
    error_body,
    json_route,
    read_json,
    stream_response,
    unless_disconnected,
)
from baton.server.api.parsing import Json, ModelT, Schema
from baton.server.api.reply import Reply, encode
from baton.server.frontend import Frontend
from baton.server.observe.logs import quoted
from baton.server.types import TRACEPARENT, FormatGone
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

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
        router.routes.append(RouteSpec(path, _endpoint(frontend, prepare), methods, body, media_types))
    _text_route(router, frontend, "/tokenize", tokens.TokenizeRequest, tokens.tokenize)
    _text_route(router, frontend, "/detokenize", tokens.DetokenizeRequest, tokens.detokenize)
    return router


def _text_route(
    router: APIRouter,
    frontend: Frontend,
    path: str,
    model: type[ModelT],
    handler: Callable[[Frontend, ModelT], Coroutine[None, None, Json]],
) -> None:
    json_route(
        router,
        (path, f"/v1{path}"),
        model,
        lambda body: handler(frontend.current(getattr(body, "model", None)), body),
        changes_nothing=True,
    )


def _endpoint(frontend: Frontend, prepare: Prepare) -> Callable[[Request], Awaitable[Response]]:
    async def respond(body: Json) -> Response:
        try:
            reply = await prepare(frontend.current(body.get("model")), body)
        except FormatGone:
            reply = await prepare(frontend.current(body.get("model")), body)
        if reply.streamed:
            return stream_response(_server_sent_events(reply), _EVENTS)
        if frontend.only_prefills(reply.jobs):
            # A router holds back decode's answer until it has prefill's headers. Spaces keep the body on one line.
            return stream_response(_late_body(reply), _JSON, filler=b" ")
        if isinstance(encoded := encode(await reply.whole()), bytes):
            return Response(encoded, media_type=_JSON)
        return stream_response(_in_parts(encoded), _JSON)

    async def answer(request: Request) -> Response:
        TRACEPARENT.set(request.headers.get("traceparent"))
        return await unless_disconnected(request, respond(await read_json(request)))

    return answer


async def _in_parts(parts: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    async for part in paced(parts):
        yield Unfinished(part)


async def _server_sent_events(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(reply.events()) as events:
            async for event in events:
                if isinstance(encoded := encode(event), bytes):
                    yield b"data: %b\n\n" % _unmarked(encoded)
                    continue
                yield Unfinished(b"data: ")
                async for part in paced(encoded):
                    yield Unfinished(_unmarked(part))
                yield b"\n\n"
    except Exception as error:
        yield b"data: %b\n\n" % _unmarked(msgspec.json.encode(_late_error(error, reply)))
    yield b"data: [DONE]\n\n"


def _unmarked(data: bytes) -> bytes:
    """Escapes the end marker. Routers end a stream at any chunk that holds it, even inside generated text."""
    return data.replace(b"[DONE]", rb"\u005bDONE]")


async def _late_body(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        body = await reply.whole()
    except Exception as error:
        body = _late_error(error, reply)
    encoded = encode(body)
    async for part in paced((encoded,) if isinstance(encoded, bytes) else encoded):
        yield Unfinished(part)


def _late_error(error: Exception, reply: Reply) -> Json:
    """The body for an error that comes after the status line has been sent."""
    if not isinstance(error, RequestError):
        logger.error(
            "The reply to rid=%s failed after its headers were sent", quoted(reply.jobs[0].rid), exc_info=error
        )
    return error_body(as_request_error(error))
