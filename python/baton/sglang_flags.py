"""SGLang's flags and values that are not Baton's own: each stands for one that is, is needless, or is refused."""

from baton.flags import OtherValues, Parser, Settings, needless, refused

_OTHER_KERNELS = ("fa4", "flashmla", "cutlass_mla", "trtllm_mla", "trtllm_mha", "flex_attention", "intel_amx")
_OTHER_READERS = ("fastsafetensors", "runai_streamer", "layered")
_LOG_LEVELS = OtherValues("there is no such level", {"warn": "warning", "critical": "error", "fatal": "error"})
OTHER_VALUES = {
    "load_format": OtherValues("Baton reads only whole safetensors checkpoints", dict.fromkeys(_OTHER_READERS, "auto")),
    "quantization": OtherValues("Baton has kernels only for 16 bits, 32 bits and block-scaled FP8"),
    "kv_cache_dtype": OtherValues("Baton's only narrow cache is e4m3"),
    "tool_call_parser": OtherValues("Baton has no such parser"),
    "reasoning_parser": OtherValues("Baton has no such parser"),
    "device": OtherValues("Baton runs only on CPUs and NVIDIA GPUs"),
    "attention_backend": OtherValues(
        "Baton has only dense attention, on CPUs and NVIDIA GPUs", dict.fromkeys(_OTHER_KERNELS)
    ),
    "moe_a2a_backend": OtherValues("Baton has no such dispatcher"),
    "speculative_algorithm": OtherValues("Baton has no such drafter"),
    "disaggregation_transfer_backend": OtherValues("Baton has no such transport", {"fake": "auto"}),
    "log_level": _LOG_LEVELS,
    "log_level_http": _LOG_LEVELS,
}

_LEARNT = "workers learn each other's topology when they connect"
_BALANCED = "requests go to DP ranks by their tokens, and decode finds prefill's rank"
_CHUNKED = "--chunked-prefill-size bounds the prompts in a step"
_NEEDLESS = {
    "--trust-remote-code": "Baton never runs code from a model's folder",
    "--tokenizer-mode NAME": "Baton always uses the tokenizers library",
    "--tokenizer-worker-num N": "one front end serves all streams, and tokenizes on threads",
    "--enable-cache-report": "usage always counts cached tokens",
    "--enable-metrics": "/metrics is always on",
    "--max-prefill-tokens N": _CHUNKED,
    "--prefill-max-requests N": _CHUNKED,
    "--schedule-policy NAME": "requests go by priority and arrival, and reuse any cached prefix",
    "--schedule-conservativeness X": "admission leaves --num-reserved-decode-tokens free for each request",
    "--enable-mixed-chunk": "chunks always share a step with decoding",
    "--radix-eviction-policy NAME": "the least recently used cache goes first",
    "--enable-dp-lm-head": "each attention group always has a head of its own",
    "--moe-dense-tp-size N": "dense layers are always split like attention",
    "--load-balance-method NAME": _BALANCED,
    "--prefill-round-robin-balance": _BALANCED,
    "--nccl-port N": "ranks choose a free port",
    "--sampling-backend NAME": "Baton samples with its own kernel",
    "--grammar-backend NAME": "Baton always uses llguidance",
    "--enable-torch-compile": "Baton's kernels are fused already",
    "--disable-custom-all-reduce": "Baton always uses torch's collectives",
    "--disaggregation-decode-allocation-policy NAME": "decode reserves a prompt's blocks as soon as they fit",
    "--disaggregation-decode-enable-radix-cache": "decode workers always have a prefix cache",
    "--disaggregation-decode-retraction-backup NAME": "a retracted request is computed again, and does not fail",
    "--disaggregation-decode-extra-slots N": "a request in transfer takes no running request's place",
    "--disaggregation-decode-polling-interval N": "a finished read wakes the scheduler",
    "--optimistic-prefill-attempts N": "prefill always starts ahead, and gives way to wanted prompts",
    "--disaggregation-decode-tp N": _LEARNT,
    "--disaggregation-decode-dp N": _LEARNT,
    "--disaggregation-prefill-pp N": _LEARNT,
}

_ONE_TIER = "Baton keeps cache only in the device's memory"
_NO_LORA = "Baton has no LoRA; merge the adapter into the weights"
_REFUSED = {
    "--enable-hierarchical-cache --enable-hicache": _ONE_TIER,
    "--disaggregation-decode-enable-offload-kvcache": _ONE_TIER,
    "--enable-deterministic-inference": "Baton has no batch-invariant kernels, so rounding depends on the batch",
    "--kv-events-config JSON": "Baton publishes no cache events",
    "--enable-pd-role-switch": "a worker keeps the --disaggregation-mode that it starts with",
    "--enable-lora": _NO_LORA,
    "--lora-paths PATH...": _NO_LORA,
    "--enable-multimodal": "Baton takes only text",
}


def _decode_graphs(backend: str) -> Settings:
    if backend.lower() == "disabled":
        return {"disable_cuda_graph": True}
    return needless("--cuda-graph-backend-decode", "Baton captures whole steps by default", backend)


def _prefill_graphs(backend: str) -> Settings:
    if backend.lower() == "disabled":
        return {"cuda_graph_max_prefill_tokens": 0}
    return needless("--cuda-graph-backend-prefill", "Baton captures small steps with prompts by default", backend)


def _host_receive(threshold: float) -> Settings:
    name = "--disaggregation-decode-host-receive-threshold"
    return refused(name, _ONE_TIER, threshold) if threshold < 1 else needless(name, _ONE_TIER, threshold)


def add_to(parser: Parser) -> None:
    for usage, help, meaning in (
        ("--cuda-graph-backend-decode NAME", "disabled is --disable-cuda-graph", _decode_graphs),
        ("--cuda-graph-backend-prefill NAME", "disabled is --cuda-graph-max-prefill-tokens 0", _prefill_graphs),
        (
            "--disable-piecewise-cuda-graph",
            "--cuda-graph-max-prefill-tokens 0",
            lambda _: {"cuda_graph_max_prefill_tokens": 0},
        ),
        (
            "--cuda-graph-bs-decode --cuda-graph-bs N...",
            "the largest is --cuda-graph-max-bs; Baton chooses the sizes below it",
            lambda sizes: {"cuda_graph_max_bs": max(sizes)},
        ),
        (
            "--cuda-graph-bs-prefill N...",
            "the largest is --cuda-graph-max-prefill-tokens",
            lambda sizes: {"cuda_graph_max_prefill_tokens": max(sizes)},
        ),
        ("--enable-deepep-moe", "--moe-a2a-backend deepep", lambda _: {"moe_a2a_backend": "deepep"}),
        ("--disaggregation-decode-host-receive-threshold X", "1 is off; less is refused", _host_receive),
    ):
        parser.add_flag("SGLang's other spellings", usage, help, meaning)
    parser.add_needless(_NEEDLESS)
    parser.add_refused(_REFUSED)
