"""Every process and socket of a worker, also those that only several ranks or a grammar bring."""

import asyncio
import contextlib
import random
import socket
import struct
import tempfile
from pathlib import Path

import aiohttp
import pytest

from baton.server import relay
from support.oracle import random_prompt
from support.servers import Gateway, events, greedy, wait_until

pytestmark = pytest.mark.stage("integration")

NOISE = random.Random(0).randbytes(4096)
JUNK = [NOISE, b"\0", *(struct.pack(order, size) + NOISE for order in (">I", "<Q") for size in (5000, 2**32 - 1))]


def spell(worker, word):
    """Needs the process that checks grammars."""
    return worker.generate({"text": "x", "sampling_params": {"regex": word}})["text"]


def awaited(decode):
    queues = decode.load()["disaggregation"]
    return queues["decode_prealloc_queue_reqs"] + queues["decode_transfer_queue_reqs"]


@pytest.mark.parametrize("child", ["engine", "rank"])
def test_a_prefill_worker_ends_with_any_child_and_decode_finishes_its_work(scene, child):
    prefill, decode = scene.start(
        scene.worker("prefill", chunked_prefill_size=2, max_total_tokens=8192),
        scene.worker("decode", max_total_tokens=8192),
    )
    requests = [scene.same_later(decode, random_prompt(2000, room), **prefill.address(room)) for room in range(3)]
    wait_until(lambda: awaited(decode) == 3 and prefill.computed_tokens() > 0)
    with prefill.stream(greedy(random_prompt(2001), 4)) as own:
        (prefill.engine() if child == "engine" else prefill.ranks()[0]).kill()
        assert "error" in list(events(own))[-1]
    assert prefill.process.wait(5) == 1 and not prefill.family()
    assert not any("handoff" in request.result(60) for request in requests) and decode.fallbacks() == 3
    decode.assert_clean()


def test_the_grammar_checker_is_replaced_and_no_stream_notices(scene):
    worker = scene.workers("null", max_total_tokens=4096)
    others = set(worker.family())
    assert spell(worker, "one") == "one"
    (checker,) = set(worker.family()) - others
    stream = scene.same_later(worker, random_prompt(9), 2000)
    wait_until(lambda: worker.load()["num_running_reqs"])
    checker.kill()
    wait_until(lambda: checker not in worker.family() and checker.num_threads() == 1)  # or it cannot be reaped yet
    assert spell(worker, "two") == "two" and worker.health() == 200
    stream.result()


def test_no_rank_checker_or_shared_memory_outlives_a_killed_parent(scene):
    with tempfile.TemporaryDirectory() as folder, scene.worker("prefill", tp=2, env={"TMPDIR": folder}) as worker:
        assert spell(worker.ready(), "one") == "one" and len(worker.family()) == 6
        stream = scene.background(worker.post, "/generate", greedy([1], 2000))
        wait_until(lambda: worker.load()["num_running_reqs"])
        files = {each.path for process in worker.family() for each in (*process.memory_maps(), *process.open_files())}
        worker.process.kill()
        wait_until(lambda: not worker.family(), 5)
        assert stream.exception(5) and not list(Path(folder).glob("baton*"))
        assert not [path for path in files if path.startswith("/dev/shm/") and Path(path).exists()]
        scene.same(worker.start().ready(), random_prompt(9))


def socket_files(server):
    bound = {each.laddr for process in server.family() for each in process.net_connections("unix")}
    return {path for path in bound if path and Path(path).is_socket()}


def send_junk(family, address):
    for frame in JUNK:
        with socket.socket(family) as connection, contextlib.suppress(OSError):
            connection.settimeout(0.2)  # it need not hang up, as long as it goes on serving
            connection.connect(address)
            connection.sendall(frame)
            with contextlib.suppress(OSError):  # the server may have hung up already
                connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass


async def send_junk_as_a_gateway(worker):
    async with aiohttp.ClientSession() as session:
        for frame in (*JUNK, "text"):
            async with asyncio.timeout(10), session.ws_connect(worker.url + relay.ROUTE) as link:
                await (link.send_str if isinstance(frame, str) else link.send_bytes)(frame)
                async for _ in link:  # until the worker hangs up
                    pass


def test_junk_on_any_socket_of_several_ranks_or_the_gateway_stops_nothing(scene):
    prefill, decode = scene.start(scene.worker("prefill", pp=2), scene.worker("decode", tp=2))
    gateway = scene.start(Gateway([prefill], [decode]))
    assert "handoff" in scene.same(gateway, random_prompt(30))
    for server in (prefill, decode, gateway):
        for host, port in server.listeners():
            assert host == "127.0.0.1"
            send_junk(socket.AF_INET, (host, port))
        for path in socket_files(server):
            assert Path(path).parent.stat().st_mode & 0o077 == 0, "another user could connect"
            send_junk(socket.AF_UNIX, path)
    for worker in (prefill, decode):
        asyncio.run(send_junk_as_a_gateway(worker))
    assert "handoff" in scene.same(gateway, random_prompt(31))
    assert decode.fallbacks() == 0 and decode.log.count("Reading from prefill worker") == 1
