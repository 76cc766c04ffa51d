"""Checks grammars off the event loop, in processes that start when they are needed."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from baton.server.grammars import compiler
from baton.server.grammars.compiler import CompilerSetup, Task, Verdict, excess_length
from baton.server.subprocess_pool import LimitExceeded, SubprocessPool
from baton.utils.errors import RequestError

COMPILE_LIMIT_S = 2.0
_CACHED_VERDICTS = 256
_CACHED_CHARACTERS = 1 << 24


@dataclass
class _Trial:
    """A check of one grammar that is in progress."""

    verdict: asyncio.Task[Verdict]
    requests: int = 0  # that wait for it


class GrammarChecker:
    """The front end's pool of processes that compile grammars, with a cache of their verdicts."""

    def __init__(self, setup: CompilerSetup) -> None:
        self._children = SubprocessPool(compiler.__name__, setup, Verdict, "checks grammars")
        self._trials: dict[bytes, _Trial] = {}
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()
        self._limit_messages = {
            LimitExceeded.TIME: f"compiling it takes more than {setup.limit_s:g} s",
            LimitExceeded.MEMORY: compiler.TOO_DEEP,
        }

    async def check(self, source: str, param: str) -> None:
        await self._ask(Task("check", source), param)

    async def adapt(self, source: str, param: str) -> str:
        """The checked source, with its schemas in the terms that llguidance enforces."""
        return await self._ask(Task("adapt", source), param)

    async def lark_from_gbnf(self, gbnf: str, param: str) -> str:
        return await self._ask(Task("translate", gbnf), param)

    def close(self) -> None:
        self._children.close()

    async def _ask(self, task: Task, param: str) -> str:
        verdict = excess_length(task.text) or await self._verdict(task)
        if verdict.error:
            raise RequestError(f"{param} cannot be enforced: {verdict.error}", param=param, code="invalid_grammar")
        return verdict.text

    async def _verdict(self, task: Task) -> Verdict:
        """Requests for one grammar share its trial, which is dropped when the last of them leaves."""
        key = hashlib.sha256(f"{task.action} {task.text}".encode()).digest()
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        if key not in self._trials:
            self._trials[key] = _Trial(asyncio.create_task(self._try(key, task)))
        trial = self._trials[key]
        trial.requests += 1
        try:
            return await asyncio.shield(trial.verdict)
        finally:
            trial.requests -= 1
            if not trial.requests:
                del self._trials[key]
                trial.verdict.cancel()

    async def _try(self, key: bytes, task: Task) -> Verdict:
        answer = await self._children.ask(task)
        verdict = Verdict(self._limit_messages[answer]) if isinstance(answer, LimitExceeded) else answer
        self._verdicts[key] = verdict
        characters = sum(len(each.text) for each in self._verdicts.values())
        while len(self._verdicts) > _CACHED_VERDICTS or characters > _CACHED_CHARACTERS:
            characters -= len(self._verdicts.popitem(last=False)[1].text)
        return verdict
