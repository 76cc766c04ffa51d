"""A stand-in for sgl-router in front of a pair of workers. That router has no package, so this follows its source."""

import json
import random
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from support.kv_events import free_ports, router_hashes
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, wait_until

pytestmark = pytest.mark.stage("integration")

CONTEXT_LENGTH = 96
HEADER = "X-Data-Parallel-Rank"


class Router:
    """It knows of its workers only what /server_info and prefill's KV events tell."""

    def __init__(self, workers, stack):
        told = {info["disaggregation_mode"]: (w, info) for w in workers for info in [w.get("/server_info").json()]}
        (self.prefill, info), (self.decode, _) = told["prefill"], told["decode"]
        self._bootstrap_port, self._events = info["disaggregation_bootstrap_port"], info["kv_events"]
        context, self._ranks = stack.enter_context(zmq.Context()), []
        for rank in range(self._events["dp_size"]):
            socket = stack.enter_context(context.socket(zmq.SUB))
            socket.subscribe(self._events["topic"])
            with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
                socket.connect(f"tcp://{self._events['endpoint_host']}:{self._events['endpoint_port_base'] + rank}")
                assert monitor.poll(10_000)
                socket.disable_monitor()
            self._ranks.append((socket, set()))

    def cached(self, prompt):
        """The tokens of a prompt that each rank of prefill has announced."""
        for socket, held in self._ranks:
            while socket.poll(0):
                events = msgspec.msgpack.decode(socket.recv_multipart()[2])[1]
                held.update(name for e in events if e["type"] == "BlockStored" for name in e["block_hashes"])
        size = self._events["block_size"]
        return [size * len(held.intersection(router_hashes(prompt, size))) for _, held in self._ranks]

    def send(self, route, body, prefill_rank=0, decode_rank=0):
        """Both workers get one body, and each its rank in a header. Returns decode's reply."""
        room = random.getrandbits(62) // len(self._ranks) * len(self._ranks) + prefill_rank
        body = body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._bootstrap_port, "bootstrap_room": room}
        with self.prefill.post(route, body, headers={HEADER: str(prefill_rank)}, stream=True) as ahead:
            assert ahead.ok, ahead.text
            # If decode asked for the prompt first, prefill would choose a rank itself.
            wait_until(lambda: self.prefill.loads()[prefill_rank]["disaggregation"]["prefill_bootstrap_queue_reqs"])
            reply = self.decode.post(route, body, headers={HEADER: str(decode_rank)})
            assert reply.ok and "error" not in ahead.json(), reply.text
        return reply.json()


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint())


@pytest.fixture(scope="module")
def router(checkpoint):
    events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{free_ports(2)}", "bind": True})
    flags = {"dp": 2, "context_length": CONTEXT_LENGTH}
    workers = Worker(checkpoint(), "prefill", kv_events_config=events, **flags), Worker(checkpoint(), "decode", **flags)
    with running(*workers, timeout_s=300), ExitStack() as stack:
        yield Router(workers, stack)
        assert workers[1].metric("baton:handoff_bytes_total") and workers[1].fallbacks() == 0
        for worker in workers:
            worker.assert_clean()


def test_a_chat_comes_with_the_routers_tokens(router, oracle):
    messages = [{"role": "user", "content": "Tell me how the weather is."}]
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    body = {"messages": messages, "input_ids": prompt, "temperature": 0, "max_tokens": 8}
    (choice,) = router.send("/v1/chat/completions", body)["choices"]
    assert choice["message"]["content"] == oracle.tokenizer.decode(oracle.greedy(prompt, 8), skip_special_tokens=True)


def test_a_chat_without_a_limit_comes_as_generate_with_every_field_spelled_out(router, oracle):
    body = greedy(prompt := random_prompt(CONTEXT_LENGTH - 9), None, top_k=-1, top_p=1.0, min_p=0.0, n=1)
    unset = "stop stop_token_ids stop_regex regex ebnf logit_bias custom_params sampling_seed"
    body["sampling_params"] |= dict.fromkeys(unset.split()) | {"spaces_between_special_tokens": True}
    unset = "image_data sampling_logprobs_mode lora_path rid session_id routing_key custom_labels images_config"
    body |= dict.fromkeys(unset.split()) | {"modalities": [], "logprob_start_len": -1, "routed_experts_start_len": 0}
    body |= dict.fromkeys(("return_sampling_mask", "return_hidden_states", "use_audio_in_video"), False)
    result = router.send("/generate", body | {"require_reasoning": True, "return_text_in_logprobs": True})
    oracle.check_result(prompt, result, 9)


@pytest.mark.parametrize("rank", range(2))
def test_a_prefix_is_found_by_its_hashes_and_the_header_leads_to_it(router, oracle, rank):
    def computed():
        return [[w.computed_tokens(dp_rank=each) for each in "01"] for w in (router.prefill, router.decode)]

    stem = random_prompt(40, rank)
    router.send("/generate", greedy([*stem, 1], 2), prefill_rank=rank, decode_rank=rank)
    prompt = stem + random_prompt(11)
    wait_until(lambda: router.cached(prompt)[rank] == 40)
    assert router.cached(prompt)[1 - rank] == 0
    before, result = computed(), router.send("/generate", greedy(prompt, 4), prefill_rank=rank, decode_rank=1 - rank)
    oracle.check_result(prompt, result, 4)
    for worker in (router.prefill, router.decode):
        worker.assert_clean()
    on_prefill, on_decode = (list(map(float.__sub__, *counts)) for counts in zip(computed(), before, strict=True))
    assert (on_prefill[rank], on_prefill[1 - rank], on_decode[rank], on_decode[1 - rank]) == (10, 0, 0, 1)
