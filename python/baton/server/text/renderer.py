"""Renders chat templates in sandboxed subprocesses, which run this module. Both ends are here.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
"""

from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from baton.server.subprocess_pool import LimitExceeded, SubprocessPool, answer_tasks, enter_sandbox
from baton.server.text.files import TextFiles
from baton.server.text.fitting import render_whole
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError

RENDER_LIMIT_S = 2.0
MAX_MEMORY_BYTES = 2 << 30
MAX_PROMPT_CHARACTERS = 64 << 20
_MAX_REASON_CHARACTERS = 1000


class RendererSetup(Struct, frozen=True):
    """What a rendering process is started with."""

    files: TextFiles
    limit_s: float


class Chat(Struct, frozen=True):
    """A chat to be rendered."""

    arguments: bytes  # those of `render_whole`, in JSON, whose integers have no limit


class Rendering(Struct, frozen=True):
    """A rendered prompt, or why there is none."""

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


class ChatRenderer:
    """The front end's pool of rendering processes, which start when they are needed."""

    def __init__(self, files: TextFiles, limit_s: float = RENDER_LIMIT_S) -> None:
        setup = RendererSetup(msgspec.structs.replace(files, tokenizer_json="", added_tokens=()), limit_s)
        self._children = SubprocessPool(__name__, setup, Rendering, "renders chats")
        self._limit_messages = {
            LimitExceeded.TIME: f"The chat template takes more than {limit_s:g} s for this chat.",
            LimitExceeded.MEMORY: "The chat template needs too much memory for this chat.",
        }

    async def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """Returns the prompt. The options are those of `render_whole`."""
        try:
            chat = Chat(msgspec.json.encode({"messages": messages, **options}))
        except (UnicodeEncodeError, TypeError) as error:  # only a caller in Python can bring such values
            raise RequestError(f"The chat cannot be written as JSON: {error}.", param="messages") from None
        rendering = await self._children.ask(chat)
        if isinstance(rendering, LimitExceeded):
            rendering = Rendering(error=self._limit_messages[rendering])
        if rendering.error:
            raise RequestError(rendering.error, param=rendering.param)
        return rendering.prompt

    def close(self) -> None:
        self._children.close()


if __name__ == "__main__":
    setup = enter_sandbox(RendererSetup, MAX_MEMORY_BYTES)
    answer_tasks(Chat, partial(_render, ChatTemplate(setup.files)), setup.limit_s)
