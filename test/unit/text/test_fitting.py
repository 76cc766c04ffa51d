"""Whatever a client replays reaches the prompt, under templates with the habits of published ones."""

import copy
import json
import random

import pytest

from baton.server.api.conversation import Message
from baton.server.text.files import TextFiles
from baton.server.text.fitting import render_whole
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError

TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Finds a port."}}]


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so.') }}{% endif %}"


WALKS = "{% for c in m.tool_calls %}{{ c.function.name }}{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}"
TEMPLATES = {
    "shows all": "{{ tools | tojson if tools }}" + each(TURN + CALLS),
    "adds strings": each("{{ '[' + m.role + ']' + m.content }}" + CALLS),
    "calls need null": each(
        "[{{ m.role }}]{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    ),
    "one system, walks arguments": each(
        refusing("m.role == 'system' and not loop.first") + TURN + WALKS + "{% endfor %}{% endfor %}"
    ),
    "last system only": "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}"
    + each("{% if m.role != 'system' %}" + TURN + CALLS + "{% endif %}"),
    "no system": each("{% if m.role != 'system' %}" + TURN + CALLS + "{% endif %}"),
    "short ids, no empty turn": each(
        "{% for c in m.tool_calls %}"
        + refusing("c.id | length != 9")
        + "{% endfor %}"
        + refusing("m.role == 'tool' and m.tool_call_id | length != 9 or not (m.content or m.tool_calls)")
        + TURN
        + CALLS
    ),
    "one call": each(refusing("m.tool_calls | length > 1") + TURN + CALLS),
    "names in ids": each(
        TURN + "{% for c in m.tool_calls %}<{{ c.id }} {{ c.function.arguments | tojson }}>{% endfor %}"
    ),
    "first call, text or reasoning": each(
        refusing("m.tool_calls and m.content and m.thinking")
        + TURN
        + "{{ m.thinking }}"
        + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    ),
    "no calls": each(TURN),
    "no results": each("{% if m.role != 'tool' %}" + TURN + CALLS + "{% endif %}"),
    "only text": each(refusing("m.role == 'tool' or not m.content") + TURN),
}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="tide", id="call_0123456789"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def prompt(source, messages, **options):
    template = ChatTemplate(TextFiles("", chat_templates={"default": TEMPLATES.get(source, source)}))
    plain = [Message.model_validate(message).for_template("") for message in messages]
    untouched = copy.deepcopy(plain)
    text = render_whole(template, plain, **options)
    assert plain == untouched
    return text


def random_chat(rng):
    words = []

    def word():
        words.append(f"word{len(words)}_")
        return words[-1]

    def content():
        return rng.choice([word, lambda: [{"type": "text", "text": word()}]])()

    def arguments():
        forms = [lambda: json.dumps({"a": word()}), lambda: '{"a": "' + word(), lambda: [word()], word, str, list]
        return rng.choice(forms)()

    messages = [says(rng.choice(["system", "developer"]), content()) for _ in range(rng.randrange(3))]
    for _ in range(rng.randint(1, 3)):
        calls = [call(arguments(), word(), f"call_{rng.random()}") for _ in range(rng.randrange(3))]
        messages.append(says("user", content()))
        messages.append(says("assistant", rng.choice([content, str, lambda: None])(), tool_calls=calls))
        messages += [says("tool", content(), tool_call_id=made["id"]) for made in calls]
        messages += [says("system", content()) for _ in range(rng.random() < 0.2)]
    return messages, words


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_word_of_any_chat_is_shown_once(name):
    for seed in range(25):
        messages, words = random_chat(random.Random(seed))
        text = prompt(name, messages, tools=TOOLS, unshown_tools="listed")
        assert [word for word in [*words, "lookup"] if text.count(word) != 1] == [], f"seed {seed}"
        assert "None" not in text and "BATON" not in text


LOOP = [says("user", "When?"), says("assistant", None, tool_calls=[call('{"port": "Brest"}')]), says("tool", "6")]
SYSTEMS = [says("system", "A"), says("developer", "B"), says("user", "c")]
CUT = [says("assistant", "", tool_calls=[call('{"deep": true, "port": "Bre')])]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        *(
            (name, LOOP, '[user]When?[assistant]<tide {"port": "Brest"}>[tool]6')
            for name in ("shows all", "adds strings", "calls need null")
        ),
        ("no calls", LOOP, '[user]When?[assistant][{"name": "tide", "arguments": {"port": "Brest"}}][tool]6'),
        ("no results", LOOP, '[user]When?[assistant]<tide {"port": "Brest"}>[user]6'),
        ("shows all", SYSTEMS, "[system]A[system]B[user]c"),
        ("one system, walks arguments", SYSTEMS, "[system]A\n\nB[user]c"),
        ("one system, walks arguments", [says("system", "")] * 2 + SYSTEMS[2:], "[system][user]c"),
        ("no system", SYSTEMS, "[user]A\n\nB\n\nc"),
        ("one system, walks arguments", CUT, "[assistant]tide deep=True port=Bre"),
    ],
)
def test_a_chat_changes_no_more_than_its_template_needs(name, messages, expected):
    assert prompt(name, messages) == expected


