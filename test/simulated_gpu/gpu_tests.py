"""How each test of the `1-gpu` stage runs on the simulated device. The patterns are searched for in its id."""

import re

CANNOT_RUN = {
    r"flashinfer|fa3": "FlashInfer's and FA3's kernels are CUDA C++",
    r"test_deep_gemm": "DeepGEMM's kernels are CUDA C++",
    r"test_flash_mla|test_cublas_nvfp4": "FlashMLA's and cuBLAS's NVFP4 kernels are CUDA C++",
    r"TestNixl": "NIXL calls the driver from C++",
    r"test_sanitizer": "compute-sanitizer watches a real GPU",
}
# The others run at their real sizes without values, which proves all but their comparisons.
WITH_VALUES = (
    r"unit/.*(gpu-bf16|\[cuda)",
    # Their checks count values.
    r"(delta_state|fused_layers|fused_moe|fused_sample|deals_splits|top_k_chooses|compress_pools|swap_in).*gpu-fp32",
    r"test_transports",
    r"test_features.py::(?!test_sinks)",  # simulated/test_recent_models.py has the like of that one, smaller
    r"test_a_graph_replays_collectives|test_a_side_thread",
)


def why_not(test_id):
    return next((reason for pattern, reason in CANNOT_RUN.items() if re.search(pattern, test_id)), None)


def has_values(test_id):
    return any(re.search(pattern, test_id) for pattern in WITH_VALUES)


def shrink(monkeypatch):
    """To the interpreter's sizes. A float is a tolerance, which goes with the GPU's types."""

    def pick(target, interpreted, on_gpu):
        return on_gpu if isinstance(on_gpu, float) else interpreted

    monkeypatch.setattr("unit.kernels.cases.Target.pick", pick)


def skip_comparisons(monkeypatch):
    """The device itself answers that tensors are equal. These compare on the host."""

    def assert_alike(actual, expected, **tolerances):
        assert map_tensors(describe, actual) == map_tensors(describe, expected)

    def describe(tensor):
        return tensor.shape, tensor.dtype, tensor.device

    from simulated_gpu.operators import map_tensors

    monkeypatch.setattr("torch.testing.assert_close", assert_alike)
    monkeypatch.setattr("support.oracle.Oracle.check_greedy", lambda *arguments: None)
    monkeypatch.setattr("support.oracle.Oracle.errors", lambda oracle, prompt, reply, logprobs: [0.0] * len(reply))
