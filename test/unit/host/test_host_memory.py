"""Free memory under cgroups, from files in the kernel's formats."""

from types import SimpleNamespace

import pytest

from baton.device import host_memory
from baton.utils.errors import StartupError

MIB = 1 << 20
HOST_MIB = 100_000
NO_LIMIT = {1: 9223372036854771712, 2: "max"}


class Cgroups:
    def __init__(self, folder, version):
        self._folder, self._version = folder, version

    def join(self, path, mounted="/"):
        """A host of version 1 also mounts other controllers, and an empty tree of version 2."""
        place = f"{mounted} {self._folder}/memory rw,relatime shared:9"
        if self._version == 1:
            groups = f"4:memory:{path}\n1:cpu,cpuacct:/other\n0::/\n"
            mounts = f"40 36 0:36 {place} - cgroup cgroup rw,memory\n41 36 0:37 / /none rw - cgroup2 cgroup2 rw\n"
        else:
            groups, mounts = f"0::{path}\n", f"40 36 0:36 {place} - cgroup2 cgroup2 rw,nsdelegate\n"
        (self._folder / "cgroup").write_text(groups)
        (self._folder / "mountinfo").write_text("27 1 8:1 / / rw - ext4 /dev/root rw\n" + mounts)

    def add(self, path, limit_mib, used_mib, cache_mib=0, shared_mib=0, more=""):
        """What is used includes the other two."""
        limit, half = NO_LIMIT[self._version] if limit_mib is None else limit_mib * MIB, cache_mib * MIB // 2
        if self._version == 1:
            files = {"limit_in_bytes": limit, "usage_in_bytes": used_mib * MIB}
            stat = f"inactive_file 0\ntotal_cache {(cache_mib + shared_mib) * MIB}\n"
            stat += f"total_inactive_file {half}\ntotal_active_file {half}\n"
        else:
            files = {"max": limit, "current": used_mib * MIB}
            stat = f"file {(cache_mib + shared_mib) * MIB}\ninactive_file {half}\nactive_file {half}\n"
        (folder := self._folder / "memory" / path).mkdir(parents=True, exist_ok=True)
        for name, content in (files | {"stat": stat + more}).items():
            (folder / f"memory.{name}").write_text(f"{content}".strip() + "\n")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def cgroups(request, tmp_path, monkeypatch):
    monkeypatch.setattr("baton.utils.cgroups.OWN_PROCESS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_MIB * MIB))
    return Cgroups(tmp_path, request.param)


def free_mib():
    return host_memory.free_host_bytes() / MIB


def test_other_processes_and_shared_memory_count_and_the_page_cache_does_not(cgroups):
    cgroups.join("/")
    cgroups.add("", 8000, used_mib=7900, cache_mib=2000, shared_mib=1000)
    assert free_mib() == 2100
    host_memory.check_host_room(2100 * MIB, "This")
    with pytest.raises(StartupError, match="This takes 2101 MiB of host memory, and 2100 are free"):
        host_memory.check_host_room(2101 * MIB, "This")


@pytest.mark.parametrize(("own_limit_mib", "free"), [(None, 500), (4000, 500), (1200, 200), (900, 0)])
def test_the_tightest_of_nested_limits_holds(cgroups, own_limit_mib, free):
    cgroups.join("/pod/worker")
    cgroups.add("pod", 4000, used_mib=3500)
    cgroups.add("pod/worker", own_limit_mib, used_mib=1000)
    cgroups.add("other", 10, used_mib=10)
    assert free_mib() == free


def test_a_container_may_have_only_its_own_group_mounted(cgroups):
    cgroups.join("/docker/abc/worker", mounted="/docker/abc")
    cgroups.add("", 4000, used_mib=1000)
    cgroups.add("worker", 2000, used_mib=500)
    assert free_mib() == 1500


@pytest.mark.parametrize("cgroups", [1], indirect=True)
def test_version_1_tells_of_a_limit_above_the_mount(cgroups):
    cgroups.join("/pod/worker", mounted="/pod/worker")
    cgroups.add("", None, used_mib=1000, more=f"hierarchical_memory_limit {3000 * MIB}")
    assert free_mib() == 2000


def test_without_a_tighter_limit_the_host_decides(cgroups):
    assert free_mib() == HOST_MIB
    cgroups.join("/worker")
    for limit_mib in (None, 2 * HOST_MIB):
        cgroups.add("worker", limit_mib, used_mib=1000)
        assert free_mib() == HOST_MIB
