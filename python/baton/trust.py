"""The secret that workers and gateways share."""

import logging
import os

from baton.net import is_loopback

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "BATON_DISAGGREGATION_SECRET"


def peer_secret(flag: str | None) -> str:
    """Empty if there is none."""
    return flag or os.environ.get(SECRET_VARIABLE, "")


def warn_if_exposed(host: str, secret: str) -> None:
    if not secret and not is_loopback(host):
        logger.warning("Listening on %s without --disaggregation-secret: any host that reaches it is trusted", host)
