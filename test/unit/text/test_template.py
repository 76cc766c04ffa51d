import copy
import json

import pytest
from transformers import AutoTokenizer

from baton.server.text.files import TextFiles, read_text_files
from baton.server.text.template import ChatTemplate
from baton.server.text.tokenizer import Tokenizer
from baton.utils.errors import RequestError, StartupError

CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [{"name": "f", "arguments": {"é": 1}}]},
    {"role": "assistant", "content": " It is "},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "a < b & 'é'"}}]


def template_of(source):
    return ChatTemplate(TextFiles("", chat_templates={"default": source}))


def render_both(folder, source, messages, variables=None, **options):
    (folder / "chat_template.jinja").write_text(source)
    untouched = copy.deepcopy(messages)
    ours = ChatTemplate(read_text_files(folder)).render(messages, variables=variables, **options)
    assert messages == untouched
    options = {"add_generation_prompt": "continue_final_message" not in options} | options | (variables or {})
    return ours, AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    "source",
    [
        "{{ tools | tojson }}{{ tools | tojson(indent=2, ensure_ascii=True) }}{{ messages | tojson }}",
        "{{ tools | tojson(separators=(',', ':'), sort_keys=True) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m.content }}|\n"
        "  {% if m.tool_calls %}{% break %}{% endif %}\n{% endfor %}\n\n",
        "{% set x = 1 %}{% for m in messages %}\n {% generation %}\n{% set x = 2 %}{{ m.role }}\n"
        " {% endgeneration %}\n{{ x }}{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
        "{{ strftime_now('%Y') | length }}{{ eos_token }}{{ pad_token }}{{ bos_token is defined }}{{ documents }}",
        "{{ enable_thinking }} {{ add_generation_prompt }} {{ messages[0].content }}",
    ],
)
def test_renders_as_transformers_does(byte_level_folder, source):
    variables = {"enable_thinking": False, "pad_token": "mine"}
    ours, theirs = render_both(byte_level_folder, source, CHAT, variables, tools=TOOLS)
    assert ours == theirs


@pytest.mark.parametrize(
    ("shown", "content"),
    [("m.content", " It is "), ("m.content | trim", " It is "), ("m.content", "")],
)
def test_continues_the_final_message_as_transformers_does(byte_level_folder, shown, content):
    source = "{% for m in messages %}[{{ " + shown + " }}]{% endfor %}{{ '>' if add_generation_prompt }}"
    messages = [{"role": "assistant", "content": content}] * 2
    ours, theirs = render_both(byte_level_folder, source, messages, continue_final_message=True)
    assert ours == theirs


def test_a_chat_has_one_bos_and_so_has_a_completion(sentencepiece_folder):
    (sentencepiece_folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    files = read_text_files(sentencepiece_folder)
    tokenizer = Tokenizer(files)
    assert tokenizer.encode(ChatTemplate(files).render(CHAT), add_special_tokens=False).count(1) == 1
    assert tokenizer.encode("ab").count(1) == 1


def test_where_the_template_comes_from(sentencepiece_folder, tmp_path):
    folder = sentencepiece_folder

    def rendered(override=None):
        template = ChatTemplate(read_text_files(folder, override))
        return template.render(CHAT), template.render(CHAT, tools=TOOLS)

    def configure(chat_template):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat_template}))

    with pytest.raises(RequestError, match="--chat-template"):
        rendered()
    configure("key")
    assert rendered() == ("key", "key")
    configure([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}])
    assert rendered() == ("plain", "tools")
    (folder / "chat_template.jinja").write_text("file")
    assert rendered() == ("file", "file")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tool file")
    assert rendered() == ("file", "tool file")
    with pytest.raises(StartupError, match=r"mine\.jinja"):
        rendered(tmp_path / "mine.jinja")
    (tmp_path / "mine.jinja").write_text("mine")
    assert rendered(tmp_path / "mine.jinja") == ("mine", "mine")


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", {}, "concatenate"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ messages.pop() }}", {}, "unsafe"),
        ("text", {"continue_final_message": True}, "drops the final message"),
        ("text", {"variables": {"messages": []}}, "template variable"),
        ("text", {"messages": []}, "at least one"),
        ("text", {"messages": CHAT[:2], "continue_final_message": True}, "no text"),
    ],
)
def test_a_failure_is_a_bad_request(source, options, said):
    with pytest.raises(RequestError, match=said):
        template_of(source).render(**{"messages": CHAT} | options)


@pytest.mark.parametrize("source", ["{% for m in messages %}", "{{ 1 | no_such_filter }}", "{% break %}"])
def test_a_template_that_does_not_compile_stops_start_up(source):
    with pytest.raises(StartupError, match="does not compile") as caught:
        template_of(source)
    assert "\n" not in str(caught.value)
