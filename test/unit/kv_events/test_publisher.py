import asyncio
import logging
import random
import socket

import msgspec
import psutil
import pytest
import zmq
import zmq.asyncio

from baton.core.kv_cache.events import CacheCleared, PagesRemoved, PagesStored
from baton.core.messages import Source
from baton.core.tokens import packed
from baton.server import kv_events
from baton.utils.errors import StartupError
from support.kv_events import free_ports
from support.netns import private_network
from unit.kv_events.rig import PAGE, Rig, read_replay

LARGE = PagesStored(Source.DEVICE, [1], None, packed(range(70_000, 90_000)), "")  # 100 kB on the wire


def test_each_dp_rank_publishes_and_replays_its_own_numbered_batches():
    async def work(rig):
        subscriber = await rig.joined(rig.socket(zmq.SUB, rig.port + 1), dp_rank=1)
        stored = PagesStored(Source.HOST, [-5, 6], 4, packed([1, 2, 3, 4]), "pepper")
        rig.publisher.publish({0: [], 1: [stored, PagesRemoved(Source.DEVICE, [-5])]})
        rig.publisher.publish({0: [PagesRemoved(Source.HOST, [9])]})
        topic, number, payload = await subscriber.recv_multipart()
        number = int.from_bytes(number, "big")
        assert (topic, await rig.replayed(number, dp_rank=1)) == (b"kv", {number: payload})
        return payload, await rig.replayed(0)

    rig = Rig(dp_ranks=2, topic="kv")
    payload, of_first_rank = rig.run(work)
    stored = {"block_hashes": [-5, 6], "parent_block_hash": 4, "token_ids": [1, 2, 3, 4], "block_size": PAGE}
    stored |= {"type": "BlockStored", "lora_id": None, "medium": "CPU_PINNED", "cache_salt": "pepper"}
    removed = {"type": "BlockRemoved", "block_hashes": [-5], "medium": "GPU"}
    assert msgspec.msgpack.decode(payload)[1:] == [[stored, removed], 1]
    assert list(of_first_rank) == [0]
    kinds = [event["type"] for event in msgspec.msgpack.decode(of_first_rank[0])[1]]
    assert kinds == ["AllBlocksCleared", "BlockRemoved"]
    assert rig.publisher.description == {
        "publisher": "zmq",
        "endpoint_host": "127.0.0.1",
        "endpoint_port_base": rig.port,
        "topic": "kv",
        "block_size": PAGE,
        "dp_size": 2,
        "replay_endpoint_port_base": rig.port + 2,
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_has_the_latest_batches_that_fit_in_steps_and_in_bytes(seed, monkeypatch):
    monkeypatch.setattr(kv_events, "REPLAY_BUFFER_BYTES", 1500)
    generator = random.Random(seed)

    async def work(rig):
        subscriber = await rig.joined(rig.socket(zmq.SUB, rig.port))
        sent = await rig.replayed(0)
        for _ in range(40):
            rig.publisher.publish({0: [PagesRemoved(Source.HOST, [1] * generator.choice([1, 1, 1, 400, 900, 2000]))]})
            _, number, payload = await subscriber.recv_multipart()
            sent[last := int.from_bytes(number, "big")] = payload
            first = generator.randrange(last + 3)
            kept = [n for n in sent if n > last - 6 and sum(len(sent[m]) for m in range(n, last + 1)) <= 1500]
            assert await rig.replayed(first) == {n: sent[n] for n in kept if n >= first}

    Rig(buffer_steps=6).run(work)


def test_clients_that_do_not_read_hold_up_nobody_and_a_slow_one_misses_nothing():
    async def work(rig):
        await rig.joined(rig.socket(zmq.SUB, rig.port, rcvhwm=1, rcvbuf=4096))
        for _ in range(200):  # more than all the queues and buffers on the way hold
            rig.publisher.publish({0: [LARGE]})
        slow, leaving = [await rig.ask(0, rcvhwm=1) for _ in range(2)]
        await slow.poll(), await leaving.poll()
        everything = await rig.replayed(0)
        leaving.close(linger=0)
        rig.publisher.publish({0: [CacheCleared()]})
        assert list(await rig.replayed(len(everything))) == [len(everything)]
        assert len(everything) > 200 and await read_replay(slow) == everything
        await (await rig.ask(0, rcvhwm=1)).poll()  # and the publisher closes in the middle of this one

    Rig(hwm=2).run(work)


def test_a_replay_that_nobody_reads_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(kv_events, "REPLAY_STALL_S", 0.02)

    async def work(rig):
        for _ in range(200):
            rig.publisher.publish({0: [LARGE]})
        await rig.ask(0, rcvhwm=1, rcvbuf=4096)
        while "stopped reading" not in caplog.text:
            await asyncio.sleep(0.01)
        assert list(await rig.replayed(199)) == [199]

    Rig().run(work)


@pytest.mark.timeout(30)
def test_the_publisher_closes_while_a_client_has_stopped_reading():
    async def work(rig):
        for _ in range(200):
            rig.publisher.publish({0: [LARGE]})
        client.connect(f"tcp://127.0.0.1:{rig.replay_port}")
        client.send_multipart([b"", bytes(8)])
        assert len(await rig.replayed(0)) == 200 and client.poll(5000)

    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.rcvhwm, client.rcvbuf, client.linger = 1, 4096, 0
        Rig().run(work)


def test_malformed_requests_harm_nothing():
    async def work(rig):
        rig.publisher.publish({0: [CacheCleared()]})
        with socket.create_connection(("127.0.0.1", rig.replay_port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        await rig.socket(zmq.DEALER, rig.replay_port).send_multipart([b"", bytes(1 << 20)])
        client = rig.socket(zmq.DEALER, rig.replay_port)
        for frames in [b""], [bytes(8)], [b"", b"0"], [b"", bytes(9)], [b"x", bytes(8)], [b"", bytes(8), b""]:
            await client.send_multipart(frames)
        await client.send_multipart([b"", b"\xff" * 8])
        assert await read_replay(client) == {}
        assert list(await rig.replayed(0)) == [0]

    Rig().run(work)


def test_it_connects_to_a_subscriber_that_listens():
    port = free_ports(1)

    async def work(rig):
        (subscriber := rig.socket(zmq.SUB)).bind(f"tcp://127.0.0.1:{port}")
        await rig.joined(subscriber)
        rig.publisher.publish({0: [CacheCleared()]})
        return msgspec.msgpack.decode((await subscriber.recv_multipart())[2])[1]

    assert Rig(endpoint=f"tcp://127.0.0.1:{port}", bind=None).run(work) == [{"type": "AllBlocksCleared"}]


@pytest.mark.parametrize("taken", range(4))
def test_a_port_in_use_is_named_and_the_others_are_released(taken):
    rig = Rig(dp_ranks=2)
    said = rf"tcp://127.0.0.1:{rig.port + taken} \(it is in use\); choose another in --kv-events-config"
    with socket.create_server(("127.0.0.1", rig.port + taken)), pytest.raises(StartupError, match=said):
        rig.run()
    rig.run()


def test_a_path_is_taken_over_only_from_a_dead_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    with socket.create_server("events", family=socket.AF_UNIX):
        for name in ("notes", "events"):
            with pytest.raises(StartupError, match="in use"):
                Rig(endpoint=f"ipc://{name}").run()
    (rig := Rig(endpoint="ipc://events")).run()
    assert ((tmp_path / "notes").read_text(), rig.publisher.description) == ("mine", None)


@pytest.mark.parametrize(
    ("host", "address", "warnings", "has_hint"),
    [("127.0.0.1", "127.0.0.1", 0, False), ("0.0.0.0", "127.0.0.1", 0, True), ("127.0.0.1", "*", 1, False)],
)
def test_only_the_endpoint_widens_who_can_subscribe(host, address, warnings, has_hint, caplog):
    async def listeners(rig):
        return {each.laddr.ip for each in psutil.Process().net_connections("tcp") if each.laddr[1:] == (port,)}

    with private_network(), caplog.at_level(logging.INFO, kv_events.logger.name):
        port = free_ports(2)
        found = Rig(2, host, endpoint=f"tcp://{address}:{port}", max_queue_size=5).run(listeners)
    assert found == {address.replace("*", "0.0.0.0")}
    assert caplog.text.count("reveal prompts") == warnings
    assert (f'"endpoint": "tcp://*:{port}"' in caplog.text) == has_hint
    assert '"max_queue_size" in --kv-events-config has no effect' in caplog.text
