"""Connections, threads and staging buffers follow the peers in use, and no peer can keep what is shared."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.disaggregation import channel_cache
from baton.disaggregation.channel_cache import ChannelCache
from baton.disaggregation.rank_messages import Attach, CloseLink, Endpoint
from baton.disaggregation.transports import host_access, tcp, tcp_stream
from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.host_access import STAGING_BUFFERS, StagingPool
from baton.disaggregation.transports.tcp import TcpDescription, TcpTransport
from benchmark.links import count_connections, count_threads, open_ranks
from support.servers import wait_until
from unit.transports.conformance import FIRST_HALF, assert_holds_only, scattered
from unit.transports.peers import BLANK, HOST, SIZE_BYTES, StagedMemory, content, describe
from unit.transports.test_tcp import request

TIMEOUT_S = 60


def run(test):
    asyncio.run(asyncio.wait_for(test(), TIMEOUT_S))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def link(decode, prefill):
    for number, rank in enumerate(decode):
        assert (await rank.attach("link", [await peer.expose(str(number)) for peer in prefill])).outcome == "tcp"


async def assert_reads(rank, dp_rank):
    rank.blocks[FIRST_BLOCK + dp_rank] = 0
    assert (await rank.read("link", dp_rank)).error is None
    assert (rank.blocks[FIRST_BLOCK + dp_rank] == dp_rank + 1).all()


@pytest.mark.parametrize(("decode_ranks", "prefill_ranks"), [(2, 3), (6, 12)])
def test_connections_grow_with_the_pairs_in_use_and_threads_with_the_reads(decode_ranks, prefill_ranks):
    async def test():
        async with open_ranks(decode_ranks, prefill_ranks) as (decode, prefill):
            await link(decode, prefill)
            assert count_connections() == decode_ranks
            await asyncio.gather(*(assert_reads(decode[0], dp_rank) for dp_rank in (0, 1, 1, 2, 2)))
            await until(lambda: count_threads() == 0)
            assert count_connections() == decode_ranks + 2
            assert not any(rank.stagings for rank in prefill[3:])
            await assert_reads(decode[0], 1)
            assert count_connections() == decode_ranks + 2 and count_threads() <= 2

    run(test)


@pytest.mark.parametrize("ranks", [(1, 3 * STAGING_BUFFERS), (3 * STAGING_BUFFERS, 1)])
def test_staging_is_bounded_at_both_ends(ranks):
    async def test():
        async with open_ranks(*ranks) as (decode, prefill):
            await link(decode, prefill)
            await asyncio.gather(*(assert_reads(rank, dp_rank) for rank in decode for dp_rank in range(len(prefill))))
            assert all(1 <= len(rank.stagings) <= STAGING_BUFFERS for rank in (*decode, *prefill))

    run(test)


def test_reads_that_take_turns_share_one_buffer():
    async def test():
        async with open_ranks(1, 4) as ([rank], prefill):
            await link([rank], prefill)
            for dp_rank in range(4):
                await assert_reads(rank, dp_rank)
            assert len(rank.stagings) == 1

    run(test)


def test_idle_channels_close_and_reopen_and_a_busy_one_stays(monkeypatch):
    monkeypatch.setattr(channel_cache, "IDLE_TIMEOUT_S", 0.05)
    is_asked, may_answer = threading.Event(), threading.Event()

    async def test():
        async with open_ranks(1, 3) as ([rank], prefill):
            await link([rank], prefill)
            await asyncio.gather(*(assert_reads(rank, dp_rank) for dp_rank in range(3)))
            await until(lambda: count_connections() == count_threads() == 0)
            (staging,) = prefill[1].stagings
            download = staging.download
            staging.download = lambda copies: (is_asked.set(), may_answer.wait(TIMEOUT_S), download(copies))
            slow = asyncio.create_task(assert_reads(rank, 1))
            await until(is_asked.is_set)
            await assert_reads(rank, 2)
            await until(lambda: count_connections() == 1)
            may_answer.set()
            await slow

    run(test)


def test_a_rank_that_cannot_be_reached_fails_the_link_when_it_is_first_needed():
    async def test():
        async with open_ranks(1, 2) as ([rank], prefill):
            endpoints = [await peer.expose("link") for peer in prefill]
            await prefill[1].worker.close()
            refused = await rank.attach("other", endpoints[::-1])
            assert not (refused.succeeded or refused.is_mismatch) and "cannot connect" in refused.outcome
            assert (await rank.attach("link", endpoints)).succeeded
            result = await rank.read("link", 1)
            assert result.breaks_link and "cannot connect" in result.error

    run(test)


def test_a_peer_that_hangs_while_connecting_takes_one_thread_and_its_reads_end_with_the_link(monkeypatch):
    attempts, thaw, connect = [], threading.Event(), TcpTransport.connect

    def hang(*arguments):
        thaw.wait(TIMEOUT_S)
        attempts.append(connect(*arguments))
        return attempts[-1]

    async def test():
        async with open_ranks(1, 5) as ([rank], prefill):
            await link([rank], prefill)
            monkeypatch.setattr(TcpTransport, "connect", hang)
            reads = asyncio.gather(*(rank.read("link", dp_rank) for dp_rank in range(1, 5)))
            await assert_reads(rank, 0)
            await rank.worker.handle(CloseLink("link"))
            assert {result.error for result in await reads} == {"the peer is gone"}
            thaw.set()
            await until(lambda: attempts and attempts[0].wait_released())
            assert len(attempts) == 1 and not rank.blocks[FIRST_BLOCK + 1 :].any()

    run(test)


class FakeTransport:
    def __init__(self, name, works, keeps_idle_channels=False):
        self.name, self.works, self.keeps_idle_channels = name, works, keeps_idle_channels
        self.attempts = self.closes = 0

    def connect(self, host, description):
        self.attempts += 1
        if not self.works:
            raise TransportError("no route")
        return self

    def close(self):
        self.closes += 1


def test_reopening_skips_a_transport_that_has_failed_and_some_channels_are_kept(monkeypatch):
    monkeypatch.setattr(channel_cache, "IDLE_TIMEOUT_S", 0)
    kept, broken, plain = (
        FakeTransport("kept", True, True),
        FakeTransport("broken", False),
        FakeTransport("plain", True),
    )
    endpoints = (Endpoint(None, {"kept": b""}),), (Endpoint(None, {"broken": b"", "plain": b""}),)

    async def test():
        channels = ChannelCache(Attach("link", HOST, (), endpoints), [kept, broken, plain])
        assert await channels.open((0, 0)) == "kept"
        assert await channels.open((1, 0)) == "plain (not broken: no route)"
        await until(lambda: plain.closes)
        assert await channels.open((1, 0)) == "plain"
        assert (kept.closes, broken.attempts, plain.attempts) == (0, 1, 2)

    run(test)


class CountedMemory(StagedMemory):
    stagings = 0

    def staging(self):
        self.stagings += 1
        return super().staging()


def test_both_ends_of_a_rank_share_its_pool(monkeypatch):
    monkeypatch.setattr(host_access, "STAGING_BUFFERS", 1)
    memory = CountedMemory(content(0))
    with closing(TcpTransport(memory, TransportOptions(serve=True))) as transport:
        half = SIZE_BYTES // 2
        transport.connect(HOST, describe(transport)).read(np.array([[0, half, half]])).result(TIMEOUT_S)
    assert memory.stagings == 1 and np.array_equal(memory.values(half), content(0)[:half])


@pytest.fixture(params=["for a while", "for ever"])
def hold(request, monkeypatch):
    """However long the calls that hold the other buffers may wait, the last buffer serves the healthy peers."""
    if request.param == "for ever":
        monkeypatch.setattr(tcp_stream, "MAX_HOLD_US", 0)
    return request.param


def test_readers_that_freeze_hold_up_no_other_and_go_on_where_they_stopped(hold):
    values, memory = content(1), StagedMemory(np.full(SIZE_BYTES, BLANK, np.uint8))
    with ExitStack() as stack:
        server = stack.enter_context(closing(TcpTransport(StagedMemory(values), TransportOptions(serve=True))))
        reader = stack.enter_context(closing(TcpTransport(memory, TransportOptions(serve=False))))
        details, frozen = msgspec.msgpack.decode(describe(server), type=TcpDescription), []
        for _ in range(2 * STAGING_BUFFERS):
            frozen.append(stack.enter_context(socket.create_connection((HOST, details.port), TIMEOUT_S)))
            frozen[-1].sendall(details.token + request((5, SIZE_BYTES - 5), (0, 5)))
            assert tcp.receive_exactly(frozen[-1], len(tcp.WELCOME) + 2)[:-1] == tcp.WELCOME + tcp.GRANTED
        if hold == "for a while":
            wait_until(lambda: server._pool._free.qsize() == STAGING_BUFFERS, TIMEOUT_S)
        reader.connect(HOST, describe(server)).read(FIRST_HALF).result(TIMEOUT_S)
        assert_holds_only(memory, SimpleNamespace(content=values), FIRST_HALF)
        for connection in frozen:
            assert tcp.receive_exactly(connection, SIZE_BYTES - 1) == values[6:].tobytes() + values[:5].tobytes()


def test_senders_that_freeze_hold_up_no_other_and_go_on_where_they_stopped(hold):
    values, memory = content(1), StagedMemory(np.full(SIZE_BYTES, BLANK, np.uint8))
    pool = StagingPool(memory)
    *stalled, healthy = np.array_split(scattered(170, 100_000), 2 * STAGING_BUFFERS + 1)

    def start(copies):
        near, far = map(stack.enter_context, socket.socketpair())
        receive = tcp_stream.StagedStream(near, pool).receive
        thread = threading.Thread(target=receive, args=(copies[:, 1], copies[:, 2]), daemon=True)
        thread.start()
        data = b"".join(values[source : source + size] for source, _, size in copies)
        far.settimeout(TIMEOUT_S)
        far.sendall(data[:1001])
        return far, data[1001:], thread

    with ExitStack() as stack:
        senders = [start(copies) for copies in (*stalled, healthy)]
        for far, rest, thread in reversed(senders):
            far.sendall(rest)
            thread.join(TIMEOUT_S)
            assert not thread.is_alive()
    assert_holds_only(memory, SimpleNamespace(content=values), np.concatenate([*stalled, healthy]))
