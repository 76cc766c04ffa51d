"""The details of the API that servers get wrong, on a pair whose decode worker speculates, by every way to reach it."""

import json
import math

import pytest
import requests

from support.conformance import CHAT, COMPLETIONS, Direct, ask
from support.oracle import oracle_for, random_prompt
from support.servers import ROUTERS, Worker, events, greedy, in_parallel, running
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

CONTEXT = 512
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or () %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
)
HELLO = [{"role": "user", "content": "hello there"}]
ASKING = {COMPLETIONS: {"prompt": "hello there, once again"}, CHAT: {"messages": HELLO}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]

DIRECT = pytest.param("direct", marks=pytest.mark.stage("integration"))
both_routes = pytest.mark.parametrize("route", ASKING)
past_the_router = pytest.mark.parametrize("server", [DIRECT, "gateway"], indirect=True)  # it refuses or drops these


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint("qwen2"))


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    model, template = checkpoint("qwen2"), tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    parsing = {"tool_call_parser": "qwen", "reasoning_parser": "auto"}
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model}
    shared = {"chat_template": template, "weight_version": "v7"}
    decode = Worker(model, "decode", disable_adaptive_speculation=True, **shared, **parsing, **drafting)
    with running(Worker(model, "prefill", **shared), decode) as pair:
        yield pair
        assert decode.fallbacks() == 0 and decode.metric("sglang:spec_accept_length") > 1


@pytest.fixture(scope="module")
def variants(pair):
    prefill, decode = pair
    routers = {name: kind([prefill], [decode]) for name, kind in ROUTERS.items()}
    with running(*routers.values()):
        yield {"direct": Direct(prefill, decode)} | routers


@pytest.fixture(params=[DIRECT, *ROUTERS])
def server(request, variants, pair):
    for worker in pair:
        assert worker.post("/flush_cache?timeout=5").ok
    yield variants[request.param]
    for worker in pair:
        worker.assert_clean()


@pytest.fixture
def hands_off(server, pair):
    moved = pair[1].metric("baton:handoff_bytes_total")
    yield
    assert pair[1].metric("baton:handoff_bytes_total") > moved and pair[1].fallbacks() == 0


def saying(text):
    return {"ebnf": f"root ::= {json.dumps(text)}"}


def chat_prompt(oracle, messages, **variables):
    return oracle.tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, **variables)["input_ids"]


def prompt_scores(oracle, prompt):
    """Row i is the distribution of token i + 1."""
    return oracle.logits(prompt[:1], prompt[1:]).log_softmax(-1)


def test_each_prompt_of_a_batch_gets_transformers_reply(server, hands_off, variants, oracle):
    texts = ["hello there", "in the wind"]
    prompts = [oracle.tokenizer.encode(text) for text in texts]
    replies = [oracle.greedy(prompt, 5) for prompt in prompts]
    batches = [texts] if server is variants["sglang-router"] else [texts, prompts, prompts[0]]
    for batch in batches:
        count = 1 if batch is prompts[0] else 2
        choices, counts = ask(server, COMPLETIONS, prompt=batch, n=3, max_tokens=5, logprobs=0)
        assert counts == (sum(map(len, prompts[:count])), 15 * count, 0) and len(choices) == 3 * count
        for index, choice in enumerate(choices):
            assert choice["text"] == oracle.tokenizer.decode(replies[index // 3], skip_special_tokens=True)
            oracle.check_greedy(prompts[index // 3], replies[index // 3], choice["token_logprobs"])


@both_routes
def test_stop_strings_cut_text_logprobs_and_usage(server, hands_off, route):
    def cut(text, stop, **fields):
        chat = {"logprobs": True, "chat_template_kwargs": {"enable_thinking": False}}
        own, column = ({"logprobs": 1}, "tokens") if route == COMPLETIONS else (chat, "content")
        (choice,), counts = ask(server, route, **ASKING[route], **saying(text), stop=stop, **own, **fields)
        assert len(choice[column]) == counts[1]
        return choice["text"], choice["finish"], counts[1]

    assert cut("abcdef", ["cde"]) == ("ab", "stop", 5)
    assert cut("abcdef", ["efg"])[:2] == ("abcdef", "stop")
    assert cut("abcdef", ["efg"], max_tokens=5) == ("abcde", "length", 5)
    assert cut("a-b-c-d", ["c", "b"], max_tokens=4) == ("a-", "stop", 3)


def test_text_comes_whole_before_two_calls(server, hands_off, oracle):
    calls = [["f", '{"x": 1}'], ["g", '{"y": "z"}']]
    written = "".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in calls)
    begin = {str(oracle.tokenizer.convert_tokens_to_ids("S")): 100}  # the grammar would also allow calls alone
    (choice,), _ = ask(server, CHAT, messages=HELLO, tools=TOOLS, logit_bias=begin, **saying(f"Sure.{written}"))
    assert (choice["text"], choice["calls"], choice["finish"]) == ("Sure.", calls, "tool_calls")


def test_parts_and_replayed_calls_give_transformers_prompt(server, hands_off, oracle):
    def conversation(content, arguments, **no_calls):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            {"role": "system", "content": content},
            {"role": "user", "content": content},
            {"role": "assistant", "content": content, **no_calls},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": content, "tool_call_id": "c"},
        ]

    prompt = chat_prompt(oracle, conversation("42", {}))
    messages = conversation([{"type": "text", "text": "42"}], "", tool_calls=[])
    (choice,), counts = ask(server, CHAT, messages=messages, max_tokens=4, logprobs=True)
    assert counts[0] == len(prompt)
    oracle.check_greedy(prompt, oracle.greedy(prompt, 4), [entry["logprob"] for entry in choice["content"]])


@both_routes
def test_a_null_is_an_absent_field(server, hands_off, variants, route):
    names = "frequency_penalty presence_penalty logit_bias n seed stop stream_options top_p top_k user".split()  # noqa: SIM905
    names += ["best_of", "logprobs", "suffix"] if route == COMPLETIONS else ["tools", "tool_choice", "top_logprobs"]
    if server is not variants["sglang-router"]:
        names += ["echo", "stream", "logprobs", "response_format", "priority", "ignore_eos", "cache_salt"]
    body = ASKING[route] | {"max_tokens": 3}
    assert ask(server, route, **body, **dict.fromkeys(names)) == ask(server, route, **body)


def test_max_completion_tokens_wins(server, hands_off):
    for older in ({}, {"max_tokens": 50}):
        (choice,), counts = ask(server, CHAT, messages=HELLO, max_completion_tokens=3, ignore_eos=True, **older)
        assert (counts[1], choice["finish"]) == (3, "length")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_even_after_a_cache_hit(server, pair, oracle, max_tokens):
    text = "hello <|im_start|>the café, in the wind"
    prompt = oracle.tokenizer.encode(text)
    ask(server, COMPLETIONS, prompt=text, max_tokens=1)
    computed = pair[0].computed_tokens()
    assert pair[0].post("/flush_cache?timeout=5").ok
    choices, counts = ask(server, COMPLETIONS, prompt=text, echo=True, logprobs=1, top_k=1, n=2, max_tokens=max_tokens)
    assert pair[0].computed_tokens() == computed and counts == (len(prompt), 2 * max_tokens, 0)

    tokens = prompt + (oracle.greedy(prompt, 1) if max_tokens else [])
    scores = prompt_scores(oracle, tokens)
    starts = [start for start, _ in oracle.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]]
    for choice in choices:
        assert choice["text"] == text + oracle.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        assert choice["text_offset"] == starts + [len(text)] * max_tokens
        assert choice["token_logprobs"][0] is None and choice["top_logprobs"][0] is None
        oracle.check_sampled(tokens[:1], tokens[1:], choice["token_logprobs"][1:])
        best = [max(top.values()) for top in choice["top_logprobs"][1:]]
        assert best == pytest.approx(scores.amax(-1).tolist(), abs=2e-4)


@past_the_router
def test_a_batch_of_token_ids_is_scored(server, oracle):
    prompts = [random_prompt(length) for length in (1, 2, 37, CONTEXT)]
    choices, _ = ask(server, COMPLETIONS, prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    assert choices[0]["token_logprobs"] == [None]
    for prompt, choice in zip(prompts[1:], choices[1:], strict=True):
        oracle.check_sampled(prompt[:1], prompt[1:], choice["token_logprobs"][1:])


@pytest.mark.parametrize("start", [0, 9, 19])
def test_generate_scores_from_a_position_and_reports_chosen_tokens(server, oracle, start):
    prompt, chosen = random_prompt(20), [7, 0, 270]
    body = greedy(prompt, 4) | {"logprob_start_len": start, "top_logprobs_num": 2, "token_ids_logprob": chosen}
    for result in (
        server.post("/generate", body).json(),
        [*events(server.post("/generate", body | {"stream": True}))][-1],
    ):
        oracle.check_result(prompt, result, 4)
        info, tokens = result["meta_info"], prompt + result["output_ids"]
        columns = [
            info[f"input_{name}_logprobs"] + info[f"output_{name}_logprobs"] for name in ("token", "top", "token_ids")
        ]
        first, *positions = zip(*columns, strict=True)
        assert first == ([None, prompt[start], None], None, None)
        for token, row, (own, top, asked) in zip(
            tokens[start + 1 :], prompt_scores(oracle, tokens)[start:], positions, strict=True
        ):
            ids = [token, *row.topk(2).indices.tolist(), *chosen]
            assert [own, *top, *asked] == [[pytest.approx(row[id].item(), abs=2e-4), id, None] for id in ids]


@both_routes
def test_seeds_repeat_alone_and_under_load(server, hands_off, route):
    def texts(seed):
        choices, _ = ask(server, route, **ASKING[route], temperature=1, seed=seed, n=2, max_tokens=8, ignore_eos=True)
        return [choice["text"] for choice in choices]

    alone = texts(0)
    again, other, _ = in_parallel(texts, [0, 1, 2])
    assert alone == again and len({*alone, *other}) == 4


def test_each_drafted_token_has_its_own_alternatives(server, hands_off, oracle):
    prompt = chat_prompt(oracle, HELLO)
    (choice,), _ = ask(server, CHAT, messages=HELLO, max_tokens=9, logprobs=True, top_logprobs=5, top_k=1)
    expected = oracle.logits(prompt, oracle.greedy(prompt, 9)).log_softmax(-1).topk(5).values
    found = [other["logprob"] for entry in choice["content"] for other in entry["top_logprobs"]]
    assert all(map(math.isfinite, found)) and found == pytest.approx(expected.flatten().tolist(), abs=2e-4)


def test_template_variables_reach_the_prompt_and_json_follows_the_reasoning(server, hands_off, oracle):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [[1], [2]]}}}
    body = {"messages": HELLO, "response_format": schema, "n": 2, "max_tokens": 12}
    choices, counts = ask(server, CHAT, **body, chat_template_kwargs={"enable_thinking": False})
    assert counts[0] == len(chat_prompt(oracle, HELLO, enable_thinking=False)) and counts[2] == 0
    assert all(json.loads(choice["text"]) in ([1], [2]) and not choice["reasoning"] for choice in choices)

    letter = {str(oracle.tokenizer.convert_tokens_to_ids("z")): 100}  # which the schema would forbid
    choices, counts = ask(server, CHAT, **body, chat_template_kwargs={"enable_thinking": True}, logit_bias=letter)
    assert counts == (len(chat_prompt(oracle, HELLO, enable_thinking=True)), 24, 24)
    assert [(choice["reasoning"], choice["text"]) for choice in choices] == [("z" * 12, "")] * 2


