from pathlib import Path

import pytest

from baton.server.api.conversation import Message
from baton.server.text.defaults import with_template
from baton.server.text.files import BUILT_IN_TEMPLATES, TextFiles, read_text_files
from baton.server.text.fitting import render_whole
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


BOS = TextFiles("", {"bos_token": "<s>"})
TOOLS = [{"type": "function", "function": {"name": "get", "description": "Gets.", "parameters": {}}}]
THOUGHT = {"reasoning_content": "Hm."}


def rendered(model_type, messages, tools=None, **variables):
    return render_whole(ChatTemplate(with_template(BOS, model_type)), messages, tools=tools, variables=variables)


def test_only_a_model_without_a_template_gets_a_built_in_one():
    own = TextFiles("", chat_templates={"default": "own"})
    assert with_template(own, "deepseek_v32") == own
    assert with_template(BOS, "deepseek_v3") == BOS


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize(
    ("variables", "switch"), [({}, "</think>"), ({"thinking": True}, "<think>"), ({"enable_thinking": True}, "<think>")]
)
def test_earlier_reasoning_is_dropped_and_late_instructions_move_to_the_start(model_type, variables, switch):
    messages = [says("user", "a"), says("assistant", "b") | THOUGHT, says("user", "c"), says("system", "S")]
    expected = f"<s>S{USER}a{ASSISTANT}</think>b{END}{USER}c{ASSISTANT}{switch}"
    assert rendered(model_type, messages, **variables) == expected


def test_deepseek_v32_keeps_the_reasoning_of_its_calls_until_the_user_speaks():
    loop = [says("user", "a"), TURN | THOUGHT, says("tool", "1"), says("tool", "2")]
    calls = WRITERS["deepseekv32"](CALLS)
    results = "\n\n<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n"
    instructions, conversation = rendered("deepseek_v32", loop, TOOLS, thinking=True).split(USER)
    assert instructions.endswith(
        '<functions>\n{"name": "get", "description": "Gets.", "parameters": {}}\n</functions>\n'
    )
    assert conversation == f"a{ASSISTANT}<think>Hm.</think>{calls}{END}{results}<think>"
    later = rendered("deepseek_v32", [*loop, says("assistant", "b"), says("user", "c")], TOOLS, thinking=True)
    assert later.split(USER)[1] == f"a{ASSISTANT}</think>{calls}{END}{results}</think>b{END}"


def test_deepseek_v4_keeps_all_reasoning_beside_tools_and_puts_results_in_the_order_of_their_calls():
    turn = TURN | THOUGHT | {"tool_calls": [c | {"id": id} for c, id in zip(TURN["tool_calls"], "xy", strict=True)]}
    results = [says("tool", id.upper()) | {"tool_call_id": id} for id in "yx"]
    prompt = rendered("deepseek_v4", [says("user", "a"), turn, *results, says("user", "c")], TOOLS, thinking=True)
    assert prompt.split(USER)[1:] == [
        f"a{ASSISTANT}<think>Hm.</think>{WRITERS['deepseekv4'](CALLS)}{END}",
        f"<tool_result>X</tool_result>\n\n<tool_result>Y</tool_result>\n\nc{ASSISTANT}<think>",
    ]


@pytest.mark.parametrize(("effort", "start"), [("low", "S"), ("high", "Absolute maximum"), ("max", "Beyond maximum")])
def test_deepseek_v4_is_told_its_effort_before_its_instructions(effort, start):
    prompt = rendered("deepseek_v4", [says("system", "S"), says("user", "a")], thinking=True, reasoning_effort=effort)
    assert prompt.removeprefix("<s>").removeprefix("Reasoning Effort: ").startswith(start)


def test_deepseek_v31_lists_its_tools_and_replays_its_calls(sentencepiece_folder):
    template = ChatTemplate(read_text_files(sentencepiece_folder, Path("deepseek-v31-tools")))
    instructions, conversation = template.render([says("user", "a"), TURN, says("tool", "1")], tools=TOOLS).split(USER)
    output = f"{deepseek('tool output begin')}1{deepseek('tool output end')}"
    assert "\n\n### get\nDescription: Gets.\n\nParameters: {}\n\n" in instructions
    assert conversation == f"a{ASSISTANT}</think>{WRITERS['deepseekv31'](CALLS)}{END}{output}"
    assert template.render([says("user", "a")], variables={"thinking": True}) == f"<s>{USER}a{ASSISTANT}<think>"


def test_an_unknown_template_is_told_the_built_in_ones(sentencepiece_folder):
    with pytest.raises(StartupError, match="deepseek-v3-tools"):
        read_text_files(sentencepiece_folder, Path("chatml"))


def test_a_template_may_take_arguments_for_text():
    source = "{{ '(' + messages[0].tool_calls[1].function.arguments + ')' }}"
    assert ChatTemplate(TextFiles("", chat_templates={"default": source})).render([TURN]) == "({})"
