"""Free host memory, within the limits of this process's cgroups."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.utils.cgroups import own_cgroups, read_lines
from baton.utils.errors import StartupError


class _CgroupFiles(NamedTuple):
    """The files in which a version of cgroups keeps its memory counts. Each includes the groups below."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat; shared memory is in neither list of file pages


_VERSIONS = {
    "cgroup": _CgroupFiles(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def free_host_bytes() -> int:
    """The smallest amount of memory that the host, or any cgroup around this process, has left."""
    rooms: list[int] = [psutil.virtual_memory().available]
    for folder, kind in own_cgroups("memory"):
        with suppress(OSError, ValueError):  # it has no limit
            rooms.append(_room_bytes(folder, _VERSIONS[kind]))
    return max(0, min(rooms))


def check_host_room(size_bytes: int, purpose: str) -> None:
    """Raises if that much host memory is not free. Running out would get the worker killed instead."""
    if size_bytes > (free_bytes := free_host_bytes()):
        raise StartupError(f"{purpose} takes {size_bytes >> 20} MiB of host memory, and {free_bytes >> 20} are free.")


def _room_bytes(folder: Path, version: _CgroupFiles) -> int:
    limit_bytes, used_bytes = (int((folder / name).read_text()) for name in (version.limit, version.usage))
    counts = {name: int(count) for name, count in map(str.split, read_lines(folder / "memory.stat"))}
    # Version 1 also tells the limits above, which a container does not see.
    limit_bytes = min(limit_bytes, counts.get("hierarchical_memory_limit", limit_bytes))
    return limit_bytes - used_bytes + sum(counts.get(name, 0) for name in version.reclaimable)
