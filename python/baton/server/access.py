"""Who may call which route. A route that is not listed here is an administrator's."""

import hmac
from collections.abc import Sequence
from enum import Enum

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.errors import RequestError
from baton.server.api.http import error_response
from baton.trust import Keys

_OPEN = {"/health", "/health_generate", "/ready", "/readiness", "/ping", "/metrics"}
_FOR_USERS = {
    *("/generate", "/v1/completions", "/v1/chat/completions", "/encode", "/v1/embeddings"),
    *("/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize"),
    *("/v1/models", "/model_info", "/get_model_info", "/server_info", "/get_server_info", "/get_load", "/v1/loads"),
    *("/openapi.json", "/baton/relay", "/baton/text"),
}


class Clearance(Enum):
    ANYONE = "anyone"
    USER = "user"
    ADMIN = "admin"
    FLEET = "fleet"  # adds or removes a gateway's workers, which are sent its prompts and its keys


def clearance(method: str, path: str) -> Clearance:
    path = path.removesuffix("/")  # such a path is redirected
    if path in _OPEN:
        return Clearance.ANYONE
    if path in _FOR_USERS or (method == "GET" and path.startswith("/v1/models/")):
        return Clearance.USER
    if path == "/workers" or path.startswith("/workers/"):
        return Clearance.USER if method == "GET" else Clearance.FLEET
    return Clearance.ADMIN


def accepted_keys(needed: Clearance, keys: Keys, peer_secret: str = "") -> dict[str, str]:
    """By their flags, the least powerful first. Empty if the route is open."""
    user, admin = {"--api-key": keys.user}, {"--admin-api-key": keys.admin}
    preferred = {
        Clearance.ANYONE: [],
        Clearance.USER: [user | admin] if keys.user else [],
        Clearance.ADMIN: [admin, user],
        Clearance.FLEET: [admin, {"--disaggregation-secret": peer_secret}, user],
    }[needed]
    choices = ({flag: key for flag, key in choice.items() if key} for choice in preferred)
    return next(filter(None, choices), {})


class Guard:
    """Refuses a request before any of its body is read."""

    def __init__(self, app: ASGIApp, keys: Keys, peer_secret: str) -> None:
        self._app = app
        self._accepted = {needed: accepted_keys(needed, keys, peer_secret) for needed in Clearance}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        accepted = self._accepted[clearance(scope.get("method", "GET"), scope["path"])]
        if accepted and not _presents(scope["headers"], list(accepted.values())):
            message = f"This route needs the server's {next(iter(accepted))}, as `Authorization: Bearer KEY`."
            refusal = RequestError(message, status=401, code="invalid_api_key")
            app = error_response(refusal, {"www-authenticate": "Bearer"})
        await app(scope, receive, send)


def _presents(headers: Sequence[tuple[bytes, bytes]], keys: Sequence[str]) -> bool:
    scheme, _, token = next((value for name, value in headers if name == b"authorization"), b"").partition(b" ")
    matches = [hmac.compare_digest(token.strip(), key.encode(errors="surrogateescape")) for key in keys]
    return scheme.lower() == b"bearer" and any(matches)
