"""The HTTP client of `baton status` and `baton chat`. It imports little, so that they start at once."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import ParamSpec
from urllib.parse import urlsplit

from baton.utils.auth import ADMIN_KEY_VARIABLE, KEY_VARIABLE, read_keys
from baton.utils.errors import StartupError

MAX_REPLY_BYTES = 2**25
_LONGEST_TEXT = 500

P = ParamSpec("P")


class Server:
    """The HTTP client for one server. It uses no proxy and follows no redirect, so the key goes nowhere else."""

    def __init__(self, url: str, timeout_s: float) -> None:
        complaint = "The URL must look like http://HOST:PORT, with no user, password or query."
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._path, self.url = parts.path.rstrip("/"), parts.geturl().rstrip("/")
            is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
            if not (is_plain and parts.hostname and parts.port != 0):
                raise StartupError(complaint)
            kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
            self._connection = kind(parts.netloc, timeout=timeout_s)
        except (ValueError, KeyError, HTTPException):
            raise StartupError(complaint) from None
        keys = read_keys(None, None)
        self._headers = {"Authorization": f"Bearer {keys.user or keys.admin}"} if keys else {}

    def get(self, route: str) -> bytes | None:
        """Returns the reply's body, or None if the server has no such route."""
        with self.request("GET", route) as response:
            status, body = response.status, response.read(MAX_REPLY_BYTES)
        if status == 503:
            raise StartupError(f"{self.url} answers 503, as a server does while it starts; see its log.")
        if status not in (200, 404):
            raise self.wrong_server(f"it answers {route} with {status}")
        return body if status == 200 else None

    @contextmanager
    def request(self, method: str, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        """Gives the reply while it arrives. Leaving the block closes the connection, which aborts the request."""
        headers = self._headers | ({"Content-Type": "application/json"} if body else {})
        try:
            with closing(self._connection) as connection:
                connection.request(method, self._path + route, body, headers)
                with connection.getresponse() as response:
                    if response.status in (401, 403):
                        problem = "refuses the key" if self._headers else "needs a key"
                        remedy = f"set {KEY_VARIABLE} or {ADMIN_KEY_VARIABLE} to its own"
                        raise StartupError(f"{self.url} {problem}; {remedy}.")
                    yield response
        except TimeoutError:
            raise StartupError(f"{self.url} did not answer within {self._connection.timeout:g} s.") from None
        except (OSError, UnicodeError) as error:
            reason = escaped(getattr(error, "strerror", None) or str(error))
            raise StartupError(f"Cannot reach {self.url} ({reason}); give the URL of a gateway or a worker.") from None
        except IncompleteRead:
            raise StartupError(f"{self.url} broke off its reply.") from None
        except HTTPException:
            raise self.wrong_server("it does not speak HTTP") from None

    def wrong_server(self, evidence: str) -> StartupError:
        return StartupError(f"{self.url} is not a gateway or a worker of this version of Baton: {evidence}.")


def ignores_broken_pipe(command: Callable[P, int]) -> Callable[P, int]:
    """Lets a command end quietly when its output is closed, as under `head`."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> int:
        try:
            return command(*args, **kwargs)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
            return 0

    return run


def escaped(text: str) -> str:
    """Truncates a server's text, and escapes what could begin a line or control a terminal."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_LONGEST_TEXT])
    return shown + "..." * (len(text) > _LONGEST_TEXT)