def test_a_result_keeps_the_id_of_its_call():
    source = TEMPLATES["short ids, no empty turn"] + each(" {{ m.tool_call_id or m.tool_calls[0].id }}")
    messages = [says("assistant", "", tool_calls=[call("")]), says("tool", "6", tool_call_id=call("")["id"])]
    *_, of_call, of_result = prompt(source, messages).split()
    assert of_call == of_result and len(of_call) == 9


def two_calls(ids, **more):
    calls = [call("{}", name, id) for name, id in zip("ab", ids, strict=True)]
    return says("assistant", "So.", tool_calls=calls, **more)


@pytest.mark.parametrize(("ids", "answered", "expected"), [("xy", "yx", "b:2 a:1"), ("xx", "xx", "a:1 b:2")])
def test_calls_get_kimis_ids_if_only_those_show_their_names(ids, answered, expected):
    source = each("{{ (m.tool_calls or []) | map(attribute='id') | join(' ') }}{{ m.tool_call_id }}{{ m.content }} ")
    messages = [*LOOP[1:2], two_calls(ids), *(says("tool", "", tool_call_id=id) for id in answered)]
    assert prompt(source, messages).replace("functions.", "") == f"tide:0 a:1 b:2So. {expected} "


def test_a_turn_with_reasoning_text_and_two_calls_fits_a_template_like_gpt_osss():
    results = [says("tool", id.upper(), tool_call_id=id) for id in "yx"]
    text = prompt("first call, text or reasoning", [two_calls("xy", reasoning_content="Hm."), *results])
    assert text == "[assistant]Hm.\n\nSo.<a {}>[tool]X[assistant]<b {}>[tool]Y"


def test_a_template_that_refuses_any_form_gives_its_own_reason():
    with pytest.raises(RequestError, match="Not so"):
        prompt(each(refusing("m.role == 'system'") + TURN), SYSTEMS)


def test_the_final_message_stays_the_one_that_is_continued():
    with pytest.raises(RequestError, match="Not so"):
        prompt("one system, walks arguments", [says("user", "a"), says("system", "b")], continue_final_message=True)


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"documents": [{"title": "Table", "text": "06:10"}]}])
def test_what_cannot_be_shown_is_refused_by_name(options):
    (name,) = options
    assert "[user]c" in prompt("{{ " + name + " }}" + each(TURN), SYSTEMS, **options)
    with pytest.raises(RequestError, match=f"does not show {name}") as caught:
        prompt("no calls", SYSTEMS, **options)
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("fields", "content", "reasoning"),
    [
        ({"content": None, "refusal": "No.", "annotations": [], "audio": None, "tool_calls": []}, "No.", None),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No.", None),
        ({"content": [{"type": "output_text", "text": "a", "annotations": []}, "b"]}, "a\nb", None),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]}, "a", "hm"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]}, "", "hm"),
        ({"content": [{"type": "reasoning", "text": "hm"}, {"type": "redacted_thinking", "data": "x"}]}, "", "hm"),
        ({"content": "a", "reasoning_content": "", "reasoning": "hm"}, "a", "hm"),
        ({"content": "a", "reasoning": {"id": 1}, "function_call": {"name": "", "arguments": ""}}, "a", None),
    ],
)
def test_the_turns_of_other_servers(fields, content, reasoning):
    source = each("{{ [m.content, m.reasoning_content or none, 'tool_calls' in m] | tojson }}")
    assert json.loads(prompt(source, [{"role": "assistant", **fields}])) == [content, reasoning, False]
