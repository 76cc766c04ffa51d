import openai
import pytest

from baton.core.messages import Finish, FinishReason
from support.logprobs import Logprob
from unit.api.scripted import BOS, CHAT, COMPLETIONS, CONTEXT_LENGTH, EOS, MINIMAL, delta

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

HELLO = MINIMAL[CHAT]["messages"]
LENGTH = Finish(FinishReason.LENGTH)


@pytest.mark.parametrize(
    ("prompt", "ids"),
    [
        ("a", [[BOS, 97]]),
        ([1, 2, 3], [[1, 2, 3]]),
        ([[1, 2], [3]], [[1, 2], [3]]),
        (["a", "b"], [[BOS, 97], [BOS, 98]]),
    ],
)
def test_each_prompt_gets_n_choices_and_counts_once(client, frontend, prompt, ids):
    reply = client.completions.create(model="any", prompt=prompt, n=2)
    assert [list(job.prompt) for job in frontend.jobs] == ids
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (i, f"a{i}", "length") for i in range(2 * len(ids))
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 4 * len(ids))
    assert reply.usage.prompt_tokens_details.cached_tokens == len(ids)


def test_a_joined_chat_stream_equals_the_plain_reply(client):
    request = {"model": "any", "messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2}
    plain = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage) == ([], plain.usage)
    assert all(chunk.usage is None for chunk in chunks[:-1])
    assert [choice.message.content for choice in plain.choices] == ["a0", "a1", "a2"]
    for choice in plain.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [(part.delta.role, part.finish_reason) for part in parts] == [("assistant", None), (None, "length")]


@pytest.mark.parametrize(("path", "kind"), [(COMPLETIONS, "text_completion"), (CHAT, "chat.completion.chunk")])
def test_streams_hold_only_events_with_something_to_say(server, frontend, path, kind):
    frontend.script = [delta(tokens=[1]), delta("a"), delta(tokens=[2], finish=Finish(FinishReason.STOP, "cde"))]
    events = server.events(path)
    assert [(event["object"], event["choices"][0]["matched_stop"]) for event in events] == [(kind, None), (kind, "cde")]
    assert {event["id"] for event in events} == {frontend.jobs[0].rid}


def test_usage_can_come_with_every_event(server):
    events = server.events(CHAT, {"stream_options": {"continuous_usage_stats": True}})
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2]


@pytest.mark.parametrize("prompts", [["x", "y"], [[BOS, 120], [BOS, 121]]])
def test_echo_comes_once_before_each_choice(server, prompts):
    fields = {"prompt": prompts, "echo": True}
    assert [choice["text"] for choice in server.post(COMPLETIONS, fields).json()["choices"]] == ["xa0", "ya1"]
    assert [event["choices"][0]["text"] for event in server.events(COMPLETIONS, fields)] == ["xa", "ya", "1", "0"]


def test_text_offsets_follow_split_characters_and_hidden_tokens(server, frontend):
    one = [Logprob(-1.0)]
    frontend.script = [
        delta(tokens=[0xC3], logprobs=one),
        delta("é", tokens=[0xA9, BOS], logprobs=one * 2),
        delta("z", tokens=[ord("z"), EOS], logprobs=one * 2, finish=LENGTH),
    ]
    plain = server.post(COMPLETIONS, {"logprobs": 0}).json()["choices"][0]["logprobs"]
    streamed = [event["choices"][0]["logprobs"] for event in server.events(COMPLETIONS, {"logprobs": 0})]
    assert plain["text_offset"] == [0, 0, 1, 1, 2]
    assert {key: [item for part in streamed for item in part[key]] for key in plain} == plain


def test_logprobs_are_finite_in_both_formats(client, frontend):
    top = ((0x80, -1.0), (0x81, -2.0), (ord("b"), float("nan")))
    frontend.script = [delta("a", logprobs=[Logprob(float("-inf"), top)], finish=LENGTH)]
    legacy = client.completions.create(model="any", prompt="hi", logprobs=3).choices[0].logprobs
    assert (legacy.tokens, legacy.token_logprobs) == (["a"], [-9999])
    assert legacy.top_logprobs == [{"\ufffd": -1, "b": -9999}]
    chat = client.chat.completions.create(model="any", messages=HELLO, logprobs=True, top_logprobs=3)
    (entry,) = chat.choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.logprob) == ("a", [97], -9999)
    assert [(other.bytes, other.logprob) for other in entry.top_logprobs] == [([128], -1), ([129], -2), ([98], -9999)]


def test_chat_adds_no_special_tokens_and_runs_to_the_end_of_the_context(server):
    (job,) = server.jobs(CHAT)
    assert list(job.prompt) == list(b"user:hi;")
    assert job.params.max_new_tokens == CONTEXT_LENGTH - len(job.prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_that_fills_the_context_is_refused(client, stream):
    messages = [{"role": "user", "content": "x" * (CONTEXT_LENGTH - len("user:;"))}]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=messages, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_messages_reach_the_template_in_plain_form(server, frontend):
    calls = [{"id": "c", "function": {"name": "f", "arguments": text}} for text in ('{"x": 1}', "", "{oops")]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "4"}, {"type": "text", "text": "2"}]},
        {"role": "assistant", "content": "ok", "tool_calls": [], "name": None},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": [{"type": "text", "text": "42"}], "tool_call_id": "c"},
    ]
    server.jobs(CHAT, {"messages": messages})
    system, plain, calling, result = frontend.renderer.messages
    assert system == {"role": "system", "content": "4\n2"}
    assert plain == {"role": "assistant", "content": "ok"}
    assert [call["function"]["arguments"] for call in calling["tool_calls"]] == [{"x": 1}, {}, "{oops"]
    assert result == {"role": "tool", "content": "42", "tool_call_id": "c"}


def test_template_options_are_passed_on(server, frontend):
    fields = {"continue_final_message": True, "chat_template_kwargs": {"think": False}, "reasoning_effort": "low"}
    server.jobs(CHAT, fields)
    assert frontend.renderer.options == {
        "tools": None,
        "add_generation_prompt": False,
        "continue_final_message": True,
        "variables": {"think": False, "reasoning_effort": "low", "thinking": True, "enable_thinking": True},
    }