@past_the_router
@pytest.mark.parametrize("stream", [False, True])
def test_mistakes_get_400_under_the_clients_name_for_the_field(server, stream):
    for route, fields, param, code in [
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens", None),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", None),
        (CHAT, {"min_tokens": 9, "max_tokens": 2}, "min_tokens", None),
        (COMPLETIONS, {"logprobs": 10**6}, "logprobs", None),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs", None),
        (CHAT, {"logprobs": True, "top_logprobs": 256, "n": 1024, "max_tokens": 40}, "top_logprobs", None),
        (CHAT, {"logit_bias": {"288": 1}}, "logit_bias", None),
        (CHAT, {"temperature": "warm"}, "temperature", None),
        (COMPLETIONS, {"prompt": [[-1]]}, "prompt", None),
        (CHAT, {"messages": [{"role": "user", "content": "z" * CONTEXT}]}, "messages", "context_length_exceeded"),
        (COMPLETIONS, {"prompt": [5] * (CONTEXT + 1), "max_tokens": 0}, "prompt", "context_length_exceeded"),
    ]:
        response = server.post(route, ASKING[route] | fields | {"stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["param"], error["code"]) == (400, param, code)
        assert error["type"] == "invalid_request_error" and "_new_tokens" not in error["message"]
    error = requests.post(server.url + CHAT, data=b'{"messages": ', timeout=5).json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}


@past_the_router
def test_a_request_may_fill_the_context_and_no_more(server, hands_off):
    prompt = random_prompt(CONTEXT - 1)
    assert ask(server, COMPLETIONS, prompt=prompt, max_tokens=1, return_prompt_token_ids=True)[0][0]["prompt"] == prompt
    for fields in ({"prompt": prompt, "max_tokens": 2}, {"prompt": [*prompt, 5], "max_tokens": 1}):
        response = server.post(COMPLETIONS, fields | {"stream": True})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@past_the_router
def test_tenants_share_no_prefix_on_either_side(server, hands_off, pair, oracle):
    prefill, decode = pair
    prompt = random_prompt(33)

    def work(**tenant):
        before = prefill.computed_tokens(), decode.metric("baton:handoff_tokens_total")
        result = server.post("/generate", greedy(prompt, 2) | tenant).json()
        oracle.check_result(prompt, result, 2)
        return prefill.computed_tokens() - before[0], decode.metric("baton:handoff_tokens_total") - before[1]

    tenants = [
        {},
        {"cache_salt": "a"},
        {"extra_key": "a"},
        {"cache_salt": "a", "extra_key": "b"},
        {"cache_salt": "a\0b"},
    ]
    assert [work(**tenant) for tenant in tenants] == [(32, 32)] * len(tenants)
    assert work(cache_salt="a") == (0, 0)
    assert decode.post("/flush_cache?timeout=5").ok
    assert work(cache_salt="a") == (0, 32)


def test_replies_name_their_weights_and_end_with_a_timeline(server, hands_off):
    *_, earlier, last = events(server.post("/generate", greedy(random_prompt(21), 200) | {"stream": True}))
    assert "timeline" not in earlier["meta_info"]
    assert earlier["meta_info"]["weight_version"] == last["meta_info"]["weight_version"] == "v7"
    metadata = server.post(CHAT, {"model": "m", "messages": HELLO, "max_tokens": 2}).json()["metadata"]
    assert metadata["weight_version"] == "v7"
    for timeline in (last["meta_info"]["timeline"], json.loads(metadata["timeline"])):
        assert {("prefill", True), ("transfer", False)} <= {(each["activity"], each["on_peer"]) for each in timeline}


def test_tokenizing_is_transformers(variants, oracle):
    gateway, texts = variants["gateway"], ["hello <|im_end|>é", "z" * 2 * CONTEXT]
    rows = [oracle.tokenizer.encode(text) for text in texts]
    counted = {"tokens": rows, "count": list(map(len, rows)), "max_model_len": CONTEXT}
    assert gateway.post("/tokenize", {"prompt": texts}).json() == counted
    assert gateway.post("/v1/tokenize", {"prompt": texts[0]}).json()["count"] == len(rows[0])
    chat = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}}
    assert gateway.post("/tokenize", chat).json()["tokens"] == chat_prompt(oracle, HELLO, enable_thinking=True)
    assert gateway.post("/detokenize", {"tokens": rows, "skip_special_tokens": False}).json() == {"text": texts}
    assert gateway.post("/v1/detokenize", {"tokens": rows[0]}).json() == {"text": "hello é"}
    for route, body in [("/tokenize", {}), ("/tokenize", chat | {"prompt": "a"}), ("/detokenize", {"tokens": [288]})]:
        assert gateway.post(route, body).status_code == 400
