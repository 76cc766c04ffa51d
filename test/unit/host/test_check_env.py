import os
import re
import subprocess
import sys

import pytest

from baton.check_env import PROBES, ibgda_support, rdma_ports, run_probes
from baton.config.worker_parser import WorkerParser
from support.servers import with_doubles

NVIDIA_SMI = r"""#!/bin/sh
case $1 in
  topo) printf '\t\033[4mGPU0\tGPU1\033[0m\nGPU0\t X \tNV18\n\nLegend:\n  X = Self\n' ;;
  *) printf 'index, name, driver_version\n0, NVIDIA H100, 580.65\n' ;;
esac
"""


def test_the_report_outlives_a_library_that_crashes(tmp_path):
    (tmp_path / "deep_ep.py").write_text("import os\nos.kill(os.getpid(), 9)")
    (tmp_path / "mori.py").write_text("print('noise')\nraise OSError('no libamdhip64')")
    (tmp_path / "deep_gemm.py").write_text("raise ImportError('planted')")
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = os.environ | with_doubles(tmp_path) | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"BATON_DISAGGREGATION_SECRET": "hunter2", "NCCL_DEBUG": "INFO"}
    result = subprocess.run([sys.executable, "-m", "baton.check_env"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for line in (
        r"torch +2\.\d+.*",
        r"0, NVIDIA H100, 580.65",
        r"GPU0 +X +NV18",
        r"NCCL_DEBUG +INFO",
        r"fa3 +no: .*needs a CUDA device.*",
        r"torch_native +yes",
        r"tcp +yes",
        r"mori +no: .*no libamdhip64.*baton-llm\[mori\]",
        r"none +yes",
        r"deep_gemm +no: .*planted.*baton-llm\[deepep\]",
        r"deepep +no: loading it crashed \(Killed\)",
    ):
        assert re.search(rf"^ +{line}$", result.stdout, re.MULTILINE), f"{line} is not in\n{result.stdout}"
    assert not any(text in result.stdout for text in ("hunter2", "noise", "Legend", "\x1b"))


@pytest.mark.stage("integration")
def test_probes_go_on_after_one_that_hangs_and_one_that_exits(tmp_path, monkeypatch):
    (tmp_path / "deep_ep.py").write_text("import time\ntime.sleep(600)")
    (tmp_path / "mori.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_probes(["deepep", "mori", "tcp"], timeout_s=5) == {
        "deepep": "no: loading it did not end in 5 s",
        "mori": "no: loading it exited with status 3",
        "tcp": "yes",
    }


def test_every_back_end_has_a_probe():
    usages = [usage for _, flags in WorkerParser().sections() for usage, _ in flags]
    for title, probes in PROBES.items():
        if flag := re.search(r"--[\w-]+", title):
            (usage,) = [usage for usage in usages if usage.startswith(f"{flag[0]} ")]
            assert set(re.findall(r"\w+", usage.split()[-1])) - {"auto"} == probes.keys()


def test_rdma_ports_are_read_from_sysfs(tmp_path):
    assert [name for name, _ in rdma_ports(tmp_path)] == ["devices"]
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    for name, text in {"state": "4: ACTIVE", "link_layer": "InfiniBand", "rate": "400 Gb/sec (4X NDR)"}.items():
        (port / name).write_text(text + "\n")
    assert dict(rdma_ports(tmp_path)) == {"mlx5_0 port 1": "ACTIVE, InfiniBand, 400 Gb/sec (4X NDR), NUMA unknown"}


def test_either_way_to_ibgda_is_found(tmp_path, monkeypatch):
    libraries = {}
    monkeypatch.setattr("baton.check_env.find_library", libraries.get)
    for folder in ("proc/driver/nvidia", "dev"):
        (tmp_path / folder).mkdir(parents=True)
    (driver := tmp_path / "proc/driver/nvidia/params").write_text('EnableStreamMemOPs: 1\nRegistryDwords: ""\n')
    assert re.fullmatch("no: .* lacks /dev/gdrdrv and libgdrapi", ibgda_support(tmp_path))
    (tmp_path / "dev/gdrdrv").touch()
    assert re.fullmatch("no: .* lacks libgdrapi", ibgda_support(tmp_path))
    libraries["gdrapi"] = "libgdrapi.so.2"
    assert ibgda_support(tmp_path) == "yes: by GDRCopy"
    driver.write_text('EnableStreamMemOPs: 1\nRegistryDwords: "PeerMappingOverride=1;"\n')
    assert ibgda_support(tmp_path) == "yes: by the driver's settings"
