"""Checks grammars off the event loop, one at a time, in a process that starts with the first of them."""

import asyncio
import hashlib
from collections import OrderedDict

from baton.errors import RequestError
from baton.grammar import MAX_SOURCE_CHARACTERS
from baton.server.confined import Confined, Excess
from baton.server.grammars import compiler
from baton.server.grammars.compiler import Setup, Task, Verdict

COMPILE_LIMIT_S = 2.0
_CACHED_VERDICTS = 256


class GrammarChecker:
    def __init__(self, setup: Setup) -> None:
        self._child = Confined(compiler.__name__, setup, Verdict, "checks grammars")
        self._verdicts: OrderedDict[bytes, asyncio.Future[Verdict | Excess]] = OrderedDict()
        self._excuses = {
            Excess.TIME: f"compiling it takes more than {setup.limit_s:g} s",
            Excess.MEMORY: "it is nested too deeply, or needs too much memory",
        }

    async def check(self, source: str, param: str) -> None:
        await self._ask(Task("check", source), param)

    async def lark_from_gbnf(self, gbnf: str, param: str) -> str:
        return (await self._ask(Task("translate", gbnf), param)).lark

    def close(self) -> None:
        self._child.close()

    async def _ask(self, task: Task, param: str) -> Verdict:
        if len(task.text) > MAX_SOURCE_CHARACTERS:
            verdict = Verdict(f"it is longer than {MAX_SOURCE_CHARACTERS} characters")
        else:
            answer = await asyncio.shield(self._verdict(task))  # other requests may be waiting for it too
            verdict = Verdict(self._excuses[answer]) if isinstance(answer, Excess) else answer
        if verdict.error:
            raise RequestError(f"{param} cannot be enforced: {verdict.error}", param=param, code="invalid_grammar")
        return verdict

    def _verdict(self, task: Task) -> asyncio.Future[Verdict | Excess]:
        key = hashlib.sha256(f"{task.action} {task.text}".encode()).digest()
        verdict = self._verdicts.pop(key, None)
        if verdict is None or (verdict.done() and verdict.exception()):
            verdict = self._child.ask(task)
        self._verdicts[key] = verdict
        if len(self._verdicts) > _CACHED_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict
