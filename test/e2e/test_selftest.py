"""`baton selftest` on a CPU. How long anything takes is not tested."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from baton.selection.kernels import CONTRACTS
from support.servers import with_doubles

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

BROKEN = """
import os, sys
if "baton.selftest.parts" in sys.orig_argv:
    from baton.layers.attention.torch_native import NativeAttention
    from baton.disaggregation.transports.tcp import TcpTransport

    right = NativeAttention.decode
    NativeAttention.decode = lambda *a, **k: lambda *inputs, attend=right(*a, **k): -attend(*inputs)
    TcpTransport.connect = lambda *arguments: os.abort()
"""


@pytest.fixture
def selftest(tmp_path):
    def run(*flags, env=None):
        command = [sys.executable, "-m", "baton.cli", "selftest", "--json", tmp_path / "report.json", *flags]
        done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"} | (env or {}), capture_output=True)
        report = json.loads((tmp_path / "report.json").read_text())
        return done, report, {(row["check"], row["implementation"]): row for row in report["rows"]}

    return run


def test_every_kernel_each_transport_and_a_hand_off(selftest):
    done, report, rows = selftest()
    assert (done.returncode, report["passed"], report["logs"]) == (0, True, {}), done.stderr.decode()
    passed = {key: row for key, row in rows.items() if row["status"] == "pass"}
    only_on_gpus = {"fp8_linear", "quantize_tokens", "run_masked_experts"}
    assert {check for check, _ in passed} >= set(CONTRACTS) - only_on_gpus | {"gemm", "hand-off"}
    assert {f"{kind}{phase}_attention" for kind in ("", "window_", "mla_") for phase in ("prefill", "decode")} <= {
        check for check, _ in passed
    }
    assert {name for check, name in passed if check == "transport"} == {"tcp", "mooncake", "mooncake_tcp", "nixl"}
    assert all(row["speed"]["seconds"] > 0 for (check, _), row in passed.items() if check != "hand-off")
    assert rows["transport", "cuda_ipc"]["status"] == "absent"
    assert {("packed_linear", "cpp"), ("decode_attention", "cpp"), ("step_launch", "graph")} <= passed.keys()
    table = done.stdout.decode().splitlines()
    assert all(any(line.split()[:3] == [*key, row["status"]] for line in table) for key, row in rows.items())


def test_a_diffusion_model_passes(selftest, diffusion):
    done, report, _ = selftest("--model", diffusion().folder)
    assert done.returncode == 0 and any(row["check"] == "hand-off" for row in report["rows"]), done.stdout


def test_it_goes_on_after_a_wrong_kernel_and_a_crash(selftest, checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN)
    env = with_doubles(tmp_path) | {"BATON_API_KEY": "as on a host that serves", "BATON_DISAGGREGATION_SECRET": "too"}
    env["BATON_SKIP_LIBRARIES"] = "cpp"  # or the hand-off's workers would remember that it differs from the reference
    done, report, rows = selftest("--model", checkpoint("gemma3"), "--admin-api-key=admin", env=env)
    failures = {key: row["note"] for key, row in rows.items() if row["status"] == "FAIL"}
    assert (done.returncode, report["passed"], report["models"]) == (1, False, [str(checkpoint("gemma3"))])
    assert "crashed (Aborted)" in failures.pop(("transport", "tcp"))
    assert {check for check, _ in failures} == {"decode_attention", "window_decode_attention"}
    assert all("differs from the reference" in note for note in failures.values())
    assert rows["transport", "nixl"]["status"] == rows["hand-off", "auto"]["status"] == "pass"


@pytest.mark.stage("cpu")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "/no/such/folder"], "There is no folder"),
        (["--model", str(Path(__file__).parent)], "config.json"),
        (["--json", "/no/such/folder/report.json"], "Cannot write"),
        (["--tp", "2"], "on one rank"),
    ],
)
def test_a_mistake_ends_it_before_any_check(flags, cause):
    done = subprocess.run([sys.executable, "-m", "baton.cli", "selftest", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr and "Checking" not in done.stderr
