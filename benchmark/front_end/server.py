"""A worker whose model costs nothing, or a bare ASGI app that is paced alike. Run as a module, by `runs`."""

import argparse
import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec
from starlette.types import Receive, Scope, Send

from baton.core.messages import (
    Abort,
    Finish,
    FinishReason,
    Load,
    Output,
    Prefill,
    PromptReport,
    SamplingParams,
    Sink,
    Submit,
    Weights,
)
from baton.core.tokens import packed
from baton.server.frontend import Frontend, FrontendOptions
from baton.server.group import FrontEndGroup
from baton.server.local import LocalWorker
from baton.server.node import worker_app
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.serve import Service, run_main, run_other_front_end, serve
from baton.server.text.files import TextFiles
from baton.server.types import ModelCard
from baton.utils.auth import Keys
from baton.utils.modes import Mode
from baton.utils.tasks import spawn
from benchmark.common.vocabulary import BYTE_PIECES, byte_tokenizer
from benchmark.front_end.client import KEY, REPLY_WORD

_PIECES = [*BYTE_PIECES, "Ġt", "Ġth", "Ġthe"]
_TOKENS = (_PIECES.index(REPLY_WORD),)
_POLL_S, _LAST_TO_SEE_S = 0.02, 0.5
_END = "<|end|>"
_TEMPLATE = "{% for message in messages %}{{ message.role }}:{{ message.content }}{{ eos_token }}{% endfor %}assistant:"
_CARD = ModelCard("free", "free", "free", "llama", (), len(_PIECES) + 1, 2**20, (), {})
_EVENT = (
    b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":1800000000,"model":"free","choices":'
    b'[{"index":0,"delta":{"content":"%b"},"logprobs":null,"finish_reason":null,"matched_stop":null}],"usage":null}\n\n'
) % (b"0" * 32, REPLY_WORD.encode())


class FreeEngine:
    """A scripted engine. Once all streams are open, each step gives every one a token, at a fixed rate."""

    refusal = None
    is_healthy = True
    is_frozen = is_paused = is_updating = False
    weights = Weights()
    weight_version = weights.version
    load = Load(total_tokens=2**24)
    loads = (load,)

    def __init__(self, streams: int, tokens_per_s: float, group: FrontEndGroup) -> None:
        self.on_state_change: set[object] = set()
        self.on_cache_events: list[object] = []
        self._streams = streams
        self._step_s = streams / tokens_per_s
        self._sinks: dict[int, Sink] = {}
        self._group = group

    @property
    def is_busy(self) -> bool:
        return bool(self._sinks)

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        assert isinstance(request, Submit)
        if request.params.max_new_tokens == 1:  # the warm-up
            spawn(self._generate({request.id: sink}, 1))
            return
        self._sinks[request.id] = sink
        if len(self._sinks) == 1:
            spawn(self._generate_when_all_are_open(request.params.max_new_tokens))

    def abort(self, abort: Abort) -> None:
        if (sink := self._sinks.pop(abort.id, None)) is not None:
            sink(Output(abort.id, 0, finish=Finish(abort.reason)))

    def drain(self) -> None:
        """Does nothing, as there are no peers to tell."""

    async def flush_cache(self) -> bool:
        return True

    async def _generate_when_all_are_open(self, steps: int) -> None:
        """Each front end has an engine of its own. Their count of waiting samples falls again once any has begun."""
        while max(len(self._sinks), sum(self._group.waiting)) < self._streams:
            await asyncio.sleep(_POLL_S)
        await asyncio.sleep(_LAST_TO_SEE_S)
        await self._generate(self._sinks, steps)

    async def _generate(self, sinks: dict[int, Sink], steps: int) -> None:
        due_s = time.monotonic()
        for step in range(steps):
            await asyncio.sleep(max(0.001, due_s - time.monotonic()))
            due_s += self._step_s
            finish = Finish(FinishReason.LENGTH) if step + 1 == steps else None
            report = None if step else PromptReport()
            for id, sink in list(sinks.items()):
                sink(Output(id, 0, _TOKENS, finish=finish, report=report))
        sinks.clear()


async def _bare_app(engine: FreeEngine, scope: Scope, receive: Receive, send: Send) -> None:
    body = (message := await receive())["body"]
    while message["more_body"]:
        body += (message := await receive())["body"]
    tokens = msgspec.json.decode(body)["max_tokens"]
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    engine.open(Submit(id(outputs), packed(), SamplingParams(tokens)), outputs.put_nowait)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for _ in range(tokens):
        await outputs.get()
        await send({"type": "http.response.body", "body": _EVENT, "more_body": True})
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _text_files() -> TextFiles:
    merges = [("Ġ", "t"), ("Ġt", "h"), ("Ġth", "e")]
    return TextFiles(byte_tokenizer(_PIECES, _END, merges), {"eos_token": _END}, {"default": _TEMPLATE})


@dataclass(frozen=True)
class Script:
    """What the engine of each front end does."""

    streams: int
    tokens_per_s: float
    is_bare: bool


@asynccontextmanager
async def _start(script: Script, group: FrontEndGroup) -> AsyncIterator[Service]:
    engine = FreeEngine(script.streams, script.tokens_per_s, group)
    observer = Observer(Metrics(_CARD.served_model_name, Mode.UNIFIED, engine), ObserverOptions())
    with closing(Frontend(engine, _CARD, _text_files(), observer, FrontendOptions(group=group))) as frontend:
        worker = LocalWorker(frontend, cast(Any, engine), {}, {})
        app = partial(_bare_app, engine) if script.is_bare else worker_app(worker, Keys(KEY), "")
        yield Service(app, frontend, asyncio.Future())


@asynccontextmanager
async def _start_all(script: Script, front_ends: int) -> AsyncIterator[Service]:
    async with (
        FrontEndGroup.start(front_ends, "benchmark.front_end.server", script) as group,
        _start(script, group) as service,
    ):
        yield service


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--streams", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--bare", action="store_true")
    parser.add_argument("--front-ends", type=int, default=1)
    options = parser.parse_args()
    script, front_ends = Script(options.streams, options.rate, options.bare), options.front_ends
    run_main(lambda: serve("127.0.0.1", options.port, _start_all(script, front_ends), front_ends=front_ends))


if __name__ == "__main__":
    main() if sys.argv[1:] else run_other_front_end(Script, lambda script, group, _: _start(script, group))
