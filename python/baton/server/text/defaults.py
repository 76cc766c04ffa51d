"""The chat template and the parsers that a model gets without their being named."""

import logging

from msgspec.structs import replace

from baton.parsers.auto import choose_parsers
from baton.server.text.files import BUILT_IN_TEMPLATES, TextFiles
from baton.server.types import ModelCard

logger = logging.getLogger(__name__)

# By model type. These checkpoints come with code that builds their prompts, which Baton does not run.
_TEMPLATES = {"deepseek_v32": "deepseek-v32", "deepseek_v4": "deepseek-v4"}


def with_template(text: TextFiles, model_type: str) -> TextFiles:
    """Adds Baton's own template for the model, unless the model or --chat-template has brought one."""
    if model_type not in _TEMPLATES or any(map(str.strip, text.chat_templates.values())):
        return text
    logger.info("The model has no chat template, so the built-in %s is used", name := _TEMPLATES[model_type])
    return replace(text, chat_templates={"default": BUILT_IN_TEMPLATES[name].read_text(encoding="utf-8")})


def with_parsers(card: ModelCard, text: TextFiles) -> ModelCard:
    """The card with the parsers that its own, which are still the flags' values, stand for."""
    templates = "\n".join(text.chat_templates.values())
    tool_calls, reasoning = choose_parsers(card.tool_call_parser, card.reasoning_parser, card.model_type, templates)
    return replace(card, tool_call_parser=tool_calls, reasoning_parser=reasoning)
