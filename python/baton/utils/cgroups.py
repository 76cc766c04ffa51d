"""The cgroups around this process, and their limit on processor time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_PROCESS = Path("/proc/self")

_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def own_cgroups(controller: str) -> Iterator[tuple[Path, str]]:
    """This process's cgroup and those above it that are mounted, each with its kind: `cgroup` or `cgroup2`."""
    memberships = (line.split(":", 2) for line in read_lines(OWN_PROCESS / "cgroup"))
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in read_lines(OWN_PROCESS / "mountinfo"):
        place, _, source = line.partition(" - ")
        (root, mount_point), (kind, *_, options) = place.split()[3:5], source.split()
        name = {"cgroup": controller, "cgroup2": ""}.get(kind)  # version 2 has one tree for all controllers
        if name in paths and name in ("", *options.split(",")):
            own = paths[name]
            inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from ((Path(mount_point, group), kind) for group in (inside, *inside.parents))


def cpu_quota() -> float:
    """How many cores' worth of time this process may use, as a container's limit sets it."""
    quotas = [math.inf]
    for folder, kind in own_cgroups("cpu"):
        with suppress(OSError, ValueError):  # it has no limit
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[kind]).split())
            quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def read_lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
