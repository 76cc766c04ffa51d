"""Checks grammars off the event loop, one at a time, in a process that starts with the first of them."""

import asyncio
import hashlib
import signal
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from baton.errors import RequestError
from baton.grammar import MAX_SOURCE_CHARACTERS
from baton.server.grammars import compiler
from baton.server.grammars.compiler import Setup, Task, Verdict

COMPILE_LIMIT_S = 2.0
_CACHED_VERDICTS = 256


class GrammarChecker:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._thread = ThreadPoolExecutor(1, "baton-grammars")
        self._process: subprocess.Popen[bytes] | None = None
        self._verdicts: OrderedDict[bytes, asyncio.Future[Verdict]] = OrderedDict()

    async def check(self, source: str, param: str) -> None:
        await self._ask(Task("check", source), param)

    async def lark_from_gbnf(self, gbnf: str, param: str) -> str:
        return (await self._ask(Task("translate", gbnf), param)).lark

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    async def _ask(self, task: Task, param: str) -> Verdict:
        if len(task.text) > MAX_SOURCE_CHARACTERS:
            verdict = Verdict(f"it is longer than {MAX_SOURCE_CHARACTERS} characters")
        else:
            verdict = await asyncio.shield(self._verdict(task))  # other requests may be waiting for it too
        if verdict.error:
            raise RequestError(f"{param} cannot be enforced: {verdict.error}", param=param, code="invalid_grammar")
        return verdict

    def _verdict(self, task: Task) -> asyncio.Future[Verdict]:
        key = hashlib.sha256(f"{task.action} {task.text}".encode()).digest()
        verdict = self._verdicts.pop(key, None)
        if verdict is None or (verdict.done() and verdict.exception()):
            verdict = asyncio.get_running_loop().run_in_executor(self._thread, self._run, task)
        self._verdicts[key] = verdict
        if len(self._verdicts) > _CACHED_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict

    def _run(self, task: Task) -> Verdict:
        with suppress(BrokenPipeError):
            process = self._live_process()
            assert process.stdin is not None and process.stdout is not None
            compiler.send(process.stdin, task)
            if (verdict := compiler.receive(process.stdout, Verdict)) is not None:
                return verdict
        match -self._end_process():
            case signal.SIGPROF:
                return Verdict(f"compiling it takes more than {self._setup.limit_s:g} s")
            case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                return Verdict("it is nested too deeply, or needs too much memory")
        raise RequestError("The process that checks grammars has failed; try again.", status=503)

    def _live_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            # A session of its own spares it the Ctrl-C that only drains the server.
            command = sys.executable, "-m", compiler.__name__
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            assert self._process.stdin is not None
            compiler.send(self._process.stdin, self._setup)
        return self._process

    def _end_process(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode
