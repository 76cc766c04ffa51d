"""The routes that run the model. Each has its own parser; from there on they are served alike."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request, Response

from baton.errors import RequestError
from baton.server.api import chat, completions, embeddings, native
from baton.server.api.http import as_request_error, error_body, json_response, read_json
from baton.server.api.reply import Reply
from baton.server.api.schema import Json
from baton.server.api.streaming import stream_response, unless_disconnected
from baton.server.frontend import Frontend

logger = logging.getLogger(__name__)

Prepare = Callable[[Frontend, Json], Awaitable[Reply]]

ROUTES: tuple[tuple[str, str, Prepare], ...] = (
    ("POST", "/generate", native.prepare),
    ("PUT", "/generate", native.prepare),
    ("POST", "/v1/completions", completions.prepare),
    ("POST", "/v1/chat/completions", chat.prepare),
    ("POST", "/encode", embeddings.prepare_native),
    ("PUT", "/encode", embeddings.prepare_native),
    ("POST", "/v1/embeddings", embeddings.prepare_openai),
)


def model_router(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    for method, path, prepare in ROUTES:
        router.add_api_route(path, _endpoint(frontend, prepare), methods=[method])
    return router


def _endpoint(frontend: Frontend, prepare: Prepare) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        reply = await prepare(frontend, await read_json(request))
        if reply.streamed:
            return stream_response(_server_sent_events(reply), "text/event-stream")
        if frontend.only_prefills(reply.jobs):
            # A router holds back decode's answer until it has prefill's headers. Spaces keep the body on one line.
            return stream_response(_late_body(reply), "application/json", filler=b" ")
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
