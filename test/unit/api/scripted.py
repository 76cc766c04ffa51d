"""A front end that says what a test tells it to, and a real server around the model's routes."""

import asyncio
import contextlib
import json
import socket
import struct
import threading
import time
from types import SimpleNamespace

import requests
import uvicorn
from fastapi import FastAPI

from baton.config.response_store import ResponseStoreArgs
from baton.core.messages import Finish, FinishReason, Hit, PromptReport, Source
from baton.core.tokens import packed as packed_ids
from baton.server.api.http import install_error_handlers
from baton.server.api.routes import model_router, store_router
from baton.server.group import FrontEndGroup
from baton.server.response_store import ResponseService
from baton.server.types import Delta, ModelCard
from baton.utils.errors import RequestError
from support.logprobs import Logprob, packed

BOS, EOS = 256, 257
CONTEXT_LENGTH = 200
STORING = ResponseStoreArgs()
HANG = object()  # in a script: produce nothing until closed

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
MINIMAL = {
    GENERATE: {"text": "hi"},
    COMPLETIONS: {"prompt": "hi"},
    CHAT: {"messages": [{"role": "user", "content": "hi"}]},
}
ENCODE, EMBEDDINGS = "/encode", "/v1/embeddings"
MINIMAL_EMBEDDING = {ENCODE: {"text": "hi"}, EMBEDDINGS: {"input": "hi"}}


class ByteTokenizer:
    def token_bytes(self, token):
        return {BOS: b"<s>", EOS: b"</s>"}.get(token) or bytes([token])

    def is_special(self, token):
        return token >= BOS

    def token_text(self, token):
        return self.token_bytes(token).decode(errors="replace")

    def decode(self, ids, *, skip_special_tokens):
        kept = [token for token in ids if not (skip_special_tokens and self.is_special(token))]
        return b"".join(map(self.token_bytes, kept)).decode(errors="replace")


class RecordingTemplate:
    async def render(self, messages, **options):
        self.messages, self.options = messages, options
        return "".join(f"{message['role']}:{message['content']};" for message in messages)


class ScriptedFrontend:
    """Plays `script`: deltas, exceptions to raise, or HANG. With no script, sample i says "a" and then i."""

    default_bootstrap_port = 8998
    backend = SimpleNamespace(weight_version="default")

    def __init__(self):
        self.reset()

    def reset(self, sampling_defaults=None, embedding_size=None):
        defaults = sampling_defaults or {}
        self.card = ModelCard("tiny", "", "", "llama", (), 258, CONTEXT_LENGTH, (EOS,), defaults, embedding_size)
        self.tokenizer = ByteTokenizer()
        self.renderer = RecordingTemplate()
        self.script = None
        self.is_prefill_worker = False
        self.jobs = None
        self.started, self.closed = threading.Event(), threading.Event()

    async def encode(self, prompt, *, add_special_tokens=True):
        return packed_ids([BOS] * add_special_tokens + list(prompt.encode()) if isinstance(prompt, str) else prompt)

    def current(self, model=None):
        return self

    def check_room(self):
        pass

    async def admit(self, jobs, is_bounded):
        if any(len(job.prompt) + job.params.max_new_tokens > CONTEXT_LENGTH for job in jobs):
            raise RequestError("Too long.", code="context_length_exceeded")

    def only_prefills(self, jobs):
        return self.is_prefill_worker

    async def generate(self, jobs):
        self.jobs = jobs
        closed = self.closed
        self.started.set()
        try:
            for step in self.script or interleaved(jobs):
                if step is HANG:
                    await asyncio.Event().wait()
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            closed.set()


def delta(text="", *, index=0, tokens=None, logprobs=(), finish=None, report=None):
    return Delta(index, text, tuple(text.encode() if tokens is None else tokens), packed(logprobs), finish, report)


def embedded(values, index=0):
    vector = struct.pack(f"<{len(values)}f", *values)
    return Delta(index, "", (), b"", Finish(FinishReason.LENGTH), PromptReport((Hit(Source.DEVICE, 1),)), vector)


def interleaved(jobs):
    samples = list(enumerate(job for job in jobs for _ in range(job.n)))
    for i, job in samples:
        yield delta(
            "a", index=i, logprobs=logprobs_for(job), report=PromptReport((Hit(Source.DEVICE, 1),), queue_s=0.25)
        )
    for i, job in reversed(samples):
        yield delta(str(i), index=i, logprobs=logprobs_for(job), finish=Finish(FinishReason.LENGTH))


def logprobs_for(job):
    count = job.params.top_logprobs
    return [] if count is None else [Logprob(-0.5, tuple((ord("x") + k, -1.0 - k) for k in range(count)))]


def _body(path, fields):
    return (MINIMAL | MINIMAL_EMBEDDING)[path] | (fields or {})


class Server:
    def __init__(self, frontend, port):
        self.frontend = frontend
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def post(self, path, fields=None, **options):
        """Posts the route's smallest valid request, with `fields` on top."""
        return requests.post(self.url + path, json=_body(path, fields), timeout=10, **options)

    def jobs(self, path, fields=None):
        response = self.post(path, fields)
        assert response.status_code == 200, response.text
        return self.frontend.jobs

    def events(self, path, fields=None):
        response = self.post(path, (fields or {}) | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream")
        *frames, last = filter(None, response.content.split(b"\n"))
        assert last == b"data: [DONE]"
        return [json.loads(frame.removeprefix(b"data: ")) for frame in frames]

    def refusal(self, path, fields):
        response = self.post(path, fields)
        assert response.status_code == 400, response.text
        assert not self.frontend.started.is_set()
        return response.json()["error"]

    def connect(self, path, fields):
        """Sends a request on a bare socket, which a test can read at its own pace and close at any moment."""
        body = json.dumps(_body(path, fields)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=5)
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection


@contextlib.contextmanager
def serving(frontend, *routers, storing=STORING):
    app = FastAPI()
    install_error_handlers(app)
    store = ResponseService(FrontEndGroup(), storing)
    for router in (model_router(frontend, store), store_router(store), *routers):
        app.include_router(router)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield Server(frontend, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
