"""The threads that ranks get under a container's limit on processor time."""

import pytest

from baton.engine.launch import _environment


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def limit(request, tmp_path, monkeypatch):
    """Sets the quota of this process's group, and that of the group above it, on a host of 16 cores with SMT."""
    monkeypatch.setattr("baton.utils.cgroups.OWN_PROCESS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(32)))
    monkeypatch.setattr("baton.utils.process.CPUS", tmp_path)
    for cpu in range(32):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 16},{cpu % 16 + 16}\n")
    monkeypatch.delenv("OMP_NUM_THREADS")
    names, source = ("cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct") if request.param == 1 else ("", "cgroup2 none rw")
    (tmp_path / "cgroup").write_text(f"3:{names}:/pod/worker\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path}/cpu rw - {source}\n")
    (own := tmp_path / "cpu/pod/worker").mkdir(parents=True)

    def limit(*quotas):
        for folder, quota in zip((own, own.parent), quotas, strict=True):
            files = {"cfs_quota_us": quota or -1, "cfs_period_us": 100_000}
            for name, content in (files if request.param == 1 else {"max": f"{quota or 'max'} 100000"}).items():
                (folder / f"cpu.{name}").write_text(f"{content}\n")

    return limit


@pytest.mark.parametrize(
    ("quotas", "ranks", "threads"),
    [
        ((None, None), 1, "16"),
        ((None, None), 3, "5"),
        ((450_000, None), 1, "4"),
        ((900_000, 600_000), 3, "2"),
        ((50_000, None), 2, "1"),
        ((2_400_000, None), 1, "16"),
    ],
)
def test_threads_stay_within_the_tightest_quota(limit, quotas, ranks, threads):
    limit(*quotas)
    assert _environment(ranks).get("OMP_NUM_THREADS") == threads
