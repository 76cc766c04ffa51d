"""HTTP helpers for the server under test, which need not be Baton."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp

from baton.utils.errors import StartupError

_ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=60)
_POLL_S = 0.5
_QUOTED_CHARACTERS = 300


def checked_url(url: str) -> str:
    """Validates a server's URL, and removes the /v1 that OpenAI's clients put in a base URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    raise StartupError(f"{url!r} is not a server's URL; write it like http://127.0.0.1:30000.")


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """Each request gets a connection of its own: one from a pool may be closed by the server just as it is reused."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(),
    )


def quoted(text: bytes) -> str:
    return " ".join(text.decode(errors="replace").split())[:_QUOTED_CHARACTERS]


async def refusal(response: aiohttp.ClientResponse) -> str:
    hint = " (check --api-key)" if response.status == HTTPStatus.UNAUTHORIZED else ""
    return f"status {response.status}{hint}: {quoted(await response.read())}"


async def listed_models(session: aiohttp.ClientSession, url: str, wait_s: float) -> list[str]:
    """Waits until the server is ready, and returns its models. A server without /v1/models gives an empty list."""
    deadline_s = asyncio.get_running_loop().time() + wait_s
    while True:
        try:
            async with session.get(f"{url}/v1/models", timeout=_ANSWER_TIMEOUT) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise StartupError(f"{url} answered with {await refusal(response)}")
                if response.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    return await _names(response)
                obstacle = await refusal(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            obstacle = str(error) or "it gave no answer"
        if asyncio.get_running_loop().time() >= deadline_s:
            raise StartupError(f"{url} is not ready: {obstacle}")
        await asyncio.sleep(_POLL_S)


async def _names(response: aiohttp.ClientResponse) -> list[str]:
    try:
        return [str(card["id"]) for card in (await response.json(content_type=None))["data"]]
    except (ValueError, LookupError, TypeError):
        return []


async def flush_cache(session: aiohttp.ClientSession, url: str) -> None:
    try:
        async with session.post(f"{url}/flush_cache", timeout=_ANSWER_TIMEOUT) as response:
            if response.status != HTTPStatus.OK:  # a router answers 206 if only some of its workers did it
                raise StartupError(f"{url}/flush_cache answered with {await refusal(response)}")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"{url}/flush_cache gave no answer: {error!r}") from None
