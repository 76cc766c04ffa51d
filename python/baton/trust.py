"""The secrets of a server: the one that workers and gateways share, and the keys of its API."""

import logging
import os
from dataclasses import dataclass, field

from baton.errors import StartupError
from baton.net import is_loopback

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "BATON_DISAGGREGATION_SECRET"
KEY_VARIABLE = "BATON_API_KEY"
ADMIN_KEY_VARIABLE = "BATON_ADMIN_API_KEY"


@dataclass(frozen=True)
class Keys:
    """Each is empty if there is none."""

    user: str = field(default="", repr=False)
    admin: str = field(default="", repr=False)


NO_KEYS = Keys()


def peer_secret(flag: str | None) -> str:
    """Empty if there is none."""
    return flag or os.environ.get(SECRET_VARIABLE, "")


def take_keys(api_key: str | None, admin_api_key: str | None) -> Keys:
    """From the flags, or else out of the environment, so that no child process inherits them."""
    return Keys(
        _take_key(api_key, "--api-key", KEY_VARIABLE), _take_key(admin_api_key, "--admin-api-key", ADMIN_KEY_VARIABLE)
    )


def _take_key(given: str | None, flag: str, variable: str) -> str:
    inherited = os.environ.pop(variable, None)
    key = (given or inherited or "").strip()  # one that was read from a file ends with a newline
    if not key and (given, inherited) != (None, None):
        logger.warning("%s is empty, so it is not asked for", flag)
    if not (key.isascii() and key.isprintable()):
        raise StartupError(f"{flag} travels in an HTTP header, so it must be printable ASCII.")
    return key


def secret_environment(secret: str, keys: Keys) -> dict[str, str]:
    """For a worker. Every user of a host can read a command line, and only its owner an environment."""
    values = {SECRET_VARIABLE: secret, KEY_VARIABLE: keys.user, ADMIN_KEY_VARIABLE: keys.admin}
    return {variable: value for variable, value in values.items() if value}


def warn_if_exposed(host: str, secret: str) -> None:
    if not secret and not is_loopback(host):
        logger.warning("Listening on %s without --disaggregation-secret: any host that reaches it is trusted", host)
