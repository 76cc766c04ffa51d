"""A server that says what a test tells it to, and a clock that moves only when everything waits."""

import asyncio
import contextlib
import json
import selectors
import threading

import aiohttp
from aiohttp import web

from baton.bench_serving.client import StreamingClient

BREAK = object()  # in a script, drops the connection


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def token(text="a", finish_reason=None):
    return event({"choices": [{"text": text, "finish_reason": finish_reason}]})


def usage(output_tokens, input_tokens=10, cached_tokens=0):
    counts = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return event({"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}})


def whole(*waits_s):
    """A reply with a token after each wait."""
    steps = [step for wait_s in waits_s for step in (wait_s, token())]
    return [*steps, token("", "length"), usage(len(waits_s)), b"data: [DONE]\n\n"]


class Scripted:
    """`script` takes a request's body and gives a response, or steps: bytes to write, seconds to wait, or BREAK."""

    def __init__(self, script):
        self.script = script
        self.requests = []  # of (path, Authorization header, body)

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else None
        self.requests.append((request.path, request.headers.get("Authorization"), body))
        if body is None:
            return web.json_response({"data": [{"id": "scripted"}]})
        if isinstance(steps := self.script(body), web.Response):
            return steps
        response = web.StreamResponse()
        await response.prepare(request)
        for step in steps:
            if step is BREAK:
                request.transport.close()
            else:
                await (response.write(step) if isinstance(step, bytes) else asyncio.sleep(step))
        return response

    @property
    def bodies(self):
        return [body for _, _, body in self.requests if body]

    def _runner(self):
        return web.ServerRunner(web.Server(self._handle, handler_cancellation=True))

    def in_virtual_time(self, work, **client_options):
        """Runs `work(client)`. A Unix socket delivers at once, so every time is exactly what the script says."""

        async def run():
            runner, path = self._runner(), f"\0baton-scripted-{id(self)}-{threading.get_native_id()}"
            await runner.setup()
            try:
                await web.UnixSite(runner, path).start()
                connector, timeout = aiohttp.UnixConnector(path, force_close=True, limit=0), aiohttp.ClientTimeout()
                async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                    return await work(StreamingClient(session, "http://127.0.0.1", "scripted", **client_options))
            finally:
                await runner.cleanup()

        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            return runner.run(run())

    @contextlib.contextmanager
    def listening(self):
        """Yields its URL."""

        async def start():
            runner = self._runner()
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        with contextlib.closing(asyncio.new_event_loop()) as loop:
            runner, thread = loop.run_until_complete(start()), threading.Thread(target=loop.run_forever)
            thread.start()
            try:
                yield f"http://127.0.0.1:{runner.addresses[0][1]}"
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.run_until_complete(runner.cleanup())


class _SkippingSelector(selectors.DefaultSelector):
    now_s = 1000.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            assert timeout is not None, "everything waits for ever"
            self.now_s += timeout
        return ready


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now_s
