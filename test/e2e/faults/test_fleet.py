"""A gateway with several models, through a rolling update, and with roles that follow the load."""

import itertools
import signal
import threading
import time

import openai
import pytest
import requests

from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, greedy, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(300)]

MESSAGES = [{"role": "user", "content": "hello"}]
THINKING = "{% for message in messages %}{{ message.role }} says {{ message.content }}. {% endfor %}<think>"
SWITCHES = {"enable_pd_role_switch": True}


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "chat.jinja").write_text(THINKING)
    return path


def chat(server, model):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        reply = client.chat.completions.create(
            model=model, messages=MESSAGES, temperature=0, max_tokens=8, extra_body={"ignore_eos": True}
        )
    return reply.usage.prompt_tokens, reply.choices[0].message.model_dump_json()


def listed(gateway):
    return gateway.get("/workers").json()["workers"]


@QUICK_INTEGRATION
def test_a_request_goes_to_the_model_that_it_names(scene, checkpoint, template):
    other = Worker(checkpoint("qwen3"), served_model_name="b", chat_template=template, reasoning_parser="qwen3")
    prefill, decode, other = scene.start(
        *(scene.worker(m, served_model_name="a") for m in ("prefill", "decode")), other
    )
    gateway = scene.start(Gateway([prefill], [decode, other]))
    assert [model["id"] for model in gateway.get("/v1/models").json()["data"]] == ["a", "b"]
    assert chat(gateway, "a") == chat(decode, "a") != chat(other, "b") == chat(gateway, "b")
    for name, worker in (("a", decode), ("b", other)):
        body = {"model": name, "messages": MESSAGES}
        assert gateway.post("/tokenize", body).json() == worker.post("/tokenize", body).json()
        assert gateway.get(f"/v1/models/{name}").json()["id"] == name
        assert gateway.metric("sglang:num_requests_total", model_name=name) == 1
    assert [gateway.metric("baton:workers", model_name=name, state="up") for name in "ab"] == [2, 1]
    assert "handoff" in scene.same(gateway, random_prompt(40))  # it names no model, and gets the first
    with pytest.raises(openai.NotFoundError, match=r"the models are 'a', 'b'"):
        chat(gateway, "c")

    assert requests.delete(f"{gateway.url}/workers/{listed(gateway)[1]['id']}", timeout=5).ok
    assert [gateway.post("/workers", {"url": decode.url + end}).status_code for end in ("/v1", "?a", "")] == [
        400,
        400,
        202,
    ]
    gateway.wait_for_workers()
    assert [model["id"] for model in gateway.get("/v1/models").json()["data"]] == ["a", "b"]

    other.kill()
    wait_until(lambda: listed(gateway)[1]["state"] == "down")
    with pytest.raises(openai.InternalServerError, match="No decode worker"):
        chat(gateway, "b")
    with pytest.raises(openai.NotFoundError):
        chat(gateway, "c")
    assert gateway.health() == 200 and chat(gateway, "default") == chat(decode, "a")
    assert requests.delete(f"{gateway.url}/workers/{listed(gateway)[1]['id']}", timeout=5).ok
    with pytest.raises(openai.InternalServerError, match="has no decode worker now"):
        chat(gateway, "b")
    with pytest.raises(openai.NotFoundError):
        chat(scene.start(Gateway([], [decode], enable_igw=True)), "b")


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["other weights", "another architecture"])
def test_a_rolling_update_drops_nothing_and_splices_nothing(scene, checkpoint, template, family):
    models = {"old": scene.model, "new": checkpoint(family, seed=1, max_position_embeddings=16384)}
    workers = {
        (version, mode): Worker(model, mode, served_model_name="m", weight_version=version, **flags)
        for (version, model), flags in zip(models.items(), ({}, {"chat_template": template}), strict=True)
        for mode in ("prefill", "decode")
    }
    scene.start(*workers.values())
    gateway = scene.start(Gateway([workers["old", "prefill"]], [workers["old", "decode"]]))
    done, replies = threading.Event(), []

    def client(number):
        for count in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            prompt = random_prompt(40, (number, count))
            replies.append((prompt, gateway.generate(greedy(prompt, 60) | {"model": "m"})))

    def served(version):
        since = len(replies)
        wait_until(lambda: any(reply["meta_info"]["weight_version"] == version for _, reply in replies[since:]), 30)

    clients = [scene.background(client, number) for number in range(4)]
    try:
        for mode in ("decode", "prefill"):
            served("old")
            assert gateway.post("/workers", {"url": workers["new", mode].url, "worker_type": mode}).ok
            served("new")
        for mode in ("prefill", "decode"):
            served("old")
            workers["old", mode].process.send_signal(signal.SIGTERM)
            assert workers["old", mode].process.wait(30) == 0
        served("new")
    finally:
        done.set()
    assert [each.result() for each in clients] == [None] * 4
    for prompt, reply in replies:
        oracle_for(models[reply["meta_info"]["weight_version"]]).check_result(prompt, reply, 60, tolerance=1e-3)
    assert "handoff" in replies[-1][1]["meta_info"] and chat(gateway, "m") == chat(workers["new", "decode"], "m")


def test_two_gateways_spill_and_refuse_and_move_roles_with_the_load(scene):
    workers = scene.workers(*["decode"] * 3, max_total_tokens=65536, max_running_requests=12, **SWITCHES)
    for prompt_tokens in (3000, 4200, 6000, 8400, 12000):  # a faster host needs longer prompts to be overloaded
        if workers[0].generate(greedy(random_prompt(prompt_tokens), 1))["meta_info"]["e2e_latency"] > 0.25:
            break
    targets = {"balance_roles": True, "slo_ttft_ms": 1500, "slo_tpot_ms": 100}
    gateways = scene.start(*(Gateway([], workers, **targets) for _ in range(2)))
    replies, refusals, seen = [], [], set()

    def metric(name):
        return sum(gateway.metric(name) for gateway in gateways)

    def prefills():
        return sum(worker["worker_type"] == "prefill" for worker in listed(gateways[0]))

    def load_until(is_done, prompt_tokens, reply_tokens):
        done = threading.Event()

        def client(number):
            for count in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                prompt = random_prompt(prompt_tokens, (number, count))
                response = gateways[number % 2].post("/generate", greedy(prompt, reply_tokens))
                if response.ok:
                    replies.append((prompt, response.json(), reply_tokens))
                else:
                    refusals.append((response.status_code, response.json()["error"]["code"]))
                    time.sleep(int(response.headers["retry-after"]))

        clients = [scene.background(client, number) for number in range(24)]
        try:
            wait_until(is_done, 120, lambda: listed(gateways[0]), period_s=0.5)
        finally:
            done.set()
        assert not any(each.result() for each in clients)

    def has_seen_overload():
        seen.add(("prefills", prefills()))
        seen.add(("too few", max(gateway.metric("baton:needed_workers") for gateway in gateways) > 3))
        return seen >= {("prefills", 2), ("too few", True)} and refusals and metric("baton:spilled_prompts_total")

    load_until(has_seen_overload, prompt_tokens, 2)
    assert set(refusals) == {(503, "overloaded")} and metric("baton:overload_refusals_total") == len(refusals)
    load_until(lambda: prefills() < 2, 5, 1500)
    changes = gateways[0].metric("baton:role_changes_total")
    assert changes == 2 + (2 - prefills()) and metric("baton:resumed_streams_total") == 0
    for prompt, reply, tokens in replies[:: len(replies) // 12]:
        scene.oracle.check_result(prompt, reply, tokens, tolerance=2e-3)
    for worker in workers:
        worker.assert_clean()
