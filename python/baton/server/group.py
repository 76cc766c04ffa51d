"""The front-end processes that share a server's port (--tokenizer-worker-num), and the calls between them.

Each takes its own connections, and answers whatever runs the model by itself. The first starts the others, and ends
them. It keeps what there must be one of, such as metrics and stored responses, and the others pass it the routes that
need those. A server with one front end has a group of one, in which every call to the others is to nobody.
"""

import asyncio
import mmap
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw, Struct

from baton.engine.launch import describe_exit
from baton.engine.rank_group import RankHeartbeat
from baton.engine.rank_messages import Ping
from baton.utils.rpc import Duplex, decoder, encode, encode_frame, send_at_once

T = TypeVar("T")

_COUNT_BYTES = 8
_PATIENCE_S = 1.0  # with a front end that is stalled; it still handles everything later, in order
_SILENT_S = 60.0
_STOP_S = 5.0


class Member(Struct, frozen=True):
    """What a front end other than the first is told on its standard input."""

    number: int
    size: int
    channel: int  # these three are file descriptors
    counts: int
    engine: int | None
    settings: Raw


class _Call(Struct, frozen=True, array_like=True):
    """A request between front ends, under the name of its type."""

    kind: str
    request: Raw
    is_for_all: bool = False  # the first passes it on

    @classmethod
    def of(cls, request: Struct, is_for_all: bool = False) -> "_Call":
        return cls(type(request).__name__, Raw(encode(request)), is_for_all)


class _Link:
    """The first front end's connection to another, or that one's to the first."""

    def __init__(self, connection: Duplex) -> None:
        self.connection = connection

    def call(self, request: Struct, answer: type[T], /) -> asyncio.Future[T]:
        return self.connection.call(_Call.of(request), answer)


