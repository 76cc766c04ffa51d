from pathlib import Path

import pytest

from baton.server.api.conversation import Message
from baton.server.text.files import BUILT_IN_TEMPLATES, TextFiles, read_text_files
from baton.server.text.template import ChatTemplate
from baton.utils.errors import StartupError
from unit.text.replies import CALLS, WRITERS, deepseek

USER, ASSISTANT, END = map(deepseek, ["User", "Assistant", "end of sentence"])
TURN = Message.model_validate(
    {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": value}} for name, value in CALLS]}
).for_template("")


@pytest.fixture
def template(sentencepiece_folder):
    by_name = read_text_files(sentencepiece_folder, Path("deepseek-v3-tools"))
    assert by_name == read_text_files(sentencepiece_folder, BUILT_IN_TEMPLATES["deepseek-v3-tools"])
    return ChatTemplate(by_name)


def says(role, content):
    return {"role": role, "content": content}


def test_a_plain_chat_is_as_deepseek_writes_it(template):
    messages = [says("system", "S"), says("user", "a"), says("assistant", "b"), says("system", "T"), says("user", "c")]
    assert template.render(messages) == f"<s>S\n\nT{USER}a{ASSISTANT}b{END}{USER}c{ASSISTANT}"


def test_a_tool_turn_is_replayed_as_the_model_wrote_it(template):
    tools = [{"type": "function", "function": {"name": "get"}}]
    prompt = template.render([says("user", "a"), TURN, says("tool", "1"), says("tool", "2")], tools=tools)
    instructions, conversation = prompt.split(USER)
    outputs = "\n".join(f"{deepseek('tool output begin')}{text}{deepseek('tool output end')}" for text in "12")
    outputs = deepseek("tool outputs begin") + outputs + deepseek("tool outputs end")
    assert '{"name": "get"}' in instructions
    assert conversation == f"a{ASSISTANT}{WRITERS['deepseekv3'](CALLS)}{END}{outputs}"
    later = [says("user", "a"), TURN, says("tool", "1"), says("tool", "2"), says("assistant", "b"), says("user", "c")]
    assert template.render(later, tools=tools) == f"{prompt}b{END}{USER}c{ASSISTANT}"


def test_an_unknown_template_is_told_the_built_in_ones(sentencepiece_folder):
    with pytest.raises(StartupError, match="deepseek-v3-tools"):
        read_text_files(sentencepiece_folder, Path("chatml"))


def test_a_template_may_take_arguments_for_text():
    source = "{{ '(' + messages[0].tool_calls[1].function.arguments + ')' }}"
    assert ChatTemplate(TextFiles("", chat_templates={"default": source})).render([TURN]) == "({})"
