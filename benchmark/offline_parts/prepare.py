"""Fills the host's kernel caches, so that a figure does not depend on what ran before it.

It imports torch late: every measuring process loads this module, and torch would count in its start and its memory.
"""

import os
import sys
import tempfile
from dataclasses import replace

from common.output import Json, print_table

from baton.errors import StartupError
from offline_parts.driver import Setup, generate, in_fresh_process

_MOST_STARTS = 8
_BUILDS = {"auto": ("fa3", "flashinfer"), "fp8_e4m3": ("flashinfer",)}  # by the cache's type, in order of preference
_BATCH, _PROMPT_TOKENS = 16, 1024  # enough for both prefill and decode to reach FlashInfer


def run(setup: Setup) -> Json:
    """Builds FlashInfer's kernels, which a later start then takes by default."""
    rows = [_build(_with(setup, kv_cache_dtype=cache), backends) for cache, backends in _BUILDS.items()]
    print_table("Attention back ends", rows)
    return {"rows": rows}


def settle(setup: Setup, **flags: str) -> None:
    """Starts the engine until it has no choice of kernels left to measure. A CPU has none."""
    if setup.flags.get("device") == "cpu":
        return
    from baton.layers.tuning import OUT_OF_TIME

    for _ in range(_MOST_STARTS):
        if OUT_OF_TIME not in in_fresh_process(_log_of_a_start, _with(setup, **flags, log_level="info")):
            return
    raise StartupError(f"The engine still had kernels to choose after {_MOST_STARTS} starts.")


def _with(setup: Setup, **flags: str) -> Setup:
    return replace(setup, flags=setup.flags | flags)


def _log_of_a_start(setup: Setup) -> str:
    """The engine's process inherits this one's standard error."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            setup.start_dummy().shutdown()
        finally:
            log.seek(0)
            print(text := log.read(), end="", flush=True)
    return text


def _build(setup: Setup, backends: tuple[str, ...]) -> Json:
    obstacles = in_fresh_process(_obstacles, backends, setup.flags.get("device", "cuda"))
    built = next((name for name in backends if name not in obstacles), None)
    if built is not None:
        in_fresh_process(_serve, _with(setup, attention_backend=built))
    default = in_fresh_process(_serve, setup)
    if built not in (None, default):
        raise StartupError(f"{built} was built, but a start without --attention-backend takes {default}.")
    return {
        "kv_cache_dtype": setup.flags["kv_cache_dtype"],
        "attention_backend": default,
        "not_built": " ".join(obstacles.values()) or None,
    }


def _obstacles(backends: tuple[str, ...], device: str) -> dict[str, str]:
    import torch

    from baton.layers.attention.base import AttentionShape
    from baton.layers.attention.select import choose_attention

    shape, obstacles = AttentionShape(32, 8, 128, torch.bfloat16, torch.bfloat16, scale=1), {}
    for name in backends:
        try:
            choose_attention(name, torch.device(device if torch.cuda.is_available() else "cpu"), [shape])
        except StartupError as error:
            obstacles[name] = str(error)
    return obstacles


def _serve(setup: Setup) -> str:
    with setup.start_dummy() as engine:
        generate(engine, [[token] * setup.scaled(_PROMPT_TOKENS) for token in range(_BATCH)], [4] * _BATCH)
        return str(engine.get_server_info()["attention_backend"])
