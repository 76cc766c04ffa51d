"""The mixed requests with FP8 weights and cache, beside the same engine without."""

from benchmark.common.output import Json, print_table
from benchmark.offline.driver import Setup, fill_kernel_caches, in_fresh_process
from benchmark.offline.standard import Workloads

_FP8_FLAGS = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}


def run(setup: Setup) -> Json:
    fill_kernel_caches(setup)
    fill_kernel_caches(setup, **_FP8_FLAGS)
    plain, fp8 = (in_fresh_process(_measure, setup, flags) for flags in ({}, _FP8_FLAGS))
    speedup = fp8["offline_tok_s"] / plain["offline_tok_s"]
    print_table(f"Mixed requests: FP8 has {speedup:.2f} times the speed", [plain, fp8])
    return {"rows": [plain, fp8], "speedup": speedup}


def _measure(setup: Setup, flags: Json) -> Json:
    with setup.start_dummy(**flags) as engine:
        workloads, settings = Workloads(engine, setup), engine.get_server_info()
        workloads.warm_up()
        # The first run may compile a kernel for a size of step that only this workload has.
        workloads.mixed()
        if not engine.flush_cache():
            raise RuntimeError("The cache could not be flushed between the two runs.")
        elapsed_s, work = workloads.mixed()
    names = "dtype", "quantization", "kv_cache_dtype", "attention_backend"
    return {**{name: settings[name] for name in names}, "offline_tok_s": work.samples / elapsed_s}
