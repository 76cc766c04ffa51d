"""Compatibility with SGLang's flags and environment variables that are not fields of `ServerArgs`.

Each is translated into one of Baton's settings, logged as needless, or refused with a reason, so that none is ignored
in silence. A variable that concerns one module, such as SGLANG_HOST_IP, is read in that module.
"""

import logging
import math
from collections.abc import Mapping
from typing import Annotated

import msgspec

from baton.config import sglang_flags
from baton.utils.errors import ErrorCollector, StartupError
from baton.utils.flags import OtherValues, Parser, Settings, Translation, json_object, needless, refused

logger = logging.getLogger(__name__)

# Values of our flags that only SGLang has.
_OTHER_KERNELS = (
    *("fa4", "flashmla", "cutlass_mla", "cutedsl_mla", "tokenspeed_mla", "trtllm_mla", "trtllm_mha", "hpc_ops"),
    *("flex_attention", "intel_amx", "aiter", "wave"),
)
_SPARSE_KERNELS = ("dsa", "dsv4", "nsa", "compressed")
# Like DeepEP, these spread the experts over all ranks of NVIDIA GPUs.
_OTHER_DISPATCHERS = ("deepep_v2", "megamoe", "flashinfer", "flashinfer_megamoe", "flashinfer_nvlink_one_sided", "pplx")
_OTHER_FORMATS = {
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), "modelopt"),
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "w8a8_fp8": "fp8",
}
_OTHER_READERS = ("fastsafetensors", "instanttensor", "runai_streamer", "layered")
_LOG_LEVELS = OtherValues("there is no such level", {"warn": "warning", "critical": "error", "fatal": "error"})
SHARED_VALUES = {  # the gateway has these flags too
    "tool_call_parser": OtherValues("Baton has no such parser"),
    "reasoning_parser": OtherValues("Baton has no such parser"),
    "log_level": _LOG_LEVELS,
    "log_level_http": _LOG_LEVELS,
}
OTHER_VALUES = SHARED_VALUES | {
    "load_format": OtherValues("Baton reads only whole safetensors checkpoints", dict.fromkeys(_OTHER_READERS, "auto")),
    "quantization": OtherValues("Baton has no such format", _OTHER_FORMATS),
    "kv_cache_dtype": OtherValues("Baton's only FP8 format for the KV cache is e4m3"),
    "mamba_ssm_dtype": OtherValues("Baton keeps recurrent state in no such type"),
    "hicache_storage_backend": OtherValues("Baton has no such store"),
    "device": OtherValues("Baton runs only on CPUs and NVIDIA GPUs"),
    "attention_backend": OtherValues("Baton has no such kernels", dict.fromkeys((*_OTHER_KERNELS, *_SPARSE_KERNELS))),
    "moe_a2a_backend": OtherValues("Baton has no such dispatcher", dict.fromkeys(_OTHER_DISPATCHERS, "deepep")),
    "ep_dispatch_algorithm": OtherValues(
        "Baton always takes the experts that the router chose", dict.fromkeys(("static", "lp"), "dynamic")
    ),
    "expert_distribution_recorder_mode": OtherValues("Baton records only sums", {"stat_approx": "stat"}),
    "dllm_algorithm": OtherValues("Baton has no such algorithm"),
    "speculative_algorithm": OtherValues("Baton has no such drafter"),
    "disaggregation_transfer_backend": OtherValues("Baton has no such transport", {"fake": "auto"}),
}

# SGLang's common flags that are needless or refused, each with its reason. `sglang_flags.py` has all the others.
_LEARNT = "workers learn each other's topology when they connect"
_BALANCED = "DP ranks are balanced by token load, and decode finds the prefill rank by itself"
_CHUNKED = "--chunked-prefill-size limits the prefill in a step"
_NEEDLESS_FLAGS = {
    "--trust-remote-code": "Baton never runs code from a model's folder",
    "--tokenizer-mode NAME": "Baton always uses the tokenizers library",
    "--enable-cache-report": "usage always counts cached tokens",
    "--enable-metrics": "/metrics is always on",
    "--max-prefill-tokens N": _CHUNKED,
    "--prefill-max-requests N": _CHUNKED,
    "--schedule-policy NAME": "requests are scheduled by priority and arrival, and reuse any cached prefix",
    "--schedule-conservativeness X": "admission leaves --num-reserved-decode-tokens free for each request",
    "--enable-mixed-chunk": "prefill chunks are always batched with decoding",
    "--radix-eviction-policy NAME": "eviction is always LRU",
    "--hicache-io-backend NAME": "the copy engines move whole pages, beside the steps",
    "--hicache-mem-layout NAME": "a page lies in one piece, on the host as on the device",
    "--hicache-storage-key-scheme NAME": "stored pages serve every topology",
    "--moe-dense-tp-size N": "dense layers are always sharded like attention",
    "--load-balance-method NAME": _BALANCED,
    "--prefill-round-robin-balance": _BALANCED,
    "--nccl-port N": "ranks choose a free port",
    "--sampling-backend NAME": "Baton samples with its own kernel",
    "--grammar-backend NAME": "Baton always uses llguidance",
    "--enable-torch-compile": "Baton's kernels are fused already",
    "--disaggregation-decode-allocation-policy NAME": "decode reserves a prompt's blocks as soon as they fit",
    "--disaggregation-decode-enable-radix-cache": "decode workers always have a prefix cache",
    "--disaggregation-decode-retraction-backup NAME": "a retracted request returns from the host tier, if there is one",
    "--disaggregation-decode-extra-slots N": "a request in KV transfer does not count as running",
    "--disaggregation-decode-polling-interval N": "a finished KV transfer wakes the scheduler, so nothing polls",
    "--optimistic-prefill-attempts N": "prefill is always optimistic, and yields to prompts that decode waits for",
    "--disaggregation-decode-tp N": _LEARNT,
    "--disaggregation-decode-dp N": _LEARNT,
    "--disaggregation-prefill-pp N": _LEARNT,
}

_REFUSED_FLAGS = {
    "--enable-deterministic-inference": sglang_flags.NOT_INVARIANT,
    "--enable-lora": sglang_flags.NO_LORA,
    "--lora-paths PATH...": sglang_flags.NO_LORA,
    "--enable-multimodal": sglang_flags.ONLY_TEXT,
}


# Environment variables.
_PD = "SGLANG_DISAGGREGATION_"
_NIXL_BACKEND, _SAMPLING_MASK = _PD + "NIXL_BACKEND", _PD + "SAMPLING_MASK_MAX_TOKENS"
_ORIGINAL_LOGPROB = "SGLANG_RETURN_ORIGINAL_LOGPROB"

HONOURED_VARIABLES = {
    _ORIGINAL_LOGPROB: "the same as --return-original-logprob",
    _NIXL_BACKEND: "with the nixl transport, anything but UCX is refused",
    _SAMPLING_MASK: "above 0 it is refused: Baton returns no sampling masks",
}

_UNTIMED = "a request waits for as long as its peer is alive"
_HEARTBEATS = "a busy worker still sends heartbeats, and --disaggregation-peer-timeout bounds its silence"
_THREADS = "each transport sizes its own threads and queues"
_HELD = "a KV transfer always holds its blocks until no more bytes can arrive"
_NO_ZMQ = "peers talk over one TCP connection"
_UNSTAGED = "decode reads the pieces that it needs, whatever the two topologies"
_HEALTH = "/health never waits for the engine"
NEEDLESS_VARIABLES = {
    _PD + "BOOTSTRAP_TIMEOUT": _UNTIMED,
    _PD + "WAITING_TIMEOUT": _UNTIMED,
    _PD + "HEARTBEAT_INTERVAL": _HEARTBEATS,
    _PD + "HEARTBEAT_MAX_FAILURE": _HEARTBEATS,
    _PD + "THREAD_POOL_SIZE": _THREADS,
    _PD + "QUEUE_SIZE": _THREADS,
    _PD + "DEFERRED_DECODE_KV_RELEASE": _HELD,
    _PD + "DEFERRED_DECODE_KV_RELEASE_TIMEOUT": _HELD,
    _PD + "PREFILL_RELEASE_DRAIN_TIMEOUT": "decode never uses bytes that it read after prefill had released them",
    _PD + "BOOTSTRAP_LISTEN_BACKLOG": "decode asks the bootstrap server once for a peer, not for each request",
    _PD + "BOOTSTRAP_ENTRY_CLEANUP_INTERVAL": "the bootstrap server keeps nothing for a request",
    _PD + "ENGINE_INIT_TIMEOUT": "a transport that cannot start ends start-up with its own error",
    _PD + "ZMQ_SEND_TIMEOUT": _NO_ZMQ,
    _PD + "ZMQ_MAX_SOCKETS": _NO_ZMQ,
    _PD + "NIXL_BACKEND_PARAMS": "Baton sets up UCX, and UCX's own variables override that",
    _PD + "FORCE_QUERY_PREFILL_DP_RANK": "decode always finds prefill's rank",
    _PD + "ALL_CP_RANKS_TRANSFER": "every rank serves the KV cache that it holds",
    "SGLANG_DISAGG_STAGING_BUFFER": _UNSTAGED,
    "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": _UNSTAGED,
    "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "prefill always offers finished KV cache at once",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "idle connections stay open for 300 s",
    "SGLANG_HEALTH_CHECK_TIMEOUT": _HEALTH,
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": _HEALTH,
}


_NO_DECODE_GRAPHS: Settings = {"disable_cuda_graph": True}
_NO_PREFILL_GRAPHS: Settings = {"cuda_graph_max_prefill_tokens": 0}


def _decode_graphs(backend: str) -> Settings:
    if backend.lower() == "disabled":
        return _NO_DECODE_GRAPHS
    return needless("--cuda-graph-backend-decode", "Baton captures whole steps by default", backend)


def _prefill_graphs(backend: str) -> Settings:
    if backend.lower() == "disabled":
        return _NO_PREFILL_GRAPHS
    return needless("--cuda-graph-backend-prefill", "Baton captures small steps with prompts by default", backend)


_Size = Annotated[int, msgspec.Meta(ge=1)]


class _PhaseGraphs(msgspec.Struct):
    """One phase's part of `--cuda-graph-config`. Its other keys tune SGLang's ways of capturing."""

    backend: str | None = None
    max_bs: _Size | None = None
    bs: list[_Size] | None = None


class _GraphConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The value of `--cuda-graph-config`."""

    decode: _PhaseGraphs = msgspec.field(default_factory=_PhaseGraphs)
    prefill: _PhaseGraphs = msgspec.field(default_factory=_PhaseGraphs)


def _graph_config(text: str) -> Settings:
    complaint = """--cuda-graph-config must be a JSON object, like '{"decode": {"max_bs": 32}}'"""
    try:
        config = msgspec.convert(json_object(text, complaint + "."), _GraphConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"{complaint} ({error}).") from None
    settings: Settings = {}
    for phase, limit, without_graphs in (
        (config.decode, "cuda_graph_max_bs", _NO_DECODE_GRAPHS),
        (config.prefill, "cuda_graph_max_prefill_tokens", _NO_PREFILL_GRAPHS),
    ):
        if phase.backend == "disabled":
            settings |= without_graphs
        elif largest := max(phase.bs) if phase.bs else phase.max_bs:
            settings[limit] = largest
    logger.warning("--cuda-graph-config sets only whether each phase has graphs, and their largest size.")
    return settings


def _eagle_topk(branches: int) -> Settings:
    if branches < 1:
        raise StartupError(f"--speculative-eagle-topk must be at least 1, not {branches}.")
    if branches > 1:
        logger.warning("--speculative-eagle-topk %d runs as a chain, like 1", branches)
    return {}


def _host_receive(threshold: float) -> Settings:
    name = "--disaggregation-decode-host-receive-threshold"
    note = "a hand-off waits for room in the KV pool"
    return refused(name, note, threshold) if threshold < 1 else needless(name, note, threshold)


# SGLang's other spellings of our flags, each with its help and its translation.
_OTHER_SPELLINGS: dict[str, tuple[str, Translation]] = {
    "--cuda-graph-backend-decode NAME": (
        "disabled means --disable-cuda-graph; other values have no effect",
        _decode_graphs,
    ),
    "--cuda-graph-backend-prefill NAME": (
        "disabled means --cuda-graph-max-prefill-tokens 0; other values have no effect",
        _prefill_graphs,
    ),
    "--disable-piecewise-cuda-graph": (
        "the same as --cuda-graph-max-prefill-tokens 0",
        lambda _: _NO_PREFILL_GRAPHS,
    ),
    "--cuda-graph-bs-decode --cuda-graph-bs N...": (
        "the largest value sets --cuda-graph-max-bs; Baton chooses the sizes below it",
        lambda sizes: {"cuda_graph_max_bs": max(sizes)},
    ),
    "--cuda-graph-bs-prefill N...": (
        "the largest value sets --cuda-graph-max-prefill-tokens",
        lambda sizes: {"cuda_graph_max_prefill_tokens": max(sizes)},
    ),
    "--enable-deepep-moe": ("the same as --moe-a2a-backend deepep", lambda _: {"moe_a2a_backend": "deepep"}),
    "--disaggregation-decode-enable-offload-kvcache": (
        "the same as --enable-hierarchical-cache, with which a decode worker keeps and stores its replies' KV cache",
        lambda _: {"enable_hierarchical_cache": True},
    ),
    "--speculative-eagle-topk N": (
        "EAGLE's branching factor; Baton drafts a chain and no tree, so every value runs as 1",
        _eagle_topk,
    ),
    "--disaggregation-decode-host-receive-threshold X": (
        "1 means off and is accepted; a lower value is refused",
        _host_receive,
    ),
    "--disable-decode-cuda-graph": ("the same as --disable-cuda-graph", lambda _: _NO_DECODE_GRAPHS),
    "--disable-prefill-cuda-graph": ("the same as --cuda-graph-max-prefill-tokens 0", lambda _: _NO_PREFILL_GRAPHS),
    "--cuda-graph-config JSON": (
        "under decode and prefill, the keys backend, max_bs and bs mean what the flags of those names do",
        _graph_config,
    ),
    "--attention-data-parallel-size N": ("the same as --attn-dp-size", lambda size: {"attn_dp_size": size}),
    "--hierarchical-sparse-attention-extra-config JSON": (
        "the same as --hisparse-config",
        lambda text: {"hisparse_config": text},
    ),
}


def add_sglang_flags(parser: Parser) -> None:
    parser.add_spellings("SGLang's other spellings", _OTHER_SPELLINGS)
    parser.add_needless(_NEEDLESS_FLAGS)
    parser.add_refused(_REFUSED_FLAGS)
    parser.add_foreign(sglang_flags.NEEDLESS, sglang_flags.REFUSED)


def settings_from_environment(environment: Mapping[str, str], flags: Settings) -> Settings:
    """Returns the settings that SGLang's variables give, and reports the needless and refused ones."""
    values = {name: value.strip() for name, value in environment.items() if value.strip()}  # empty counts as unset
    for name, note in NEEDLESS_VARIABLES.items():
        if name in values:
            needless(name, note, values[name])
    settings: Settings = {}
    with (errors := ErrorCollector()).collect():
        with errors.catch():
            if _SAMPLING_MASK in values and _number(values, _SAMPLING_MASK):
                refused(_SAMPLING_MASK, "Baton returns no sampling masks", None)
        with errors.catch():
            if _NIXL_BACKEND in values:
                _check_nixl_backend(values[_NIXL_BACKEND], flags)
        if _ORIGINAL_LOGPROB in values:
            settings["return_original_logprob"] = _truth(values, _ORIGINAL_LOGPROB)
    return settings


def _check_nixl_backend(backend: str, flags: Settings) -> None:
    note = "Baton runs NIXL only over UCX"
    if backend.upper() != "UCX" and flags.get("disaggregation_transfer_backend") == "nixl":
        refused(f"{_NIXL_BACKEND}={backend}", note, backend)
    needless(_NIXL_BACKEND, note, backend)


def _number(values: Mapping[str, str], name: str) -> float:
    try:
        number = float(values[name])
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise StartupError(f"{name} must be a number, and not negative; it is {values[name]!r}.")
    return number


def _truth(values: Mapping[str, str], name: str) -> bool:
    word = values[name].lower()
    if word not in ("1", "true", "yes", "y", "0", "false", "no", "n"):
        raise StartupError(f"{name} must be true or false, not {values[name]!r}.")
    return word[0] in "1ty"
