"""Free host memory, within the limits of this process's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from baton.utils.errors import StartupError

OWN_PROCESS = Path("/proc/self")


class _CgroupFiles(NamedTuple):
    """The files in which a version of cgroups keeps its memory counts. Each includes the groups below."""

    controller: str  # in /proc/self/cgroup, and among the mount's options
    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat; shared memory is in neither list of file pages


_VERSIONS = {
    "cgroup": _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def free_host_bytes() -> int:
    """The smallest amount of memory that the host, or any cgroup around this process, has left."""
    rooms: list[int] = [psutil.virtual_memory().available]
    for folder, version in _own_cgroups():
        with suppress(OSError, ValueError):  # it has no limit
            rooms.append(_room_bytes(folder, version))
    return max(0, min(rooms))


def check_host_room(size_bytes: int, purpose: str) -> None:
    """Raises if that much host memory is not free. Running out would get the worker killed instead."""
    if size_bytes > (free_bytes := free_host_bytes()):
        raise StartupError(f"{purpose} takes {size_bytes >> 20} MiB of host memory, and {free_bytes >> 20} are free.")


def _room_bytes(folder: Path, version: _CgroupFiles) -> int:
    limit_bytes, used_bytes = (int((folder / name).read_text()) for name in (version.limit, version.usage))
    counts = {name: int(count) for name, count in map(str.split, _lines(folder / "memory.stat"))}
    # Version 1 also tells the limits above, which a container does not see.
    limit_bytes = min(limit_bytes, counts.get("hierarchical_memory_limit", limit_bytes))
    return limit_bytes - used_bytes + sum(counts.get(name, 0) for name in version.reclaimable)


def _own_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """This process's cgroup, and those above it that are mounted."""
    memberships = (line.split(":", 2) for line in _lines(OWN_PROCESS / "cgroup"))
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(OWN_PROCESS / "mountinfo"):
        place, _, source = line.partition(" - ")
        (root, mount_point), (kind, *_, options) = place.split()[3:5], source.split()
        version = _VERSIONS.get(kind)
        if version and version.controller in paths and version.controller in ("", *options.split(",")):
            own = paths[version.controller]
            inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from ((Path(mount_point, group), version) for group in (inside, *inside.parents))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
