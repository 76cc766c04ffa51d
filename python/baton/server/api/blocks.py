"""A reply as a sequence of blocks of reasoning, text and tool calls, as `/v1/responses` and `/v1/messages` give it."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from pydantic_core import from_json

from baton.core.messages import Finish, FinishReason
from baton.parsers.parts import Kind, Part
from baton.parsers.reply import Syntax
from baton.server.api.chat import ChatParser
from baton.server.api.chat_request import ChatRequest
from baton.server.api.parsing import Json
from baton.server.api.reply import Reply
from baton.server.frontend import Frontend
from baton.server.types import Job
from baton.utils.tasks import paced


@dataclass(slots=True)
class Block:
    """A run of reasoning or of text, or one call."""

    position: int  # in the reply
    first: Part
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return self.first.kind

    @property
    def name(self) -> str:
        return self.first.name or ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """The one sample of a chat, in blocks. Each ends before the next begins, in a stream and in a whole reply alike."""

    names_events = True

    def __init__(self, frontend: Frontend, chat: ChatRequest, jobs: list[Job], syntax: Syntax) -> None:
        super().__init__(frontend, jobs)
        (self.sample,) = self.samples
        self.parser = ChatParser(chat, syntax, frontend.tokenizer, self.sample)
        self.has_flawed_call = False
        self._block: Block | None = None
        self._has_answer = False

    def before_tokens(self) -> list[Json]:
        """The events with which a stream begins at once."""
        return []

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block, is_whole: bool) -> list[Json]: ...

    @abstractmethod
    def ended(self, finish: Finish) -> list[Json]: ...

    async def events(self) -> AsyncGenerator[Json, None]:
        for event in self.before_tokens():
            yield event
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                self.record(delta)
                for event in self._events_of(self.parser.feed(delta.text)):
                    yield event

    async def prepare_body(self) -> None:
        """Goes through the events, since the body is what they add up to."""
        async for _ in paced(self._events_of(await self.parser.parse_whole())):
            pass

    def _events_of(self, parts: list[Part]) -> Iterator[Json]:
        for part in parts:
            block = self._block
            if block is None or part.kind is not block.first.kind or part.index != block.first.index:
                yield from self._close(is_cut_off=False)
                yield from self.opened(block := self._open(part))
            if part.text:
                block.pieces.append(part.text)
                yield from self.added(block, part.text)
        if (finish := self.sample.finish) is None:
            return
        has_stopped = finish.reason is FinishReason.STOP
        if has_stopped and not self._has_answer:  # an agent would otherwise ask again, for ever
            yield from self._close(is_cut_off=False)
            yield from self.opened(self._open(Part(Kind.CONTENT, "")))
        yield from self._close(is_cut_off=not has_stopped)
        yield from self.ended(finish)

    def _open(self, part: Part) -> Block:
        position = 0 if self._block is None else self._block.position + 1
        self._block = Block(position, part, self.parser.call_id(part) if part.kind is Kind.CALL else "")
        self._has_answer |= part.kind is not Kind.REASONING
        return self._block

    def _close(self, is_cut_off: bool) -> list[Json]:
        if (block := self._block) is None:
            return []
        is_flawed = block.kind is Kind.CALL and (self.parser.is_flawed(block.first) or not _is_readable(block.text))
        self.has_flawed_call |= is_flawed
        return self.closed(block, not (is_cut_off or is_flawed))


def _is_readable(arguments: str) -> bool:
    """Whether the SDKs' parser takes this JSON. It takes no lone surrogate, and only so many levels."""
    try:
        from_json(arguments)
    except ValueError:
        return False
    return True
