"""Renders chats off the event loop, one at a time, in a process that starts with the first of them."""

import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from baton.errors import RequestError
from baton.server.grammars.compiler import receive, send
from baton.server.text import sandbox
from baton.server.text.files import TextFiles
from baton.server.text.sandbox import Chat, Rendering, Setup

RENDER_LIMIT_S = 2.0


class ChatRenderer:
    def __init__(self, files: TextFiles, limit_s: float = RENDER_LIMIT_S) -> None:
        self._setup = Setup(TextFiles("", files.special_tokens, files.chat_templates), limit_s)
        self._thread = ThreadPoolExecutor(1, "baton-templates")
        self._process: subprocess.Popen[bytes] | None = None

    async def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """As `ChatTemplate.render`."""
        chat = Chat(msgspec.json.encode({"messages": messages, **options}))
        rendering = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, chat)
        if rendering.error:
            raise RequestError(rendering.error, param=rendering.param)
        return rendering.prompt

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _run(self, chat: Chat) -> Rendering:
        with suppress(BrokenPipeError):
            process = self._live_process()
            assert process.stdin is not None and process.stdout is not None
            send(process.stdin, chat)
            if (rendering := receive(process.stdout, Rendering)) is not None:
                return rendering
        match -self._end_process():
            case signal.SIGPROF:
                return Rendering(error=f"The chat template takes more than {self._setup.limit_s:g} s for this chat.")
            case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                return Rendering(error="The chat template needs too much memory for this chat.")
        raise RequestError("The process that renders chats has failed; try again.", status=503)

    def _live_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            # A session of its own spares it the Ctrl-C that only drains the server.
            command = sys.executable, "-m", sandbox.__name__
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            assert self._process.stdin is not None
            send(self._process.stdin, self._setup)
        return self._process

    def _end_process(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode
