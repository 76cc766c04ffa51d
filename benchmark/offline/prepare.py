"""Fills the host's kernel caches, so that a figure does not depend on what ran before it.

Torch is imported late: every measuring process loads this module, and torch would count in its start and its memory.
"""

from dataclasses import replace

from baton.utils.errors import StartupError
from benchmark.common.output import Json, print_table
from benchmark.offline.driver import Setup, generate, in_fresh_process

_BATCH, _PROMPT_TOKENS = 16, 1024  # enough for both prefill and decode to reach FlashInfer


def run(setup: Setup) -> Json:
    """Builds FlashInfer's kernels, which a later start then takes for decode by default."""
    rows = [_build(_with(setup, kv_cache_dtype=cache)) for cache in ("auto", "fp8_e4m3")]
    print_table("Attention back ends", rows)
    return {"rows": rows}


def fill_kernel_caches(setup: Setup, **flags: str) -> None:
    """Starts an engine once, as a first start compiles, checks and autotunes its kernels. A CPU has none."""
    if setup.flags.get("device") != "cpu":
        in_fresh_process(_start, _with(setup, **flags))


def _with(setup: Setup, **flags: str) -> Setup:
    return replace(setup, flags=setup.flags | flags)


def _start(setup: Setup) -> None:
    setup.start_dummy().shutdown()


def _build(setup: Setup) -> Json:
    if (lack := in_fresh_process(_obstacle, setup.flags.get("device", "cuda"))) is None:
        in_fresh_process(_serve, _with(setup, attention_backend="flashinfer"))
    default = in_fresh_process(_serve, setup)
    if lack is None and default != "flashinfer":
        raise StartupError(f"flashinfer was built, but a start without --attention-backend decodes with {default}.")
    return {
        "kv_cache_dtype": setup.flags["kv_cache_dtype"],
        "decode_attention": default,
        "not_built": lack and f"flashinfer {lack}.",
    }


def _obstacle(device: str) -> str | None:
    import torch

    from baton.device.platforms import has_gpu, platform_of
    from baton.layers.attention.backends import obstacle

    return obstacle("flashinfer", platform_of(torch.device(device if has_gpu() else "cpu")))


def _serve(setup: Setup) -> str:
    with setup.start_dummy() as engine:
        generate(engine, [[token] * setup.scaled(_PROMPT_TOKENS) for token in range(_BATCH)], [4] * _BATCH)
        return str(engine.get_server_info()["kernels"]["decode_attention"]["implementation"])
