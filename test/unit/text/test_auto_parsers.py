import logging
import shutil

import pytest

from baton.config.worker_parser import from_keywords
from baton.parsers.auto import choose_parsers
from baton.server import local
from baton.server.text import defaults
from baton.server.text.files import BUILT_IN_TEMPLATES
from baton.utils.errors import StartupError
from unit.text.replies import CALLS, WRITERS


@pytest.mark.parametrize("variant", [v for v in WRITERS if v.split()[0] not in ("hermes", "llama3")])
def test_a_template_gets_the_parser_of_the_calls_that_it_writes_whatever_the_model_type(variant):
    assert choose_parsers("auto", None, "glm4_moe", WRITERS[variant](CALLS)) == (variant.split()[0], None)


@pytest.mark.parametrize(
    ("model_type", "template", "parsers"),
    [
        ("deepseek_v3", "deepseek-v3-tools", ("deepseekv3", "deepseek-v3")),
        ("deepseek_v32", "deepseek-v31-tools", ("deepseekv31", "deepseek-v3")),
        ("deepseek_v32", "deepseek-v32", ("deepseekv32", "deepseek-v3")),
        ("deepseek_v4", "deepseek-v4", ("deepseekv4", "deepseek-v4")),
        ("deepseek_v3", WRITERS["deepseekv3"](CALLS) + "<think>", ("deepseekv3", "deepseek-r1")),
        ("qwen3", "<tool_call></think>", ("qwen", "qwen3")),
        ("qwen2", "<tool_call>", ("qwen", None)),
        ("llama", "<|start_header_id|>ipython", ("llama3", None)),
        ("gpt_oss", "", ("gpt-oss", "gpt-oss")),
        ("glm_moe_dsa", "", ("glm47", "glm45")),
        ("llama", "{{ messages }}", (None, None)),
    ],
)
def test_the_choice_is_logged(model_type, template, parsers, caplog):
    source = BUILT_IN_TEMPLATES[template].read_text() if template in BUILT_IN_TEMPLATES else template
    with caplog.at_level(logging.INFO):
        assert choose_parsers("auto", "auto", model_type, source) == parsers
    assert all(f"parser is {parser or 'none'}" in caplog.text for parser in parsers)


def test_a_worker_without_a_template_chooses_by_its_built_in_one(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(defaults._TEMPLATES, "llama", "deepseek-v4")
    folder = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    args = from_keywords({"model_path": str(folder), "tool_call_parser": "auto", "reasoning_parser": "auto"})
    _, config, text = local._read_model(args)
    card = local._card(args, config, text)
    assert (card.tool_call_parser, card.reasoning_parser) == ("deepseekv4", "deepseek-v4")


def test_a_named_parser_stays_and_harmony_brings_its_other_half():
    assert choose_parsers("qwen", None, "gpt_oss", "") == ("qwen", None)
    assert choose_parsers(None, "gpt-oss", "llama", "") == ("gpt-oss", "gpt-oss")
    assert choose_parsers("gpt-oss", "auto", "llama", "<think>") == ("gpt-oss", "gpt-oss")
    with pytest.raises(StartupError, match="cannot go with qwen3"):
        choose_parsers("auto", "qwen3", "gpt_oss", "")
