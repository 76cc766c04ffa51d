"""Authentication: which key each route needs, and the middleware that checks it."""

import hmac
from collections.abc import Iterator, Sequence
from enum import Enum

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.server.api.http import ErrorResponse
from baton.utils.auth import Keys
from baton.utils.errors import RequestError

IS_ADMIN = "baton.is_admin"  # in a scope: the caller has the admin key, or the server has no keys


class AuthLevel(Enum):
    """The key that a route needs."""

    ANYONE = "anyone"
    USER = "user"
    FLUSH = "flush"  # an administrator's, but sglang-router shows workers only the API key
    ADMIN = "admin"
    # Adds or removes a gateway's workers, which are sent its prompts and its keys. The value is an OpenAPI tag.
    WORKERS = "fleet"


# A path that has no method stands for all of them.
_TABLE = {
    AuthLevel.ANYONE: ("/health", "/health_generate", "/ready", "/readiness", "/ping", "/metrics"),
    AuthLevel.USER: (
        *("/generate", "/v1/completions", "/v1/chat/completions", "/encode", "/v1/embeddings", "/abort_request"),
        *("/v1/responses", "/v1/responses/*", "/v1/messages", "/v1/messages/count_tokens"),
        *("/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize"),
        *("/v1/models", "GET /v1/models/*", "/model_info", "/get_model_info", "/get_weight_version"),
        *("/server_info", "/get_server_info", "/get_load", "/v1/loads", "/openapi.json"),
        *("GET /workers", "GET /workers/*", "/baton/relay", "/baton/text"),
    ),
    AuthLevel.FLUSH: ("/flush_cache",),
    AuthLevel.ADMIN: (
        *("/pause_generation", "/continue_generation", "/start_profile", "/stop_profile", "/pd_role_switch"),
        *("/update_weights_from_disk", "/update_weights_from_distributed", "/update_weight_version"),
        *("/update_weights_from_tensor", "/begin_weight_update", "/end_weight_update", "/post_process_weights"),
        *("/init_weights_update_group", "/destroy_weights_update_group"),
        *("/release_memory_occupation", "/resume_memory_occupation", "/hicache/storage-backend/clear"),
        *(f"/{action}_expert_distribution_record" for action in ("start", "stop", "dump")),
    ),
    AuthLevel.WORKERS: ("POST /workers", "DELETE /workers/*"),
}
_ROUTES = {route: needed for needed, routes in _TABLE.items() for route in routes}
_FOLDERS = tuple({route.split()[-1].removesuffix("*") for route in _ROUTES if route.endswith("*")})


def listed_auth_level(method: str, path: str) -> AuthLevel | None:
    path = path.removesuffix("/")  # such a path is redirected
    path = next((folder + "*" for folder in _FOLDERS if path.startswith(folder)), path)
    return _ROUTES.get(f"{method} {path}") or _ROUTES.get(path)


def auth_level(method: str, path: str) -> AuthLevel:
    return listed_auth_level(method, path) or AuthLevel.ADMIN


def needs_admin_key(what: str) -> RequestError:
    message = f"{what} needs the admin key: the server must have an --admin-api-key, and the request must show it."
    return RequestError(message, status=403, code="admin_key_required")


class AuthMiddleware:
    """ASGI middleware that checks API keys, and refuses a request before any of its body is read."""

    def __init__(self, app: ASGIApp, keys: Keys, peer_secret: str, is_worker: bool) -> None:
        self._app = app
        self._keys = keys
        self._peer_secret = peer_secret
        self._users_flush = is_worker and not keys.admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tokens = list(_tokens(scope["headers"]))
        scope[IS_ADMIN] = not self._keys or _is_among(self._keys.admin, tokens)
        app = self._refusal(auth_level(scope.get("method", "GET"), scope["path"]), tokens, scope[IS_ADMIN]) or self._app
        await app(scope, receive, send)

    def _refusal(self, needed: AuthLevel, tokens: Sequence[bytes], is_admin: bool) -> ASGIApp | None:
        if needed is AuthLevel.WORKERS and self._peer_secret and not self._keys:
            return None if _is_among(self._peer_secret, tokens) else _unauthorized("--disaggregation-secret")
        if needed is AuthLevel.ANYONE or is_admin:
            return None
        is_user = _is_among(self._keys.user, tokens)
        if needed is AuthLevel.USER or (needed is AuthLevel.FLUSH and self._users_flush):
            return None if is_user or not self._keys.user else _unauthorized("--api-key")
        return ErrorResponse(needs_admin_key("This route")) if is_user else _unauthorized("--admin-api-key")


def _unauthorized(flag: str) -> ASGIApp:
    message = f"This route needs the server's {flag}, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return ErrorResponse(RequestError(message, status=401, code="invalid_api_key"), {"www-authenticate": "Bearer"})


def _tokens(headers: Sequence[tuple[bytes, bytes]]) -> Iterator[bytes]:
    """Yields the keys that a request shows: one for each kind of header, so that it cannot try many."""
    values = dict(reversed(headers))
    scheme, _, token = values.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield token.strip()
    yield values.get(b"x-api-key", b"").strip()


def _is_among(key: str, tokens: Sequence[bytes]) -> bool:
    return bool(key) and any(hmac.compare_digest(token, key.encode(errors="surrogateescape")) for token in tokens)
