"""Time from the start of a process to its first reply, with cold kernel caches and with warm ones."""

import os
import tempfile
import time
from pathlib import Path

from benchmark.common.output import Json, print_table
from benchmark.offline.driver import Setup, fill_kernel_caches, in_fresh_process
from benchmark.offline.standard import first_reply_s

_CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
)


def run(setup: Setup) -> Json:
    with tempfile.TemporaryDirectory() as caches:
        starts = {"cold": in_fresh_process(_measure_cold, setup, Path(caches), time.monotonic())}
    fill_kernel_caches(setup)
    starts["warm"] = in_fresh_process(_measure, setup, time.monotonic())
    print_table("Start to first reply", [{"kernel caches": name, **start} for name, start in starts.items()])
    return starts


def _measure_cold(setup: Setup, caches: Path, spawned_s: float) -> Json:
    for variable in _CACHE_VARIABLES:
        (caches / variable).mkdir(exist_ok=True)
        os.environ[variable] = str(caches / variable)
    return _measure(setup, spawned_s)


def _measure(setup: Setup, spawned_s: float) -> Json:
    with setup.start_dummy() as engine:
        seconds = first_reply_s(engine, spawned_s)
        return {"seconds": seconds, "attention_backend": engine.get_server_info()["attention_backend"]}
