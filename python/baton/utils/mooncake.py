"""Imports Mooncake's modules, for the transport and the store, which share its transfer engine and its settings."""

import ctypes
import importlib
import os
from contextlib import suppress
from typing import Any

_DEFAULT_SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    # Nothing cancels a read, so these decide how long a frozen peer keeps its destination out of use.
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "3",
    "MC_TCP_STATUS_TIMEOUT_SEC": "3",
}
_GLOG_LEVEL_SYMBOL = "_ZN3fLI17FLAGS_minloglevelE"
_GLOG_FATAL = 3
_EXTRAS = "baton-llm[mooncake] (CUDA 13), baton-llm[mooncake-cuda12] or baton-llm[mooncake-cpu]"
_DEBIAN_PACKAGES = {
    "libibverbs.so": "libibverbs1",
    "libmlx5.so": "ibverbs-providers",
    "libnuma.so": "libnuma1",
    "libcurl.so": "libcurl4",
}


def import_mooncake(module: str) -> Any:
    """Imports `engine` or `store`, with short timeouts and a quiet log unless the environment says otherwise."""
    for name, value in _DEFAULT_SETTINGS.items():
        os.environ.setdefault(name, value)
    library: Any = importlib.import_module(f"mooncake.{module}")
    if os.environ["MC_LOG_LEVEL"] == "ERROR":
        # Mooncake's quietest setting still logs each start and each failure, so raise glog's own level.
        with suppress(ValueError):
            ctypes.c_int.in_dll(ctypes.CDLL(library.__file__), _GLOG_LEVEL_SYMBOL).value = _GLOG_FATAL
    return library


def explain_import_error(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Mooncake is not installed: install one of {_EXTRAS}"
    cause = " ".join(str(error).split())
    for library, package in _DEBIAN_PACKAGES.items():
        if library in cause:
            return f"Mooncake needs the system library {library}: install it (on Debian or Ubuntu, {package})"
    return f"Mooncake does not load ({cause}): install the one of {_EXTRAS} that fits this host"
