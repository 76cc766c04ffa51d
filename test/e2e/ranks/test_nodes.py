"""A worker across several machines, with network namespaces for them."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from baton.utils.net import http_url
from support.netns import hosts
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, bearer, greedy, running, wait_until
from support.topologies import check_hand_offs, dp_attention, hand_off

pytestmark = pytest.mark.stage("integration")

SECRET = "correct-horse-battery"


class Site:
    """Two hosts for the nodes of one worker, and a third for its peer. Everything binds every interface."""

    def __init__(self, stack, model, version):
        self.hosts = stack.enter_context(hosts(3, version))
        self._stack, self._model = stack, model
        self._flags = {"host": "::" if version == 6 else "0.0.0.0", "disaggregation_secret": SECRET}

    def worker(self, number, mode, model=None, **flags):
        with self.hosts[number].entered():
            worker = Worker(model or self._model, mode, reached_at=self.hosts[number].address, **self._flags | flags)
        return self._stack.enter_context(worker)

    def node(self, number, mode="prefill", **flags):
        rendezvous = http_url(self.hosts[0].address, 5000).removeprefix("http://")
        return self.worker(number, mode, nnodes=2, node_rank=number, dist_init_addr=rendezvous, **flags)


@pytest.fixture
def model(checkpoint):
    return checkpoint(max_position_embeddings=16384)


@pytest.fixture
def site(request, model):
    with ExitStack() as stack:
        yield Site(stack, model, getattr(request, "param", 4))


def wait_for(*workers):
    for worker in workers:
        worker.ready()


def assert_both_fail(nodes, timeout_s):
    wait_until(lambda: not any(node.family() for node in nodes), timeout_s, "an end to every process")
    assert all(node.process.wait() != 0 for node in nodes)


@pytest.mark.parametrize(
    ("site", "topology", "names_its_address"),
    [(4, {"tp": 2}, False), (6, {"tp": 2}, True), (4, {"dp": 2}, True), (6, {"pp": 2}, False)],
    indirect=["site"],
    ids=["IPv4 shards", "IPv6 shards", "IPv4 replicas", "IPv6 stages"],
)
def test_decode_reads_from_both_nodes_and_sigterm_drains_them(site, model, topology, names_its_address):
    advertised = site.hosts[1].add_address(100) if names_its_address else site.hosts[1].address
    second = site.node(1, env={"SGLANG_HOST_IP": advertised if names_its_address else ""}, **topology)
    first, decode = site.node(0, **topology), site.worker(2, "decode")
    wait_for(first, second, decode)
    check_hand_offs(first, decode, oracle_for(model))
    with site.hosts[2].entered():
        peers = {each.raddr.ip for each in decode.ranks()[0].net_connections("tcp") if each.raddr}
    assert peers == {site.hosts[0].address, advertised}

    with ThreadPoolExecutor() as threads:
        request = threads.submit(first.generate, greedy([1, 2], 300))
        wait_until(lambda: any(load["num_running_reqs"] for load in first.loads()))
        for node in (second, first):
            node.signal_all(signal.SIGTERM)
    oracle_for(model).check_result([1, 2], request.result(), 300, tolerance=1e-3)
    assert [node.process.wait(10) for node in (first, second)] == [0, 0]
    assert not first.family() and not second.family()
    assert " ERROR" not in first.log + second.log


def test_experts_move_between_nodes_in_mid_stream(site, checkpoint):
    model, prompt = checkpoint("deepseek_v3"), random_prompt(9)
    flags = dp_attention(2, 2, ep=2, ep_num_redundant_experts=2, enable_eplb=True, eplb_rebalance_num_iterations=4)
    first, second = (site.node(number, "decode", model=model, **flags) for number in range(2))
    wait_for(first, second)
    earlier = first.log.count("Rebalanced")
    oracle_for(model).check_result(prompt, first.generate(greedy(prompt, 40)), 40)
    assert all(any(process.name() == "baton-scheduler" for process in node.family()) for node in (first, second))
    assert first.log.count("Rebalanced") > earlier and " ERROR" not in first.log + second.log


def test_a_node_with_other_settings_is_told_which_and_the_right_one_may_still_come(site, model):
    first = site.node(0, "decode", tp=2)
    for flags, phrase in (
        ({"page_size": 8}, "page_size is 8 for rank 1 and 4 on node 0"),
        ({"disaggregation_secret": "a guess"}, "--disaggregation-secret"),
    ):
        stranger = site.node(1, "decode", tp=2, **flags)
        assert stranger.process.wait(120) == 2 and phrase in stranger.log
        assert SECRET not in stranger.log
    second, prefill = site.node(1, "decode", tp=2), site.worker(2, "prefill")
    wait_for(first, second, prefill)
    check_hand_offs(prefill, first, oracle_for(model))


def test_nodes_with_different_weights_do_not_start(site, checkpoint):
    nodes = site.node(0, tp=2), site.node(1, tp=2, model=checkpoint(seed=1, max_position_embeddings=16384))
    assert_both_fail(nodes, 120)
    assert "Rank 1 has loaded another model: its weights differ" in nodes[0].log


def test_a_prefill_node_that_peers_cannot_reach_does_not_start(site):
    nodes = site.node(0, tp=2), site.node(1, tp=2, host="127.0.0.1")
    assert_both_fail(nodes, 120)
    assert "Peers cannot reach rank 1 at 127.0.0.1" in nodes[0].log


@pytest.mark.parametrize("fault", ["node 0 killed", "node 1 killed", "cut off"])
def test_losing_either_node_ends_both_and_spares_the_peer(site, model, fault):
    nodes = [site.node(number, tp=2, chunked_prefill_size=2, node_timeout=2) for number in (0, 1)]
    decode, prompt = site.worker(2, "decode"), random_prompt(2000)
    wait_for(*nodes, decode)
    with ThreadPoolExecutor() as threads:
        request = threads.submit(hand_off, nodes[0], decode, greedy(prompt, 4))
        wait_until(lambda: nodes[0].computed_tokens() > 20)
        site.hosts[1].cut_off() if fault == "cut off" else nodes["1" in fault].kill()
        assert_both_fail(nodes, 10 if fault == "cut off" else 5)
        oracle_for(model).check_result(prompt, request.result(), 4, tolerance=1e-3)
        assert decode.fallbacks() == 1
        decode.assert_clean()


@pytest.mark.parametrize("node", [0, 1])
def test_losing_either_scheduler_ends_the_worker_and_the_gateway_hides_it(site, model, node):
    nodes, spare = [site.node(n, "null", **dp_attention(2, 2)) for n in (0, 1)], site.worker(2, "null")
    prompts = [random_prompt(9, number) for number in range(4)]
    wait_for(*nodes, spare)
    with running(Gateway([], nodes[:1], disaggregation_secret=SECRET)) as gateway, ThreadPoolExecutor() as threads:
        requests = [threads.submit(gateway.generate, greedy(prompt, 400)) for prompt in prompts]
        # Placement evens out tokens, so a stream with a head start may have a node to itself.
        wait_until(lambda: [load["num_running_reqs"] for load in nodes[0].loads()] in ([1, 3], [2, 2], [3, 1]))
        assert gateway.post("/workers", {"url": spare.url}, headers=bearer(SECRET)).ok
        gateway.wait_for_workers()
        (scheduler,) = (process for process in nodes[node].family() if process.name() == "baton-scheduler")
        scheduler.kill()
        assert_both_fail(nodes, 5)
        for prompt, request in zip(prompts, requests, strict=True):
            oracle_for(model).check_result(prompt, request.result(), 400, tolerance=1e-3)
        assert gateway.metric("baton:resumed_streams_total") == len(prompts)
    assert "The scheduler was killed by signal 9." in nodes[node].log


def test_a_worker_rides_out_a_silence_between_its_nodes(site, model):
    def blip(seconds):
        site.hosts[1].cut_off()
        time.sleep(seconds)
        site.hosts[1].reconnect()

    nodes = [site.node(number, "null", tp=2, node_timeout=8) for number in (0, 1)]
    wait_for(*nodes)
    blip(7.5)
    with ThreadPoolExecutor() as threads:
        request = threads.submit(nodes[0].generate, greedy([1, 2], 300))
        wait_until(lambda: nodes[0].load()["num_running_reqs"], 30)
        blip(7.5)
    oracle_for(model).check_result([1, 2], request.result(), 300, tolerance=1e-3)
    assert [node.health() for node in nodes] == [200, 200]


def test_a_node_is_missed_even_while_messages_to_it_are_on_their_way(site):
    """TCP probes only a connection on which nothing waits to be acknowledged."""
    nodes, decode = [site.node(number, tp=2, node_timeout=2) for number in (0, 1)], site.worker(2, "decode")
    wait_for(*nodes, decode)
    with ThreadPoolExecutor() as threads:
        hand_off(nodes[0], decode, greedy(random_prompt(9), 1))
        site.hosts[1].cut_off()
        threads.submit(hand_off, nodes[0], decode, greedy(random_prompt(10), 1))
        assert_both_fail(nodes, 10)
