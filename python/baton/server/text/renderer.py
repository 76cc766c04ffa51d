"""Renders chats off the event loop, in processes that start when they are needed."""

from typing import Any

import msgspec

from baton.server.subprocess_pool import LimitExceeded, SubprocessPool
from baton.server.text import sandbox
from baton.server.text.files import TextFiles
from baton.server.text.sandbox import Chat, RendererSetup, Rendering
from baton.utils.errors import RequestError

RENDER_LIMIT_S = 2.0


class ChatRenderer:
    def __init__(self, files: TextFiles, limit_s: float = RENDER_LIMIT_S) -> None:
        setup = RendererSetup(TextFiles("", files.special_tokens, files.chat_templates), limit_s)
        self._children = SubprocessPool(sandbox.__name__, setup, Rendering, "renders chats")
        self._excuses = {
            LimitExceeded.TIME: f"The chat template takes more than {limit_s:g} s for this chat.",
            LimitExceeded.MEMORY: "The chat template needs too much memory for this chat.",
        }

    async def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """As `ChatTemplate.render`."""
        rendering = await self._children.ask(Chat(msgspec.json.encode({"messages": messages, **options})))
        if isinstance(rendering, LimitExceeded):
            rendering = Rendering(error=self._excuses[rendering])
        if rendering.error:
            raise RequestError(rendering.error, param=rendering.param)
        return rendering.prompt

    def close(self) -> None:
        self._children.close()
