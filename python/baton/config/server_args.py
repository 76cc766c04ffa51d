"""A worker's settings. Each field is a flag, under SGLang's name where it has one, and an argument of Engine."""

import json
import os
from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass
from ipaddress import ip_network
from typing import Any

from baton.config import sglang_compat
from baton.disaggregation.transports.catalog import BACKENDS
from baton.parallel.topology import Topology
from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.reasoning import REASONING_PARSERS
from baton.utils.auth import SECRET_VARIABLE, Keys, inherited_collector, peer_secret, read_keys
from baton.utils.cors import add_routers_spelling, origins_flag, read_origins
from baton.utils.errors import StartupError
from baton.utils.flags import Parser, Settings, check_fields, flag, public_values, read_flag_file
from baton.utils.logs import LOGS, LogArgs
from baton.utils.modes import Mode
from baton.utils.net import canonical_host

_MODEL, _SERVING, _MEMORY, _DEVICE, _HANDOFF = "Model", "Serving", "Memory and scheduling", "Device", "Hand-off"
_RANKS, _DRAFTS = "Parallelism", "Speculation"


@dataclass(frozen=True, kw_only=True)
class ServerArgs(LogArgs):
    model_path: str = flag(MISSING, _MODEL, "a hub name, or a folder of safetensors", aliases=("--model",))
    tokenizer_path: str | None = flag(None, _MODEL, "where the tokenizer is, if elsewhere")
    skip_tokenizer_init: bool = flag(False, _MODEL, "take and give token ids only; the model needs no tokenizer")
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
    api_key: str | None = flag(None, _SERVING, "the clients' key, which generates and reads", secret=True)
    admin_api_key: str | None = flag(None, _SERVING, "the only key that changes the server", secret=True)
    allowed_origins: str | None = origins_flag(_SERVING)
    chat_template: str | None = flag(None, _SERVING, "replaces the model's: a Jinja file, or deepseek-v3-tools")
    tool_call_parser: str | None = flag(None, _SERVING, "how the model writes calls", choices=tuple(TOOL_CALL_PARSERS))
    reasoning_parser: str | None = flag(None, _SERVING, "how it marks its thinking", choices=tuple(REASONING_PARSERS))
    sampling_defaults: str = flag(
        "model", _SERVING, "model takes a chat's from generation_config.json", choices=("model", "openai")
    )
    preferred_sampling_params: str = flag("{}", _SERVING, "JSON with defaults that go before the model's")
    return_original_logprob: bool = flag(False, _SERVING, "report logprobs from before the temperature")
    stream_interval: int = flag(1, _SERVING, "the fewest tokens in an event, after the first", least=1, most=4096)
    incremental_streaming_output: bool = flag(
        False, _SERVING, "events of /generate hold only what is new", aliases=("--stream-output",)
    )
    allow_auto_truncate: bool = flag(False, _SERVING, "cut what exceeds the context, and do not refuse it")
    skip_server_warmup: bool = flag(False, _SERVING, "leave the loading of kernels to the first requests")
    weight_version: str = flag("default", _SERVING, "names the weights; only workers of one version hand off")
    enable_memory_saver: bool = flag(False, _SERVING, "only shows in /server_info, where slime looks for it")
    random_seed: int | None = flag(None, _SERVING, "seeds the requests that bring no seed")
    watchdog_timeout: float = flag(300.0, _SERVING, "seconds after which a stuck step ends the worker", least=0.1)

    mem_fraction_static: float | None = flag(
        None, _MEMORY, "the share of the device's memory for weights and cache", least=0.001, most=1
    )
    max_total_tokens: int | None = flag(None, _MEMORY, "caps the cache", least=4)
    max_running_requests: int = flag(256, _MEMORY, "the most samples in one step", least=1, most=16_384)
    max_queued_requests: int = flag(65_536, _MEMORY, "waiting samples beyond which a request gets 503", least=1)
    enable_priority_scheduling: bool = flag(False, _MEMORY, "heed a request's priority; higher goes first")
    schedule_low_priority_values_first: bool = flag(False, _MEMORY, "lower goes first instead")
    priority_scheduling_preemption_threshold: int = flag(
        0, _MEMORY, "by how much a waiting request's priority must exceed a running one's to preempt it", least=0
    )
    disable_priority_preemption: bool = flag(False, _MEMORY, "a higher priority only goes first in the queue")
    page_size: int = flag(16, _MEMORY, "tokens in a block", least=1, most=4096)
    chunked_prefill_size: int | None = flag(
        None, _MEMORY, "prompt tokens in a step: 8192 on a GPU, 1024 on a CPU; -1 is no limit", least=-1
    )
    num_reserved_decode_tokens: int = flag(512, _MEMORY, "growth that admission leaves free for each request", least=0)
    disable_radix_cache: bool = flag(False, _MEMORY, "reuse no prefixes")
    disable_overlap_schedule: bool = flag(False, _MEMORY, "plan a step only after the last")

    device: str | None = flag(None, _DEVICE, "cuda if there is one", choices=("cpu", "cuda"))
    base_gpu_id: int = flag(0, _DEVICE, "the GPU of this node's first rank", least=0)
    gpu_id_step: int = flag(1, _DEVICE, "from one rank's GPU to the next's; 0 shares one, over gloo", least=0)
    attention_backend: str | None = flag(
        None,
        _DEVICE,
        "the first of these that needs no minutes to build, and passes its check",
        choices=("fa3", "flashinfer", "triton", "torch_native"),
    )
    disable_cuda_graph: bool = flag(False, _DEVICE, "launch every kernel from Python")
    cuda_graph_max_bs: int = flag(
        256, _DEVICE, "the largest batch with a graph", least=1, aliases=("--cuda-graph-max-bs-decode",)
    )
    cuda_graph_max_prefill_tokens: int = flag(
        256,
        _DEVICE,
        "the largest step with a prompt that has a graph; 0 for none",
        least=0,
        aliases=("--cuda-graph-max-bs-prefill",),
    )

    tp_size: int = flag(1, _RANKS, "ranks in a stage", least=1, most=1024, aliases=("--tp", "--tensor-parallel-size"))
    pp_size: int = flag(1, _RANKS, "pipeline stages", least=1, most=1024, aliases=("--pp", "--pipeline-parallel-size"))
    dp_size: int = flag(
        1, _RANKS, "replicas, or attention groups", least=1, most=1024, aliases=("--dp", "--data-parallel-size")
    )
    enable_dp_attention: bool = flag(False, _RANKS, "--dp divides a stage's ranks, which still share the experts")
    attn_dp_size: int = flag(1, _RANKS, "the same as --dp N --enable-dp-attention", least=1, most=1024)
    ep_size: int = flag(
        1, _RANKS, "sets of ranks that experts are dealt to", least=1, aliases=("--ep", "--expert-parallel-size")
    )
    moe_a2a_backend: str = flag(
        "none", _RANKS, "none uses torch's collectives; deepep implies --ep equal to --tp", choices=("none", "deepep")
    )
    deepep_mode: str = flag(
        "auto", _RANKS, "auto takes low_latency for small steps", choices=("auto", "normal", "low_latency")
    )
    nnodes: int = flag(1, _RANKS, "machines, each of which runs this command", least=1)
    node_rank: int = flag(0, _RANKS, "this machine's number; 0 serves the API", least=0)
    dist_init_addr: str | None = flag(
        None, _RANKS, "HOST:PORT, where node 0 waits for the others", aliases=("--nccl-init-addr",)
    )
    dist_timeout: float = flag(1800.0, _RANKS, "seconds for which ranks wait for each other", least=1)
    node_timeout: float = flag(
        15.0, _RANKS, "seconds of network silence between nodes that a worker rides out", least=1, most=3600
    )

    speculative_algorithm: str | None = flag(
        None, _DRAFTS, "eagle with no draft model is nextn", choices=("eagle", "eagle3", "nextn", "standalone", "ngram")
    )
    speculative_draft_model_path: str | None = flag(
        None, _DRAFTS, "a hub name or a folder", aliases=("--speculative-draft-model",)
    )
    speculative_num_steps: int | None = flag(None, _DRAFTS, "the most drafts in a step; 3 if unset", least=1, most=15)
    speculative_eagle_topk: int = flag(1, _DRAFTS, "any value runs as a chain, like 1", least=1)
    speculative_num_draft_tokens: int | None = flag(None, _DRAFTS, "the most tokens verified: 1 + drafts", least=2)
    disable_adaptive_speculation: bool = flag(False, _DRAFTS, "always draft the most, even where that is slower")

    disaggregation_mode: str = flag("null", _HANDOFF, "null does both phases", choices=("null", "prefill", "decode"))
    disaggregation_transfer_backend: str = flag(
        "auto",
        _HANDOFF,
        "auto takes, for each peer, cuda_ipc on the same host, mooncake with RDMA and --host 0.0.0.0, or else tcp",
        choices=BACKENDS,
    )
    disaggregation_bootstrap_port: int = flag(
        8998, _HANDOFF, "where prefill listens, and what decode takes a null port for", least=1, most=65535
    )
    disaggregation_ib_device: str | None = flag(
        None, _HANDOFF, "RDMA devices, with commas; each rank takes the nearest"
    )
    disaggregation_peer_timeout: float = flag(
        3.0, _HANDOFF, "seconds of silence after which a peer counts as lost", least=0.1
    )
    disaggregation_fallback: str = flag(
        "local", _HANDOFF, "what decode does if a hand-off fails", choices=("local", "error")
    )
    disaggregation_fallback_chunk_size: int | None = flag(
        None, _HANDOFF, "fallback tokens in a step beside streams: 512 on a GPU, 32 on a CPU", least=1
    )
    disaggregation_max_fallback_tokens: int | None = flag(
        None, _HANDOFF, "waiting fallback tokens beyond which a request gets 503; by default there is no limit", least=1
    )
    disaggregation_enable_kv_checksum: bool = flag(False, _HANDOFF, "verify every read; either side may ask for it")
    disaggregation_secret: str | None = flag(
        None, _HANDOFF, f"peers must prove that they know it; also read from {SECRET_VARIABLE}", secret=True
    )
    disaggregation_allowed_peers: str | None = flag(
        None, _HANDOFF, "names, addresses or networks that bootstrap_host may be, with commas"
    )

    decode_log_interval: int = flag(40, LOGS, "the fewest steps between two status lines", least=1)

    def __post_init__(self) -> None:
        if isinstance(self.speculative_algorithm, str):  # SGLang spells these in capitals
            object.__setattr__(self, "speculative_algorithm", self.speculative_algorithm.lower())
        check_fields(self)
        if self.chunked_prefill_size == 0:
            raise StartupError("--chunked-prefill-size cannot be 0; give a number of tokens, or -1 for no limit.")
        self._check_ranks()
        self._check_speculation()
        self.config_overrides()
        read_origins(self.allowed_origins)
        read_keys(self.api_key, self.admin_api_key)
        peer_secret(self.disaggregation_secret)
        for peer in comma_list(self.disaggregation_allowed_peers):
            try:
                ip_network(peer, strict=False) if "/" in peer else canonical_host(peer)
            except ValueError:
                raise StartupError(
                    f"--disaggregation-allowed-peers has {peer!r}; list names, addresses or networks like 10.0.0.0/8."
                ) from None

    def _check_ranks(self) -> None:
        topology = self.topology
        if self.enable_dp_attention and self.attn_dp_size not in (1, self.dp_size):
            raise StartupError("--attn-dp-size contradicts --dp with --enable-dp-attention; give one or the other.")
        for name, size, whole, total in (
            ("--dp", topology.dp, "--tp", topology.tp),
            ("--ep", topology.ep, "--tp", topology.tp),
            ("--nnodes", self.nnodes, "the number of ranks", topology.ranks),
        ):
            if total % size:
                sizes = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
                raise StartupError(f"{name} {size} does not divide {whole}, which is {total}; use one of {sizes}.")
        if self.moe_a2a_backend == "deepep" and self.ep_size not in (1, self.tp_size):
            raise StartupError(f"--moe-a2a-backend deepep deals experts to all ranks; use --ep {self.tp_size}.")
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank must be below --nnodes, which is {self.nnodes}.")
        if self.nnodes > 1:
            self.dist_address()

    def _check_speculation(self) -> None:
        algorithm, has_model = self.speculative_algorithm, self.speculative_draft_model_path is not None
        if algorithm in ("eagle3", "standalone") and not has_model:
            raise StartupError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path.")
        if algorithm in (None, "ngram") and has_model:
            raise StartupError("--speculative-draft-model-path needs a --speculative-algorithm that uses a model.")
        if algorithm and self.is_embedding:
            raise StartupError("An embedding worker generates nothing; leave out --speculative-algorithm.")

    @property
    def max_drafts(self) -> int:
        if self.speculative_algorithm is None:
            return 0
        steps, verified = self.speculative_num_steps, self.speculative_num_draft_tokens
        return (steps or 3) if verified is None else min(steps or 15, verified - 1)

    @property
    def topology(self) -> Topology:
        dp, replicas = (self.dp_size, 1) if self.enable_dp_attention else (self.attn_dp_size, self.dp_size)
        ep = self.tp_size if self.moe_a2a_backend == "deepep" else self.ep_size
        return Topology(self.tp_size, self.pp_size, dp, ep, replicas)

    @property
    def local_ranks(self) -> range:
        each = self.topology.ranks // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    def dist_address(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        with suppress(ValueError):
            if 0 < int(port) < 1 << 16:
                return canonical_host(host), int(port)
        raise StartupError("Several nodes need --dist-init-addr HOST:PORT, such as 10.0.0.1:5000 or [fd00::1]:5000.")

    @property
    def mode(self) -> Mode:
        return Mode.of_flag(self.disaggregation_mode)

    @property
    def log_name(self) -> str:
        return f"{self.mode}:{self.port}" if self.mode.hands_off else ""

    @property
    def peer_secret(self) -> str:
        return peer_secret(self.disaggregation_secret)

    @property
    def keys(self) -> Keys:
        return read_keys(self.api_key, self.admin_api_key)

    def passed_on(self) -> set[str]:
        """The settings that a local worker takes from its command line, which every user of the host can read."""
        return public_values(self).keys() - {"host", "port", "otlp_traces_endpoint"}

    def config_overrides(self) -> dict[str, Any]:
        try:
            overrides = json.loads(self.json_model_override_args)
        except ValueError:
            overrides = None
        if not isinstance(overrides, dict):
            raise StartupError("""--json-model-override-args must be a JSON object, like '{"rope_theta": 1e6}'.""")
        return overrides


