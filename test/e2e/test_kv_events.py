"""What outside consumers learn from a real worker's KV events is what that worker then finds cached."""

import json
import operator
import random
import socket
from collections import Counter
from contextlib import ExitStack
from itertools import islice, takewhile

import msgspec
import pytest
import zmq

from support.drafts import good_pair
from support.kv_events import DynamoIndexer, dynamo_python, free_ports, router_hashes, sglang_events
from support.netns import private_network
from support.oracle import random_prompt
from support.servers import Worker, greedy, running, wait_until

pytestmark = pytest.mark.stage("integration")

PAGE = 4
HOST_TIER = {"enable_hierarchical_cache": True, "hicache_storage_prefetch_policy": "wait_complete"}


class Replica:
    """One DP rank's cache, rebuilt from replays that SGLang's classes have decoded."""

    def __init__(self, sglang, client):
        self._sglang, self._client = sglang, client
        self._next = 0
        self._prefixes = {}  # by hash: the salt, and all tokens to the page's end
        self._held = {"GPU": set(), "CPU_PINNED": set()}

    def catch_up(self):
        self._client.send_multipart([b"", self._next.to_bytes(8, "big")])
        while (frames := self._client.recv_multipart())[2] != self._sglang.ZmqEventPublisher.END_SEQ:
            assert int.from_bytes(frames[2], "big") == self._next
            self._next += 1
            for event in msgspec.msgpack.decode(frames[3], type=self._sglang.KVEventBatch).events:
                self._apply(event)

    def _apply(self, event):
        match event:
            case self._sglang.BlockStored(hashes, parent, tokens, size):
                assert len(tokens) == len(hashes) * size
                prefix = (event.cache_salt or "",) if parent is None else self._prefixes[parent]
                for index, name in enumerate(hashes):
                    self._prefixes[name] = (prefix := prefix + tuple(tokens[index * size :][:size]))
                    self._held[event.medium].add(prefix)
                    assert name == router_hashes(prefix[1:], size, salt=prefix[0])[-1]
            case self._sglang.BlockRemoved(hashes, medium):
                for name in hashes:
                    self._held[medium].remove(self._prefixes[name])
            case _:
                self._held = {medium: set() for medium in self._held}

    def cached(self, tokens, salt, media=("GPU", "CPU_PINNED")):
        pages = ((salt, *tokens[:end]) for end in range(PAGE, len(tokens) + 1, PAGE))
        return PAGE * sum(takewhile(bool, (any(page in self._held[medium] for medium in media) for page in pages)))


def config(port, dp_ranks, **keys):
    endpoints = {"endpoint": f"tcp://127.0.0.1:{port}", "replay_endpoint": f"tcp://127.0.0.1:{port + dp_ranks}"}
    return json.dumps({"publisher": "zmq", "bind": True, "topic": "kv", **endpoints, **keys})


def requests_of(generator, dp_ranks):
    """Endless (prompt, salt, DP rank): a few long prefixes, cut anywhere, each with a new end."""
    stems = [generator.choices(range(10, 200), k=48) for _ in range(8)]
    while True:
        prompt = generator.choice(stems)[: generator.randint(20, 48)] + generator.choices(range(10, 200), k=5)
        yield prompt, generator.choice(["", "", "", "pepper"]), generator.randrange(dp_ranks)


