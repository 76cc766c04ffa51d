"""How much of the host's memory this process may still take."""

from pathlib import Path

import psutil

from baton.errors import StartupError


def free_host_bytes() -> int:
    free_bytes: int = psutil.virtual_memory().available
    try:
        container_bytes = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free_bytes
    return min(free_bytes, container_bytes - int(psutil.Process().memory_info().rss))


def check_host_room(size_bytes: int, purpose: str) -> None:
    """Running out would get the worker killed, where an error lets it go on."""
    if size_bytes > (free_bytes := free_host_bytes()):
        raise StartupError(f"{purpose} takes {size_bytes >> 20} MiB of host memory, and {free_bytes >> 20} are free.")