class WorkerParser(Parser):
    """The command line goes before the file of `--config`, and that before the environment."""

    def __init__(self) -> None:
        usage = "%(prog)s --model-path MODEL [FLAG ...]"
        description = "Serves a model, or one phase of it. Any unique beginning of a flag's name will do."
        super().__init__("python -m launch_server", description, usage=usage)
        self.add_fields(ServerArgs, sglang_compat.OTHER_VALUES)
        self._group(_MODEL).add_argument(
            "--config", metavar="FILE", default=SUPPRESS, help="YAML that holds flags; the command line goes first"
        )
        add_routers_spelling(self, _SERVING)
        sglang_compat.add_to(self)

    def read(self, argv: Sequence[str] | None) -> Settings:
        settings = self.gather(argv)
        if "model_path" not in settings:
            self.error("--model-path is required")
        return settings

    def gather(self, argv: Sequence[str] | None) -> Settings:
        """As `read`, but nothing is required."""
        with self.mistakes.together():
            given = self.given(argv)
            filed = self._given_in(given.pop("config")) if "config" in given else {}
            settings = self.settle({name: value for name, value in filed.items() if name not in given} | given)
            return sglang_compat.read(os.environ, settings) | inherited_collector() | settings

    def _given_in(self, path: str) -> Settings:
        with self.mistakes.together(f"--config {path}: "):
            given = self.given(self.words(read_flag_file(path)))
            if "config" in given:
                raise StartupError("it cannot name another file.")
        return given


def from_keywords(flags: Mapping[str, Any]) -> ServerArgs:
    """Reads `tensor_parallel_size=2` as the command line reads `--tensor-parallel-size 2`."""
    parser = WorkerParser()
    with parser.mistakes.together():
        settings = parser.read(parser.words(flags))
    return ServerArgs(**settings)


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(item.strip() for item in (text or "").split(",") if item.strip())
