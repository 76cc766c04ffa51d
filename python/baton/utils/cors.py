"""The flag for CORS origins, under vLLM's name and sglang-router's."""

import json
import re

from baton.utils.errors import StartupError
from baton.utils.flags import Parser

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)


def add_routers_spelling(parser: Parser, group: str) -> None:
    usage, help = "--cors-allowed-origins ORIGIN...", "the same as --allowed-origins"
    parser.add_flag(group, usage, help, lambda origins: {"allowed_origins": ",".join(origins)})


def read_origins(text: str | None) -> tuple[str, ...]:
    if not (text := (text or "").strip()):
        return ()
    try:
        items = json.loads(text) if text.startswith("[") else text.split(",")
    except ValueError:
        items = [text]
    origins = tuple(str(item).strip().lower().removesuffix("/") for item in items)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise StartupError(f"--allowed-origins has {origin!r}; list origins like https://example.com:8443, or *.")
    return origins
