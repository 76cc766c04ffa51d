"""The confined process that renders chat templates.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
"""

from functools import partial

import msgspec
from msgspec import Struct

from baton.server.subprocess_pool import answer_tasks, confine
from baton.server.text.files import TextFiles
from baton.server.text.fitting import render_whole
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError

MAX_MEMORY_BYTES = 2 << 30
MAX_PROMPT_CHARACTERS = 64 << 20
_MAX_REASON_CHARACTERS = 1000


class RendererSetup(Struct, frozen=True):
    files: TextFiles
    limit_s: float


class Chat(Struct, frozen=True):
    arguments: bytes  # those of `render_whole`, in JSON, whose integers have no limit


class Rendering(Struct, frozen=True):
    prompt: str = ""
    error: str = ""
    param: str | None = "messages"


def _render(template: ChatTemplate, chat: Chat) -> Rendering:
    try:
        prompt = render_whole(template, **msgspec.json.decode(chat.arguments))
    except RequestError as error:
        return Rendering(error=_printable(error.message[:_MAX_REASON_CHARACTERS]), param=error.param)
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        return Rendering(error=f"The chat template made more than {MAX_PROMPT_CHARACTERS} characters.")
    if prompt != _printable(prompt):
        return Rendering(error="The chat template made a lone surrogate.")
    return Rendering(prompt)


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    setup = confine(RendererSetup, MAX_MEMORY_BYTES)
    answer_tasks(Chat, partial(_render, ChatTemplate(setup.files)), setup.limit_s)
