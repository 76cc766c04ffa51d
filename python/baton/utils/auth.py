"""Authentication secrets: the API keys, and the secret that workers and gateways share."""

import hashlib
import hmac
import logging
import os
from dataclasses import dataclass, field

from msgspec import msgpack

from baton.utils.errors import StartupError
from baton.utils.net import is_loopback

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "BATON_DISAGGREGATION_SECRET"
KEY_VARIABLE = "BATON_API_KEY"
ADMIN_KEY_VARIABLE = "BATON_ADMIN_API_KEY"
COLLECTOR_VARIABLE = "BATON_OTLP_TRACES_ENDPOINT"  # its URL may hold a password or a token


@dataclass(frozen=True)
class Keys:
    """The API key and the admin key. Each is empty if it is not set."""

    user: str = field(default="", repr=False)
    admin: str = field(default="", repr=False)

    def __bool__(self) -> bool:
        return bool(self.user or self.admin)


NO_KEYS = Keys()


@dataclass(frozen=True)
class PeerSecrets:
    """The secrets with which a worker authenticates to other workers and to its own nodes. None is an API key."""

    accepted: tuple[str, ...] = field(default=("",), repr=False)  # a peer must know one; the strongest comes first
    private: str = field(default="", repr=False)  # the one that no client knows, if there is one
    has_keys: bool = False

    @classmethod
    def of(cls, secret: str, keys: Keys) -> "PeerSecrets":
        if secret or not keys:
            return cls((secret,), secret, bool(keys))
        derived = tuple(_derive(key) for key in (keys.admin, keys.user) if key)
        return cls(derived, derived[0] if keys.admin else "", has_keys=True)


def _derive(key: str) -> str:
    """Derives a peer secret from a key. It is slow on purpose, since whoever sees a proof can try keys against it."""
    return hashlib.scrypt(key.encode(), salt=b"baton peers", n=2**14, r=8, p=1).hex()


def peer_secret(flag: str | None) -> str:
    """Returns the disaggregation secret from the flag or the environment, or an empty string."""
    return _read(flag, "--disaggregation-secret", SECRET_VARIABLE)


def read_keys(api_key: str | None, admin_api_key: str | None) -> Keys:
    return Keys(
        _read_key(api_key, "--api-key", KEY_VARIABLE), _read_key(admin_api_key, "--admin-api-key", ADMIN_KEY_VARIABLE)
    )


def take_keys(api_key: str | None, admin_api_key: str | None) -> Keys:
    """Reads the keys and removes them from the environment, so that no child process inherits them."""
    keys = read_keys(api_key, admin_api_key)
    for variable in (KEY_VARIABLE, ADMIN_KEY_VARIABLE):
        os.environ.pop(variable, None)
    return keys


def _read_key(given: str | None, flag: str, variable: str) -> str:
    key = _read(given, flag, variable)
    if not (key.isascii() and key.isprintable()):
        raise StartupError(f"{flag} travels in an HTTP header, so it must be printable ASCII.")
    return key


def _read(given: str | None, flag: str, variable: str) -> str:
    """Reads a secret from its flag, or else from its environment variable."""
    inherited = os.environ.get(variable)
    for name, value in ((flag, given), (variable, inherited)):
        if value is not None and not value.strip():
            raise StartupError(f"{name} is set but empty, so it would guard nothing; give it a value, or leave it out.")
    return (given or inherited or "").strip()  # one that was read from a file ends with a newline


def inherited_collector() -> dict[str, str]:
    """Returns the `otlp_traces_endpoint` setting, if the environment gives it."""
    endpoint = os.environ.get(COLLECTOR_VARIABLE, "").strip()
    return {"otlp_traces_endpoint": endpoint} if endpoint else {}


def secret_environment(secret: str, keys: Keys, collector: str) -> dict[str, str]:
    """Returns variables that pass secrets to a worker. Unlike a command line, other users cannot read them."""
    values = {
        SECRET_VARIABLE: secret,
        KEY_VARIABLE: keys.user,
        ADMIN_KEY_VARIABLE: keys.admin,
        COLLECTOR_VARIABLE: collector,
    }
    return {variable: value for variable, value in values.items() if value}


def warn_if_exposed(host: str, is_guarded: bool) -> None:
    if not is_guarded and not is_loopback(host):
        logger.warning(
            "Listening on %s without --disaggregation-secret or a key: any host that reaches it is trusted", host
        )


def prove(secret: str, role: str, *nonces: bytes) -> bytes:
    """Returns an HMAC that proves knowledge of the secret. The nonces prevent replay, and the role reflection."""
    return hmac.digest(secret.encode(), msgpack.encode((role, *nonces)), "sha256")
