"""The child process that renders chat templates.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory. Here that
ends only this process, which enforces its own limits and leaves when its input closes.
"""

import resource
import signal
import sys
from typing import Any

import msgspec
from msgspec import Struct

from baton.errors import RequestError
from baton.server.grammars.compiler import receive, send
from baton.server.text.files import TextFiles
from baton.server.text.template import ChatTemplate

MAX_MEMORY_BYTES = 2 << 30
MAX_PROMPT_CHARACTERS = 64 << 20
_MAX_REASON_CHARACTERS = 1000


class Setup(Struct, frozen=True):
    files: TextFiles
    limit_s: float  # of processor time for one chat, so a busy machine refuses no more than an idle one


class Chat(Struct, frozen=True):
    arguments: bytes  # those of `ChatTemplate.render`, in JSON, whose integers have no limit


class Rendering(Struct, frozen=True):
    prompt: str = ""
    error: str = ""
    param: str | None = "messages"


def _serve() -> None:
    if (setup := receive(sys.stdin.buffer, Setup)) is None:
        return
    template = ChatTemplate(setup.files)
    while (chat := receive(sys.stdin.buffer, Chat)) is not None:
        signal.setitimer(signal.ITIMER_PROF, setup.limit_s)  # its signal ends the process
        rendering = _render(template, msgspec.json.decode(chat.arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        send(sys.stdout.buffer, rendering)


def _render(template: ChatTemplate, arguments: dict[str, Any]) -> Rendering:
    try:
        prompt = template.render(**arguments)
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
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MAX_MEMORY_BYTES)):
        soft, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard))
    _serve()