class FrontEndGroup:
    """One front end's place among those of its server."""

    def __init__(self, number: int = 0, size: int = 1, counts: int = -1) -> None:
        """`counts` is the file that all have mapped, or -1 if there is none."""
        self.number, self.size = number, size
        # For each front end, its samples that wait. Each writes only its own.
        self.waiting = memoryview(mmap.mmap(counts, _COUNT_BYTES * size)).cast("q")
        self._gathered: list[tuple[Callable[[], Struct], type[Any], Callable[[Any], None]]] = []
        self.failure: asyncio.Future[str] | None = None  # of another, in the first
        self._links: list[_Link] = []
        self._handlers: dict[str, tuple[type[Struct], Callable[[Any], object]]] = {}
        self.handle(Ping, lambda ping: True)

    @property
    def is_first(self) -> bool:
        return self.number == 0

    def handle(self, kind: type[Any], handler: Callable[[Any], object]) -> None:
        """Has a kind of request answered by a function, which may be asynchronous."""
        self._handlers[kind.__name__] = kind, handler

    def ask_others(self, request: Struct, answer: type[T]) -> list[asyncio.Future[T]]:
        assert self.is_first
        return [link.call(request, answer) for link in self._links]

    async def poll_others(self, request: Struct, answer: type[T]) -> list[T]:
        """Asks the other front ends, and returns the answers of those that are not stalled."""
        asked = self.ask_others(request, answer)
        return [each.result() for each in (await asyncio.wait(asked, timeout=_PATIENCE_S))[0]] if asked else []

    def ask_first(self, request: Struct, answer: type[T]) -> asyncio.Future[T]:
        return self._links[0].call(request, answer)

    def tell_first(self, request: Struct) -> None:
        self._links[0].connection.tell(_Call.of(request))

    def announce(self, request: Struct) -> None:
        """Tells all the others, from any front end."""
        for link in self._links:
            link.connection.tell(_Call.of(request, is_for_all=not self.is_first))

    async def settle(self) -> None:
        """Returns once the first has handled all that the others have sent, and they all that it has announced."""
        await self.poll_others(Ping(), bool)

    def gather(self, request: Callable[[], Struct], answer: type[T], add: Callable[[T], None]) -> None:
        """Says how `gather_counts` asks the others for one kind of count, and what it does with each answer."""
        self._gathered.append((request, answer, add))

    async def gather_counts(self) -> None:
        """Adds what the others have counted to the first's metrics."""
        if not self._links:
            return
        answers = []
        for request, kind, add in self._gathered:
            for answer in self.ask_others(request(), kind):
                answer.add_done_callback(partial(_call_with_result, add))
                answers.append(answer)
        if answers:
            await asyncio.wait(answers, timeout=_PATIENCE_S)

    async def connect(self, channel: socket.socket) -> asyncio.Task[None]:
        """Serves another front end's calls. The task ends when that has gone."""
        reader, writer = await asyncio.open_unix_connection(sock=channel)
        send_at_once(writer)
        self._links.append(link := _Link(Duplex(reader, writer)))
        return asyncio.create_task(link.connection.serve(_Call, lambda call: self._answer(link, call)))

    def _answer(self, caller: _Link, call: _Call) -> object:
        for link in self._links if call.is_for_all else ():
            if link is not caller:
                link.connection.tell(_Call(call.kind, call.request))
        if call.kind not in self._handlers:  # it is announced to one that is still starting
            return None
        kind, handler = self._handlers[call.kind]
        answer = handler(decoder(kind).decode(call.request))
        return asyncio.ensure_future(answer) if isinstance(answer, Awaitable) else answer

    @classmethod
    @asynccontextmanager
    async def start(
        cls, size: int, module: str, settings: object, engines: Sequence[socket.socket] = ()
    ) -> AsyncIterator["FrontEndGroup"]:
        """Makes this process the first of `size`. The others run `module`, each with one of `engines` if it has any."""
        if size == 1:
            yield cls()
            return
        async with AsyncExitStack() as stack:
            counts = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            counts.truncate(_COUNT_BYTES * size)
            group, processes = cls(0, size, counts.fileno()), list[asyncio.subprocess.Process]()
            group.failure = asyncio.get_running_loop().create_future()
            stack.push_async_callback(group._stop, processes)
            for number in range(1, size):
                ours, theirs = socket.socketpair()
                engine = engines[number].fileno() if engines else None
                member = Member(number, size, theirs.fileno(), counts.fileno(), engine, Raw(encode(settings)))
                with theirs:
                    processes.append(await _spawn(module, member))
                if engines:
                    engines[number].close()
                watching = group._watch(number, processes[-1], await group.connect(ours))
                stack.callback(asyncio.create_task(watching).cancel)
            yield group

    async def _watch(self, number: int, process: asyncio.subprocess.Process, serving: asyncio.Task[None]) -> None:
        def fail(why: str) -> None:
            if self.failure is not None and not self.failure.done():
                self.failure.set_result(why)

        heartbeat = RankHeartbeat([self._links[number - 1]], _SILENT_S)
        silence = f"Front end {number} has been silent for {_SILENT_S:g} s."
        beating = asyncio.create_task(heartbeat.watch(lambda: True, lambda: fail(silence)))
        try:
            await serving
            fail(describe_exit(f"Front end {number}", await process.wait()))
        except Exception as error:
            fail(f"A call from front end {number} has failed: {error!r}.")
            raise
        finally:
            beating.cancel()

    async def _stop(self, processes: Sequence[asyncio.subprocess.Process]) -> None:
        """Stops the other front ends. Each fails its open requests once its channel closes, or else is killed."""
        for link in self._links:
            link.connection.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(process.wait() for process in processes)), _STOP_S)
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _call_with_result(take: Callable[[T], None], done: asyncio.Future[T]) -> None:
    take(done.result())


async def _spawn(module: str, member: Member) -> asyncio.subprocess.Process:
    """Starts another front end. Its settings go by stdin, since other users could read keys on a command line."""
    descriptors = [each for each in (member.channel, member.counts, member.engine) if each is not None]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", module, stdin=asyncio.subprocess.PIPE, start_new_session=True, pass_fds=descriptors
    )
    assert process.stdin is not None
    process.stdin.write(encode_frame(member))
    return process
