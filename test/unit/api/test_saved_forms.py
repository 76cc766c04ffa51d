"""Bodies and files as editors and other programs really save them give what clean ones give."""

import json

import pytest
import requests

from baton.server.text.files import TextFiles, read_text_files
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError, StartupError
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE
from unit.text.replies import END, text_files

BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "café\n€"}], "max_tokens": 4, "n": 2, "temperature": 1},
    COMPLETIONS: {"prompt": "café", "logprobs": 1, "seed": 3, "max_tokens": 4},
    GENERATE: {"text": "café", "priority": 2, "sampling_params": {"max_new_tokens": 4, "top_k": 20}},
}
TEMPLATE = "{% for m in messages %}\né {{ m.content + '\n' }}{{ eos_token }}\n{% endfor %}\n"
CHAT_TURN = [{"role": "user", "content": "hi"}]


def from_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.parametrize("path", BODIES)
def test_a_body_means_the_same_however_it_is_written(server, path):
    body = BODIES[path] | {"rid": "r"}
    expected = server.jobs(path, body)
    for data in (
        from_windows(json.dumps(body, indent="\t", ensure_ascii=False) + "\n"),
        json.dumps(body, sort_keys=True),
        json.dumps(json.loads(json.dumps(body), parse_int=float)),
    ):
        assert requests.post(server.url + path, data=data, timeout=10).ok
        assert server.frontend.jobs == expected


def test_a_fraction_is_no_count(server):
    assert server.refusal(CHAT, {"max_tokens": 4.5})["param"] == "max_tokens"


def test_a_tokenizer_and_a_template_from_windows_give_the_same_prompt(tmp_path):
    config = json.dumps({"eos_token": END}, indent=2)
    files = {"tokenizer.json": text_files().tokenizer_json, "tokenizer_config.json": config, "chat.jinja": TEMPLATE}
    for name, text in files.items():
        (tmp_path / name).write_bytes(from_windows(text))
    assert ChatTemplate(read_text_files(tmp_path, tmp_path / "chat.jinja")).render(CHAT_TURN) == f"é hi\n{END}\n"


def test_an_empty_template_is_named_as_the_cause(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "chat.jinja").write_text("\n")
    with pytest.raises(StartupError, match=r"chat\.jinja is empty"):
        read_text_files(tmp_path, tmp_path / "chat.jinja")
    with pytest.raises(RequestError, match="no default chat template"):
        ChatTemplate(TextFiles("", chat_templates={"default": ""})).render(CHAT_TURN)
