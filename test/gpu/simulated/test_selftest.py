"""The parts of `baton selftest` on the simulated device, whose times mean nothing."""

import pytest

from baton.config.server_args import ServerArgs
from baton.selftest import models
from baton.selftest.parts import SelftestPart, run_part
from baton.selftest.report import Hardware, Status

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

HARDWARE = Hardware("any", True, 1e12, 1e14)


@pytest.fixture
def run(new_host, monkeypatch):
    def run(part, has_values):
        for name, value in new_host(has_values=has_values).environment().items():
            monkeypatch.setenv(name, value)
        outcome = run_part(part)
        assert {row.status for row in outcome.rows} <= {Status.PASS}, (outcome.rows, outcome.log)
        return outcome

    return run


def test_the_limits_are_the_gpus(run):
    hardware = run(SelftestPart("hardware", "auto", ServerArgs(model_path="none")), has_values=False).hardware
    assert hardware.is_gpu and "H100 (sm_90)" in hardware.device


def test_the_kernels_that_only_a_gpu_has_are_checked_and_timed(run, tmp_path):
    args = models.worker_settings(ServerArgs(model_path="none"), models.built_in(tmp_path, True)["deepseek_v3"], True)
    rows = run(SelftestPart("kernels", "deepseek_v3", args, HARDWARE), has_values=False).rows
    timed = {(row.check, row.implementation) for row in rows if row.speed}
    assert {("fp8_linear", "cublas"), ("fused_gemm_fp8", "triton"), ("mla_decode_attention", "triton")} <= timed
    assert {("kernel_launch", "overlapped"), ("step_launch", "graph")} <= {(r.check, r.implementation) for r in rows}


def test_so_are_those_of_sparse_attention_and_4_bit_weights(run, tmp_path):
    args = models.worker_settings(ServerArgs(model_path="none"), models.built_in(tmp_path, True)["deepseek_v4"], True)
    rows = run(SelftestPart("kernels", "deepseek_v4", args, HARDWARE), has_values=False).rows
    timed = {row.check for row in rows if row.speed and row.implementation == "triton"}
    assert {"index_scores", "top_k", "sparse_attention", "compress", "stream_weights", "quantized_linear"} <= timed


def test_pages_are_read_over_cuda_ipc(run):
    assert run(SelftestPart("transport", "cuda_ipc", ServerArgs(model_path="none")), has_values=True).rows


def test_a_hand_off_with_checksums_and_graphs(run, checkpoint):
    small = ServerArgs(model_path="none", max_total_tokens=96, chunked_prefill_size=24, cuda_graph_max_bs=2)
    (row,) = run(
        SelftestPart("hand-off", "auto", models.worker_settings(small, checkpoint(), True), HARDWARE), True
    ).rows
    assert row.note.startswith("23 tokens")
