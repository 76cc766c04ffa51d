"""Baton serves language models with prefill and decode on separate workers."""

from typing import TYPE_CHECKING, Any

from baton.utils.errors import RequestError, StartupError
from baton.utils.version import __version__

if TYPE_CHECKING:
    from baton.api import Engine

__all__ = ["Engine", "RequestError", "StartupError", "__version__"]


def __getattr__(name: str) -> Any:
    # Every process imports this package, and few of them need the front end.
    if name == "Engine":
        from baton.api import Engine

        return Engine
    raise AttributeError(f"module 'baton' has no attribute {name!r}")
