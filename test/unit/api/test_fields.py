"""From the fields of a request to jobs, or to a refusal."""

import pytest

from baton.core.messages import Bootstrap, SamplingParams
from baton.core.tokens import packed_bias
from baton.server.api.chat_request import ChatRequest
from baton.server.api.completions import CompletionRequest
from baton.server.api.native import GenerateRequest
from baton.server.api.parsing import MAX_OBJECTS
from baton.server.api.unsupported import UNSUPPORTED
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE, MINIMAL

NUMBERS = {
    "temperature": 0.5,
    "top_k": 4,
    "top_p": 0.9,
    "min_p": 0.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.1,
}
COMMON = NUMBERS | {
    "n": 2,
    "logit_bias": {"7": -3},
    "stop_token_ids": [9],
    "stop": "end",
    "ignore_eos": True,
    "no_stop_trim": True,
    "skip_special_tokens": False,
}
OPENAI = COMMON | {"max_tokens": 5, "min_tokens": 2, "seed": 0}
NATIVE = {"sampling_params": COMMON | {"max_new_tokens": 5, "min_new_tokens": 2, "sampling_seed": 0}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHANGING = {
    "allowed_token_ids": [0],
    "bad_words": ["a"],
    "grammar": 'root ::= "a"',
    "prompt_logprobs": 0,
    "return_tokens_as_token_ids": True,
    "thinking_token_budget": 0,
    "use_beam_search": True,
    "verbosity": "low",
    "watermark": {"key": "k"},
}
DEFAULTS = {  # as vLLM's and SGLang's own request types fill them in
    **dict.fromkeys(("bad_words", "stop_token_ids"), ()),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output", "return_meta_info"), False),
    **dict.fromkeys(("return_token_offsets", "require_reasoning", "return_flat_raw_top_logprobs"), False),
    **dict.fromkeys(("include_reasoning", "add_generation_prompt", "return_flat_raw_top_logprobs_b64"), True),
    "length_penalty": 1.0,
    "mm_payload": "tensors",
    "top_logprobs": 0,
    "watermark": {"enabled": False},
}


@pytest.mark.parametrize(("path", "fields"), [(GENERATE, NATIVE), (COMPLETIONS, OPENAI), (CHAT, OPENAI)])
def test_every_sampling_field_reaches_the_job(server, path, fields):
    (job,) = server.jobs(path, fields | {"rid": "r", "cache_salt": "tenant"})
    assert job.params == SamplingParams(5, 2, **NUMBERS, logit_bias=packed_bias({7: -3.0}), stop_token_ids=(9,), seed=0)
    assert (job.rid, job.n, job.stop, job.cache_salt) == ("r", 2, ("end",), "tenant")
    assert (job.ignore_eos, job.no_stop_trim, job.skip_special_tokens) == (True, True, False)


@pytest.mark.parametrize(
    ("path", "model"), [(GENERATE, GenerateRequest), (COMPLETIONS, CompletionRequest), (CHAT, ChatRequest)]
)
def test_null_is_absence(server, path, model):
    nulls = dict.fromkeys([*model.model_fields, *OPENAI, *UNSUPPORTED, "max_completion_tokens", "model"])
    fields = {"rid": "r"} | MINIMAL[path]
    assert server.jobs(path, nulls | fields) == server.jobs(path, fields)


def test_the_models_defaults_fill_only_what_a_chat_leaves_unset(server, frontend):
    frontend.reset(sampling_defaults={"temperature": 0.6, "top_k": 20.0, "top_p": 0.8})
    assert server.jobs(COMPLETIONS)[0].params == SamplingParams(max_new_tokens=16)
    assert server.jobs(GENERATE)[0].params == SamplingParams()
    (job,) = server.jobs(CHAT, {"top_p": 1, "max_tokens": 16})
    assert job.params == SamplingParams(max_new_tokens=16, temperature=0.6, top_k=20)
    assert isinstance(job.params.top_k, int)
    (job,) = server.jobs(CHAT, {"top_k": -1, "temperature": 1e-7, "top_p": None, "max_tokens": 128})
    assert job.params == SamplingParams(temperature=0, top_k=0, top_p=0.8)


def test_a_negative_temperature_is_not_mistaken_for_greedy(server):
    assert server.jobs(CHAT, {"temperature": -1})[0].params.temperature == -1


def test_max_completion_tokens_wins(server):
    assert server.jobs(CHAT, {"max_tokens": 50, "max_completion_tokens": 3})[0].params.max_new_tokens == 3


def test_salt_and_extra_key_each_keep_caches_apart(server):
    pairs = [
        ("", ""),
        ("a", ""),
        ("", "a"),
        ("a", "b"),
        ("ab", ""),
        ("a\0b", ""),
        ("1\0ab", ""),
        ("a\0", "b"),
        ("a", "\0b"),
    ]
    salts = {server.jobs(GENERATE, {"cache_salt": salt, "extra_key": key})[0].cache_salt for salt, key in pairs}
    assert len(salts) == len(pairs)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (GENERATE, {"model": None, "log_metrics": True, "return_hidden_states": False, "return_entropy": False}),
        (GENERATE, {"return_logprob": True, "logprob_start_len": -1, "image_data": [None], "lora_path": ""}),
        (GENERATE, {"logprob_start_len": 0, "sampling_params": {"regex": "", "stream_interval": 2, "stop": ""}}),
        (COMPLETIONS, {"echo": False, "logprobs": 1, "best_of": 1, "n": 2, "suffix": "", "made_up": 1}),
        (COMPLETIONS, {"best_of": 2, "n": 2}),
        (GENERATE, {"n": 1, "stop": [], "ignore_eos": False, "skip_special_tokens": True, "temperature": None}),
        (CHAT, {"add_generation_prompt": True, "guided_json": None}),
        (CHAT, {"add_generation_prompt": False, "continue_final_message": True}),
        (CHAT, {"logprobs": False, "top_logprobs": 0, "separate_reasoning": True, "response_format": {"type": "text"}}),
        (CHAT, {"tools": TOOLS, "tool_choice": "none"}),
        *((path, DEFAULTS) for path in (CHAT, COMPLETIONS, GENERATE)),
        (CHAT, {"tools": [], "tool_choice": "auto", "modalities": ["text"]}),
    ],
)
def test_fields_that_change_nothing_pass(server, path, fields):
    assert server.jobs(path, fields)[0].stop == ()


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (GENERATE, {"image_data": "cat.png"}, "image_data"),
        (GENERATE, {"lora_path": [None, "adapter"]}, "lora_path"),
        (GENERATE, {"sampling_params": [{"stop_regex": "a+"}]}, "stop_regex"),
        (GENERATE, {"regex": "a+"}, "regex"),
        (GENERATE, {"response_format": {"type": "json_object"}}, "response_format"),
        (COMPLETIONS, {"tools": TOOLS}, "tools"),
        (COMPLETIONS, {"best_of": 3, "n": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "."}, "suffix"),
        *((GENERATE, {name: value}, name) for name, value in (OPENAI | NATIVE["sampling_params"]).items()),
        (GENERATE, {"temperature": 0}, "temperature"),
        (CHAT, {"max_new_tokens": 5}, "max_new_tokens"),
        (COMPLETIONS, {"input_ids": [0]}, "input_ids"),
        (CHAT, {"require_reasoning": True}, "require_reasoning"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        (CHAT, {"messages": [{"role": "system", "tools": TOOLS}]}, "messages[0].tools"),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 64}}, "thinking.budget_tokens"),
        (CHAT, {"reasoning": {"max_tokens": 64}}, "reasoning.max_tokens"),
        *((path, {name: value}, name) for name, value in CHANGING.items() for path in (CHAT, COMPLETIONS, GENERATE)),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"sampling_params": {"top_k": 1}}, "sampling_params"),
        (COMPLETIONS, {"documents": [{"text": "a"}]}, "documents"),
        (COMPLETIONS, {"top_logprobs": 2}, "top_logprobs"),
        (GENERATE, {"add_special_tokens": False}, "add_special_tokens"),
        (GENERATE, {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        (GENERATE, {"sampling_params": {"beam_width": 2}}, "beam_width"),
        (CHAT, {"return_hidden_states": True}, "return_hidden_states"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    ],
)
def test_unsupported_features_are_refused_by_name(server, path, fields, param):
    error = server.refusal(path, fields | {"stream": True})
    assert (error["param"], error["code"]) == (param, "unsupported_parameter")


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (GENERATE, {"text": None}, "text"),
        (GENERATE, {"input_ids": [1]}, "text"),
        (GENERATE, {"text": None, "input_ids": [[1], [2, "3"]]}, "input_ids[1][1]"),
        (GENERATE, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
        (GENERATE, {"sampling_params": {"seed": 1}}, "sampling_params.seed"),
        (GENERATE, {"sampling_params": [{"top_p": "high"}]}, "sampling_params[0].top_p"),
        (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params"),
        (GENERATE, {"rid": []}, "rid"),
        (GENERATE, {"extra_key": "k" * 1025}, "extra_key"),
        (GENERATE, {"return_logprob": True, "logprob_start_len": 4}, "logprob_start_len"),
        (GENERATE, {"return_logprob": True, "logprob_start_len": -2}, "logprob_start_len"),
        (GENERATE, {"token_ids_logprob": [[1], [2]]}, "token_ids_logprob"),
        (CHAT, {"stream_interval": 0}, "stream_interval"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"max_tokens": True}, "max_tokens"),
        (COMPLETIONS, {"n": 0}, "n"),
        (COMPLETIONS, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [{"role": "user"}] * (MAX_OBJECTS + 1)}, "messages"),
        (CHAT, {"top_logprobs": 5}, "top_logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": TOOLS * 2}, "tools[1].function.name"),
        (CHAT, {"tools": [{"function": {"name": "two words"}}]}, "tools[0].function.name"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        (GENERATE, {"sampling_params": {"json_schema": "{", "ebnf": ""}}, "json_schema"),
        (CHAT, {"bootstrap_host": "prefill"}, "bootstrap_room"),
        (CHAT, {"bootstrap_room": 0}, "bootstrap_host"),
        (CHAT, {"bootstrap_host": "prefill", "bootstrap_room": 2**63}, "bootstrap_room"),
        (CHAT, {"bootstrap_host": "prefill", "bootstrap_room": [1, 2]}, "bootstrap_room"),
        (CHAT, {"bootstrap_host": "prefill/path", "bootstrap_room": 1}, "bootstrap_host"),
    ],
)
def test_mistakes_name_their_field(server, path, fields, param):
    error = server.refusal(path, fields)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


def test_a_huge_batch_is_refused(server):
    assert str(MAX_OBJECTS) in server.refusal(COMPLETIONS, {"prompt": ["a"] * (MAX_OBJECTS + 1)})["message"]


@pytest.mark.parametrize(
    ("path", "fields", "sent", "expected"),
    [
        (GENERATE, {"sampling_params": {"n": 3}}, ("p", 1, 0), [Bootstrap("p", 1, 0)]),
        (CHAT, {"n": 2}, (["p", "p"], [None, None], [5, 6]), [Bootstrap("p", 8998, 5)]),
        (
            COMPLETIONS,
            {"prompt": ["a", "b"], "n": 2},
            (["p", "q"], [1, 2], [5, 9]),
            [Bootstrap("p", 1, 5), Bootstrap("q", 2, 9)],
        ),
        (GENERATE, {"text": ["a", "b"]}, ("p", 1, 2**63 - 1), [Bootstrap("p", 1, 2**63 - 1), Bootstrap("p", 1, 0)]),
        (GENERATE, {}, ("2.2.2.2", 1, 0), [None]),
        (GENERATE, {}, (None, 1, None), [None]),
    ],
)
def test_each_prompt_gets_one_room(server, path, fields, sent, expected):
    bootstrap = dict(zip(("bootstrap_host", "bootstrap_port", "bootstrap_room"), sent, strict=True))
    assert [job.bootstrap for job in server.jobs(path, fields | bootstrap)] == expected
