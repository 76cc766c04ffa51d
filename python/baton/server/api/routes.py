"""The routes that run the model. Each has its own parser; from there on they are served alike."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from baton.server.api import chat, completions, embeddings, messages, native, responses, tokens
from baton.server.api.chat_request import ChatRequest
from baton.server.api.headers import note_headers
from baton.server.api.http import (
    PartialChunk,
    RouteSpec,
    as_request_error,
    json_response,
    json_route,
    read_json,
    stream_response,
    unless_disconnected,
)
from baton.server.api.messages_request import CountTokensRequest, MessagesRequest
from baton.server.api.parsing import Json, ModelT, Schema
from baton.server.api.reply import Prepare, Reply, encode
from baton.server.api.responses_request import ResponsesRequest
from baton.server.api.stored_responses import find, input_items
from baton.server.api.unsupported import unsupported
from baton.server.frontend import Frontend
from baton.server.observe.logs import quoted
from baton.server.response_store import ResponseService
from baton.server.types import FormatGone
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

logger = logging.getLogger(__name__)


_JSON, _EVENTS = "application/json", "text/event-stream"


def generating_routes(store: ResponseService) -> list[tuple[type[Schema], str, Prepare]]:
    return [
        (ChatRequest, "/v1/chat/completions", chat.prepare),
        (ResponsesRequest, "/v1/responses", partial(responses.prepare, store)),
        (MessagesRequest, "/v1/messages", messages.prepare),
        (completions.CompletionRequest, "/v1/completions", completions.prepare),
        (native.GenerateRequest, "/generate", native.prepare),
        (embeddings.OpenAIEmbeddingRequest, "/v1/embeddings", embeddings.prepare_openai),
        (embeddings.EncodeRequest, "/encode", embeddings.prepare_native),
    ]


def model_router(frontend: Frontend, store: ResponseService) -> APIRouter:
    router = APIRouter()
    for body, path, prepare in generating_routes(store):
        methods = ("POST",) if path.startswith("/v1/") else ("POST", "PUT")
        media_types = (_JSON, _EVENTS) if "stream" in body.model_fields else (_JSON,)
        router.routes.append(RouteSpec(path, _endpoint(frontend, prepare), methods, body, media_types))
    add = partial(_text_route, router, frontend)
    add(("/tokenize", "/v1/tokenize"), tokens.TokenizeRequest, tokens.tokenize)
    add(("/detokenize", "/v1/detokenize"), tokens.DetokenizeRequest, tokens.detokenize)
    add("/v1/messages/count_tokens", CountTokensRequest, messages.count_tokens)
    add("/v1/responses/input_tokens", ResponsesRequest, partial(responses.count_tokens, store))
    return router


def _text_route(
    router: APIRouter,
    frontend: Frontend,
    paths: str | Sequence[str],
    model: type[ModelT],
    handler: Callable[[Frontend, ModelT], Coroutine[None, None, Json]],
) -> None:
    json_route(
        router,
        paths,
        model,
        lambda body: handler(frontend.current(getattr(body, "model", None)), body),
        changes_nothing=True,
    )


def store_router(store: ResponseService) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise unsupported("stream", "the events of a stored response")
        return Response((await find(store, response_id)).response, media_type=_JSON)

    @router.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        store.delete((await find(store, response_id)).turn.key)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.post("/v1/responses/{response_id}/cancel")
    async def cancel(response_id: str) -> Response:
        raise RequestError("No response runs in the background here. Close a request's connection to cancel it.")

    @router.post("/v1/responses/compact")
    async def compact() -> Response:
        raise RequestError("Baton does not compact conversations; have the model summarize one instead.")

    @router.get("/v1/responses/{response_id}/input_items")
    async def list_input(
        response_id: str,
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        return json_response(input_items((await find(store, response_id)).turn, after, limit, order))

    return router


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
            return stream_response(_late_body(reply), _JSON, keep_alive=b" ")
        if isinstance(encoded := encode(await reply.whole()), bytes):
            return Response(encoded, media_type=_JSON)
        return stream_response(_in_parts(encoded), _JSON)

    async def answer(request: Request) -> Response:
        note_headers(request.headers)
        return await unless_disconnected(request, respond(await read_json(request)))

    return answer


async def _in_parts(parts: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    async for part in paced(parts):
        yield PartialChunk(part)


async def _server_sent_events(reply: Reply) -> AsyncGenerator[bytes, None]:
    head = _named_head if reply.names_events else lambda event: b"data: "
    try:
        async with aclosing(reply.events()) as events:
            async for event in events:
                if isinstance(encoded := encode(event), bytes):
                    yield b"%b%b\n\n" % (head(event), _escape_done(encoded))
                    continue
                yield PartialChunk(head(event))
                async for part in paced(encoded):
                    yield PartialChunk(_escape_done(part))
                yield b"\n\n"
    except Exception as error:
        for event in reply.error_events(_late_error(error, reply)):
            yield b"%b%b\n\n" % (head(event), _escape_done(msgspec.json.encode(event)))
    if not reply.names_events:
        yield b"data: [DONE]\n\n"


def _named_head(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: ".encode()


def _escape_done(data: bytes) -> bytes:
    """Escapes the end marker. Routers end a stream at any chunk that holds it, even inside generated text."""
    return data.replace(b"[DONE]", rb"\u005bDONE]")


async def _late_body(reply: Reply) -> AsyncGenerator[bytes, None]:
    try:
        body = await reply.whole()
    except Exception as error:
        body = reply.error_body(_late_error(error, reply))
    encoded = encode(body)
    async for part in paced((encoded,) if isinstance(encoded, bytes) else encoded):
        yield PartialChunk(part)


def _late_error(error: Exception, reply: Reply) -> RequestError:
    """Converts, and logs if unexpected, an error that comes after the status line has been sent."""
    if not isinstance(error, RequestError):
        logger.error(
            "The reply to rid=%s failed after its headers were sent", quoted(reply.jobs[0].rid), exc_info=error
        )
    return as_request_error(error)