@pytest.mark.parametrize(
    "flags",
    [{}, {"dp": 2}, HOST_TIER, HOST_TIER | {"dp": 2, "hicache_write_policy": "write_back"}],
    ids=["plain", "dp", "host-tier", "dp-write-back"],
)
def test_consumers_foresee_every_hit_across_evictions_and_a_flush(checkpoint, flags):
    sglang, python, model, dp_ranks = sglang_events(), dynamo_python(), checkpoint(), flags.get("dp", 1)
    requests, sent, seen = requests_of(random.Random(1), dp_ranks), set(), Counter()

    def send(prompt, salt, dp_rank):
        sent.add((dp_rank, salt, *prompt[:PAGE]))
        body = greedy(prompt, 3) | {"cache_salt": salt, "routed_dp_rank": dp_rank, "return_logprob": False}
        return worker.generate(body)["meta_info"]["cached_tokens"]

    def views(tokens, salt):
        for replica in replicas:
            replica.catch_up()
        on_device = [replica.cached(tokens, salt, ["GPU"]) for replica in replicas]
        return indexer.cached(tokens, salt), (on_device, max(replica.cached(tokens, salt) for replica in replicas))

    def check(prompt, salt, dp_rank):
        known = prompt[:-1]  # the last token is always computed
        wait_until(lambda: operator.eq(*views(known, salt)), what=lambda: f"equality of {views(known, salt)}")
        foreseen, on_device = (replicas[dp_rank].cached(known, salt, *media) for media in ([], [["GPU"]]))
        was_sent = (dp_rank, salt, *prompt[:PAGE]) in sent
        assert send(prompt, salt, dp_rank) == foreseen
        seen.update(hit=foreseen > 0, from_host=foreseen > on_device, evicted=was_sent and not foreseen)

    with private_network(), zmq.Context() as context, ExitStack() as stack:
        events = config(free_ports(2 * dp_ranks), dp_ranks)
        worker = Worker(model, page_size=PAGE, max_total_tokens=192, kv_events_config=events, **flags)
        worker, indexer = stack.enter_context(running(worker, DynamoIndexer(python)))
        told, replicas = worker.get("/server_info").json()["kv_events"], []
        assert (told["block_size"], told["dp_size"], told["topic"]) == (PAGE, dp_ranks, "kv")
        for dp_rank in range(dp_ranks):
            client = stack.enter_context(context.socket(zmq.DEALER))
            client.rcvtimeo, client.linger = 10_000, 0
            client.connect(f"tcp://{told['endpoint_host']}:{told['replay_endpoint_port_base'] + dp_rank}")
            replicas.append(Replica(sglang, client))

        for request in islice(requests, 20):
            send(*request)
        indexer.follow(told)
        for request in islice(requests_of(random.Random(2), dp_ranks), 500):
            send(*request)  # the indexer has come late, and asks for a replay once a new batch has shown it the gap
            if indexer.log.count("Replay complete") == dp_ranks:
                break
        else:
            pytest.fail("the indexer has had no replay")
        for request in (earlier := list(islice(requests, 80 * dp_ranks))):
            check(*request)
        assert seen["hit"] > 10 and seen["evicted"] and bool(seen["from_host"]) == (HOST_TIER.items() <= flags.items())

        assert worker.post("/flush_cache?timeout=5").ok
        empty = [0] * dp_ranks, 0
        wait_until(lambda: all(views(prompt, salt) == (empty, empty) for prompt, salt, _ in earlier[-20:]))
        for request in earlier[-20:] * 2:
            check(*request)
        worker.assert_clean()


@pytest.mark.parametrize(("format", "in_pairs"), [("default", True), ("dynamo", False)])
def test_under_eagle_the_hashes_cover_what_each_router_expects(checkpoint, tmp_path, format, in_pairs):
    pair, prompt, port = good_pair("eagle", checkpoint(), tmp_path), random_prompt(4 * PAGE + 1), free_ports(2)
    worker = Worker(pair.target, page_size=PAGE, kv_events_config=config(port, 1, format=format), **pair.flags)
    with running(worker), zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.rcvtimeo, client.linger = 10_000, 0
        client.connect(f"tcp://127.0.0.1:{port + 1}")

        def stored():
            client.send_multipart([b"", bytes(8)])
            batches = map(msgspec.msgpack.decode, iter(lambda: client.recv_multipart()[-1], b""))
            return {name for _, events, _ in batches for event in events for name in event.get("block_hashes", ())}

        worker.generate(greedy(prompt, 2))
        wait_until(lambda: stored() >= {*router_hashes(prompt, PAGE, in_pairs=in_pairs)})
        assert worker.get("/server_info").json()["speculative_algorithm"].upper() == "EAGLE"


def test_a_port_in_use_stops_the_worker_with_one_line(checkpoint):
    port = free_ports(2)
    with socket.create_server(("127.0.0.1", port)), Worker(checkpoint(), kv_events_config=config(port, 1)) as worker:
        assert worker.process.wait(120) != 0
        assert f"tcp://127.0.0.1:{port} (it is in use)" in worker.log and "Traceback" not in worker.log
