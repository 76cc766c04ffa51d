"""A worker's settings. Each field is a flag, under SGLang's name where it has one, and an argument of Engine."""

import json
from dataclasses import MISSING, dataclass
from ipaddress import ip_network
from typing import Any

from baton.errors import StartupError
from baton.flags import Parser, check_fields, flag
from baton.net import canonical_host
from baton.trust import SECRET_VARIABLE, peer_secret

_MODEL, _SERVING, _MEMORY, _DEVICE, _HANDOFF = "Model", "Serving", "Memory and scheduling", "Device", "Hand-off"
LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    model_path: str = flag(MISSING, _MODEL, "a hub name, or a folder of safetensors", aliases=("--model",))
    tokenizer_path: str | None = flag(None, _MODEL, "where the tokenizer is, if elsewhere")
    revision: str | None = flag(None, _MODEL, "a branch, tag or commit on the hub")
    download_dir: str | None = flag(None, _MODEL, "replaces the hub's cache folder")
    load_format: str = flag("auto", _MODEL, "dummy makes up weights", choices=("auto", "safetensors", "dummy"))
    dtype: str = flag(
        "auto",
        _MODEL,
        "of weights and cache; auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = flag(
        None, _MODEL, "quantizes weights as they load; an FP8 checkpoint needs no flag", choices=("fp8",)
    )
    kv_cache_dtype: str = flag("auto", _MODEL, "auto is --dtype", choices=("auto", "fp8_e4m3", "bf16", "bfloat16"))
    mamba_ssm_dtype: str = flag("float32", _MODEL, "of recurrent state", choices=("float32", "bfloat16"))
    is_embedding: bool = flag(False, _MODEL, "serve embeddings, and no completions")
    context_length: int | None = flag(None, _MODEL, "lowers the model's limit", least=4)
    json_model_override_args: str = flag("{}", _MODEL, "JSON that overrides config.json")

    host: str = flag("127.0.0.1", _SERVING, "the address that every listener binds")
    port: int = flag(30000, _SERVING, "for HTTP", least=1, most=65535)
    served_model_name: str | None = flag(None, _SERVING, "the name in replies and metrics")
    chat_template: str | None = flag(None, _SERVING, "a Jinja file that replaces the model's")
    sampling_defaults: str = flag(
        "model", _SERVING, "model takes them from generation_config.json", choices=("model", "openai")
    )
    random_seed: int | None = flag(None, _SERVING, "seeds the requests that bring no seed")
    watchdog_timeout: float = flag(300.0, _SERVING, "seconds after which a stuck step ends the worker", least=0.1)
    log_level: str = flag("info", _SERVING, "the least that is logged", choices=LOG_LEVELS)

    mem_fraction_static: float | None = flag(
        None, _MEMORY, "the share of the device's memory for weights and cache", least=0.001, most=1
    )
    max_total_tokens: int | None = flag(None, _MEMORY, "caps the cache", least=4)
    max_running_requests: int = flag(256, _MEMORY, "the most samples in one step", least=1, most=16_384)
    page_size: int = flag(16, _MEMORY, "tokens in a block", least=1, most=4096)
    chunked_prefill_size: int | None = flag(
        None, _MEMORY, "prompt tokens in a step: 8192 on a GPU, 1024 on a CPU; -1 is no limit", least=-1
    )
    num_reserved_decode_tokens: int = flag(512, _MEMORY, "growth that admission leaves free for each request", least=0)
    disable_radix_cache: bool = flag(False, _MEMORY, "reuse no prefixes")
    disable_overlap_schedule: bool = flag(False, _MEMORY, "plan a step only after the last")

    device: str | None = flag(None, _DEVICE, "cuda if there is one", choices=("cpu", "cuda"))
    base_gpu_id: int = flag(0, _DEVICE, "the GPU to use", least=0)
    attention_backend: str | None = flag(
        None, _DEVICE, "the first of these that can run", choices=("fa3", "flashinfer", "triton", "torch_native")
    )
    tp_size: int = flag(1, _DEVICE, "only 1 is supported", aliases=("--tp", "--tensor-parallel-size"))
    dp_size: int = flag(1, _DEVICE, "only 1 is supported", aliases=("--dp", "--data-parallel-size"))
    pp_size: int = flag(1, _DEVICE, "only 1 is supported", aliases=("--pipeline-parallel-size",))
    disable_cuda_graph: bool = flag(False, _DEVICE, "launch every kernel from Python")
    cuda_graph_max_bs: int = flag(
        256, _DEVICE, "the largest batch with a graph", least=1, aliases=("--cuda-graph-max-bs-decode",)
    )

    disaggregation_mode: str = flag("null", _HANDOFF, "null does both phases", choices=("null", "prefill", "decode"))
    disaggregation_transfer_backend: str = flag(
        "auto",
        _HANDOFF,
        "auto takes, for each peer, cuda_ipc on the same host, mooncake if there is RDMA, or else tcp",
        choices=("auto", "tcp", "mooncake", "mooncake_tcp", "cuda_ipc", "nixl", "mori"),
    )
    disaggregation_bootstrap_port: int = flag(
        8998, _HANDOFF, "where prefill listens, and what decode takes a null port for", least=1, most=65535
    )
    disaggregation_ib_device: str | None = flag(None, _HANDOFF, "RDMA devices, with commas")
    disaggregation_peer_timeout: float = flag(
        3.0, _HANDOFF, "seconds of silence after which a peer counts as lost", least=0.1
    )
    disaggregation_fallback: str = flag(
        "local", _HANDOFF, "what decode does if a hand-off fails", choices=("local", "error")
    )
    disaggregation_fallback_chunk_size: int | None = flag(
        None, _HANDOFF, "fallback tokens in a step beside streams: 512 on a GPU, 32 on a CPU", least=1
    )
    disaggregation_max_fallback_tokens: int = flag(
        262_144, _HANDOFF, "waiting fallback tokens beyond which a request gets 503", least=1
    )
    disaggregation_enable_kv_checksum: bool = flag(False, _HANDOFF, "verify every read; either side may ask for it")
    disaggregation_secret: str | None = flag(
        None, _HANDOFF, f"peers must prove that they know it; also read from {SECRET_VARIABLE}", secret=True
    )
    disaggregation_allowed_peers: str | None = flag(
        None, _HANDOFF, "names, addresses or networks that bootstrap_host may be, with commas"
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.chunked_prefill_size == 0:
            raise StartupError("--chunked-prefill-size cannot be 0; give a number of tokens, or -1 for no limit.")
        if (self.tp_size, self.dp_size, self.pp_size) != (1, 1, 1):
            raise StartupError("A worker runs on one device; leave out --tp, --dp and --pp-size, and add workers.")
        self.config_overrides()
        for peer in comma_list(self.disaggregation_allowed_peers):
            try:
                ip_network(peer, strict=False) if "/" in peer else canonical_host(peer)
            except ValueError:
                raise StartupError(
                    f"--disaggregation-allowed-peers has {peer!r}; list names, addresses or networks like 10.0.0.0/8."
                ) from None

    @property
    def log_name(self) -> str:
        return "" if self.disaggregation_mode == "null" else f"{self.disaggregation_mode}:{self.port}"

    @property
    def peer_secret(self) -> str:
        return peer_secret(self.disaggregation_secret)

    def config_overrides(self) -> dict[str, Any]:
        try:
            overrides = json.loads(self.json_model_override_args)
        except ValueError:
            overrides = None
        if not isinstance(overrides, dict):
            raise StartupError("""--json-model-override-args must be a JSON object, like '{"rope_theta": 1e6}'.""")
        return overrides


_LEARNT = "workers learn each other's topology when they connect"
_NEEDLESS = {
    "--trust-remote-code": "Baton never runs code from a model's folder",
    "--enable-metrics": "/metrics is always on",
    "--enable-cache-report": "usage always counts cached tokens",
    "--enable-mixed-chunk": "chunks always share a step with decoding",
    "--disaggregation-decode-enable-radix-cache": "decode workers always have a prefix cache",
    "--optimistic-prefill-attempts N": "prefill always starts ahead, and gives way to wanted prompts",
    "--disaggregation-decode-tp N": _LEARNT,
    "--disaggregation-decode-dp N": _LEARNT,
    "--disaggregation-prefill-pp N": _LEARNT,
}


def worker_parser(prog: str = "python -m launch_server") -> Parser:
    parser = Parser(prog, "Serves a model, or one phase of it.")
    parser.add_fields(ServerArgs)
    parser.add_needless(_NEEDLESS)
    return parser


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(item.strip() for item in (text or "").split(",") if item.strip())
