"""`baton chat`: a conversation with a running server, on the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

import msgspec
from msgspec import Struct

from baton.cluster.client import MAX_REPLY_BYTES, Server, escaped, ignores_broken_pipe
from baton.utils.errors import RequestError

TIMEOUT_S = 60.0  # of silence; a stream that waits for its first token sends a newline each second
_ROUTE = "/v1/chat/completions"
_GREETING = "Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit ends."
_CONTROLS = {code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class _Delta(Struct):
    """What a chunk adds to the reply."""

    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    """The one choice of a chunk."""

    delta: _Delta
    finish_reason: str | None = None


class _Error(Struct):
    """Why a request was refused, or has failed."""

    message: str


class _Chunk(Struct):
    """An event of the stream, or the body of a refusal."""

    choices: tuple[_Choice, ...] = ()
    error: _Error | None = None


@ignores_broken_pipe
def chat(url: str, system: str | None, fields: dict[str, Any]) -> int:
    """Answers each line of the input. The replies go to stdout, and all else to stderr. `fields` are the route's."""
    server, status = Server(url.rstrip("/").removesuffix("/v1"), TIMEOUT_S), 0  # as an SDK's base URL has it
    if server.get("/v1/models") is None:
        raise server.wrong_server("it has no /v1/models")
    messages = opening = [{"role": "system", "content": system}] if system else []
    for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            messages = opening
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(server, fields | {"messages": asked, "stream": True})]
            except RequestError as error:  # the conversation goes on from before this line
                print(f"error: {escaped(error.message)}", file=sys.stderr)
                status = 1
    return 0 if sys.stdin.isatty() else status


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its editing and history)
    print(_GREETING, file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ").encode(errors="replace").decode()
    print(file=sys.stderr)


def _answer(server: Server, body: dict[str, Any]) -> dict[str, str]:
    """Prints the reply as it comes, and returns its message."""
    content, reasoning, finish = list[str](), list[str](), None
    try:
        for choice in _choices(server, body):
            if text := choice.delta.reasoning_content:
                _show(text, sys.stderr)
                reasoning.append(text)
            if text := choice.delta.content:
                _show("\n" * bool(reasoning and not content), sys.stderr)
                _show(text, sys.stdout)
                content.append(text)
            finish = choice.finish_reason or finish
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        finish = "abort"
    finally:
        _show("\n" * bool(content or reasoning), sys.stdout)
    if finish is None:
        raise RequestError("The reply broke off.")
    if finish != "stop":
        print(f"(The reply was cut off: {escaped(finish)}.)", file=sys.stderr)
    message = {"role": "assistant", "content": "".join(content)}
    return message | {"reasoning_content": "".join(reasoning)} if reasoning else message


def _choices(server: Server, body: dict[str, Any]) -> Iterator[_Choice]:
    with server.request("POST", _ROUTE, msgspec.json.encode(body)) as response:
        for line in iter(lambda: response.readline(MAX_REPLY_BYTES), b""):
            if (data := line.removeprefix(b"data:").strip()) in (b"", b"[DONE]"):
                continue
            try:
                chunk = msgspec.json.decode(data, type=_Chunk)
            except ValueError:
                raise server.wrong_server(f"it answers {_ROUTE} with {response.status} and no chat") from None
            if chunk.error is not None:
                raise RequestError(chunk.error.message)
            yield from chunk.choices


def _show(text: str, stream: TextIO) -> None:
    """Prints a model's text, with control characters escaped on a terminal."""
    print(text.translate(_CONTROLS) if stream.isatty() else text, end="", file=stream, flush=True)
