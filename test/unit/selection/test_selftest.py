"""The selftest's rows for kernels, on the path that a GPU takes."""

import pytest

from baton.config.server_args import ServerArgs
from baton.selection.selector import Selector
from baton.selftest import kernels
from baton.selftest.report import Hardware, Status
from support.planted import plant, wrong_result


@pytest.mark.parametrize("wrong", ["add_rms_norm", "decode_attention"])
def test_a_wrong_kernel_fails_and_the_others_pass(checkpoint, monkeypatch, wrong):
    monkeypatch.setattr("baton.executor.build.choose_own_kernels", lambda *arguments: "triton")
    monkeypatch.setattr(kernels._SelftestSelector, "prove", Selector.prove)
    plant(monkeypatch, **{wrong: wrong_result})
    args = ServerArgs(model_path=str(checkpoint()), device="cpu", chunked_prefill_size=48, max_total_tokens=512)
    rows = list(kernels.check_kernels(args, Hardware("any", False, 1e9, 1e9)))
    assert {(row.check, row.implementation) for row in rows if row.status is Status.FAIL} == {(wrong, "triton")}
    passed = {row.check for row in rows if (row.implementation, row.status) == ("triton", Status.PASS)}
    assert passed >= {"rope_and_cache", "prefill_attention", "silu_and_mul", "sample", "copy_pieces"}
