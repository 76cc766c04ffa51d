"""A worker's flags and their validation. `worker_parser.py` reads them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass
from ipaddress import ip_network
from typing import Any

from baton.config.diffusion import ALGORITHMS, LowConfidence, read_algorithm
from baton.config.hisparse import read_hisparse
from baton.config.kv_events import KVEventsConfig, read_kv_events_config
from baton.config.response_store import ResponseStoreArgs
from baton.core.config import PrefetchPolicy, WritePolicy
from baton.disaggregation.transports.catalog import BACKENDS
from baton.layers.quantization.formats import QUANT_FORMATS
from baton.parallel.topology import Topology
from baton.parsers.auto import REASONING_CHOICES, TOOL_CALL_CHOICES
from baton.utils.auth import Keys, peer_secret, read_keys
from baton.utils.cors import read_origins
from baton.utils.errors import ErrorCollector, StartupError, StartupErrors
from baton.utils.flags import check_fields, flag, json_object, public_values
from baton.utils.logs import LOGS, LogArgs
from baton.utils.modes import Mode
from baton.utils.net import bare_host, canonical_host

MODEL_GROUP, SERVING_GROUP = "Model", "Serving"  # titles in the help, under which the parser adds flags too
_MEMORY, _DEVICE, _HANDOFF = "Memory and scheduling", "Device", "Hand-off"
_RANKS, _DRAFTS, _TIERS = "Parallelism", "Speculation", "Cache tiers"
MAX_DRAFTS = 15
_MAX_RUNNING = 16_384  # on one DP rank


@dataclass(frozen=True, kw_only=True)
class ServerArgs(LogArgs, ResponseStoreArgs):
    """A worker's settings. Each field is a flag, under SGLang's name where it has one, and a keyword of `Engine`."""

    model_path: str = flag(MISSING, MODEL_GROUP, aliases=("--model",))
    """the model: a Hugging Face repo id, or a local folder of safetensors"""
    tokenizer_path: str | None = flag(None, MODEL_GROUP)
    """the tokenizer's repo id or folder, if it is not the model's"""
    skip_tokenizer_init: bool = flag(False, MODEL_GROUP)
    """load no tokenizer; requests and replies then hold only token ids"""
    revision: str | None = flag(None, MODEL_GROUP)
    """the model's branch, tag or commit on Hugging Face"""
    download_dir: str | None = flag(None, MODEL_GROUP)
    """the folder for downloaded models, in place of the Hugging Face cache"""
    load_format: str = flag("auto", MODEL_GROUP, choices=("auto", "safetensors", "dummy"))
    """how weights are loaded: auto and safetensors read the checkpoint; dummy makes random weights"""
    dtype: str = flag("auto", MODEL_GROUP, choices=("auto", "bfloat16", "float16", "half", "float32", "float"))
    """data type of activations and the KV cache, and on a GPU of the weights; auto is float32 on a CPU, and the
    checkpoint's 16-bit type on a GPU"""
    quantization: str | None = flag(None, MODEL_GROUP, choices=tuple(QUANT_FORMATS))
    """fp8 quantizes plain weights as they load; a quantized checkpoint needs no flag, and keeps its own format"""
    kv_cache_dtype: str = flag("auto", MODEL_GROUP, choices=("auto", "fp8_e4m3", "bf16", "bfloat16"))
    """data type of the KV cache; auto follows --dtype"""
    mamba_ssm_dtype: str = flag("float32", MODEL_GROUP, choices=("float32", "bfloat16"))
    """data type of the recurrent state of linear attention layers"""
    is_embedding: bool = flag(False, MODEL_GROUP)
    """serve embeddings instead of completions"""
    context_length: int | None = flag(None, MODEL_GROUP, minimum=4)
    """maximum context length in tokens, to lower the model's own"""
    json_model_override_args: str = flag("{}", MODEL_GROUP)
    """a JSON object that overrides fields of the model's config.json"""
    dllm_algorithm: str | None = flag(None, MODEL_GROUP, choices=tuple(ALGORITHMS))
    """how a diffusion model fills in a block; lowconfidence if unset"""
    dllm_algorithm_config: str | None = flag(None, MODEL_GROUP)
    """a YAML file with that algorithm's thresholds, and the block size"""

    host: str = flag("127.0.0.1", SERVING_GROUP)
    """the address to listen on, for HTTP and for hand-offs"""
    port: int = flag(30000, SERVING_GROUP, minimum=1, maximum=65535)
    """the HTTP port"""
    tokenizer_worker_num: int = flag(1, SERVING_GROUP, minimum=1, maximum=256)
    """number of front-end processes, which share the HTTP port"""
    served_model_name: str | None = flag(None, SERVING_GROUP)
    """the model's name in replies and metrics"""
    api_key: str | None = flag(None, SERVING_GROUP, secret=True)
    """the API key that clients need to generate and to read the server's state"""
    admin_api_key: str | None = flag(None, SERVING_GROUP, secret=True)
    """the key for the routes that change the server, which --api-key does not open"""
    allowed_origins: str | None = flag(None, SERVING_GROUP)
    """origins allowed by CORS, or *; separated by commas, or as a JSON list"""
    chat_template: str | None = flag(None, SERVING_GROUP)
    """a chat template in place of the model's: a Jinja file, or a built-in one such as deepseek-v31-tools"""
    default_chat_template_kwargs: str = flag("{}", SERVING_GROUP)
    """a JSON object of variables for the chat template, which a request overrides; give it to prefill workers too"""
    tool_call_parser: str | None = flag(None, SERVING_GROUP, choices=TOOL_CALL_CHOICES)
    """the parser for the model's tool calls; auto chooses it from the model and its chat template"""
    reasoning_parser: str | None = flag(None, SERVING_GROUP, choices=REASONING_CHOICES)
    """the parser that separates the model's reasoning from its answer; auto chooses it in the same way"""
    sampling_defaults: str = flag("model", SERVING_GROUP, choices=("model", "openai"))
    """where a chat's default sampling parameters come from: the model's generation_config.json, or OpenAI's API"""
    preferred_sampling_params: str = flag("{}", SERVING_GROUP)
    """a JSON object of default sampling parameters, which override the model's"""
    return_original_logprob: bool = flag(False, SERVING_GROUP)
    """return logprobs from before temperature scaling"""
    stream_interval: int = flag(1, SERVING_GROUP, minimum=1, maximum=4096)
    """minimum number of tokens in each streamed event after the first"""
    incremental_streaming_output: bool = flag(False, SERVING_GROUP, aliases=("--stream-output",))
    """stream only the new output in each event of /generate, not all output so far"""
    allow_auto_truncate: bool = flag(False, SERVING_GROUP)
    """truncate a request that exceeds the context length, instead of refusing it"""
    skip_server_warmup: bool = flag(False, SERVING_GROUP)
    """skip the warm-up, so that the first requests wait for kernels to load"""
    weight_version: str = flag("default", SERVING_GROUP)
    """a label for the weights; a hand-off needs the same version on both workers"""
    enable_memory_saver: bool = flag(False, SERVING_GROUP)
    """only reported in /server_info, where slime checks it; releasing memory needs no flag"""
    random_seed: int | None = flag(None, SERVING_GROUP)
    """the random seed for requests that have no seed of their own"""
    watchdog_timeout: float = flag(300.0, SERVING_GROUP, minimum=0.1)
    """seconds that a step may be stuck before the worker exits"""

    mem_fraction_static: float | None = flag(None, _MEMORY, minimum=0.001, maximum=1)
    """fraction of the device's memory for the weights and the KV cache; 0.9 on a GPU if unset"""
    max_total_tokens: int | None = flag(None, _MEMORY, minimum=4)
    """maximum size of the KV cache, in tokens"""
    max_running_requests: int | None = flag(None, _MEMORY, minimum=1)
    """maximum number of requests in a batch, where each of n samples counts; if unset 256, or 32 an attention group"""
    max_queued_requests: int = flag(65_536, _MEMORY, minimum=1)
    """maximum number of waiting requests, beyond which new ones get 503; each of n samples counts"""
    enable_priority_scheduling: bool = flag(False, _MEMORY)
    """schedule requests by their priority field, higher values first"""
    schedule_low_priority_values_first: bool = flag(False, _MEMORY)
    """with priority scheduling, schedule lower values first"""
    priority_scheduling_preemption_threshold: int = flag(0, _MEMORY, minimum=0)
    """by how much a waiting request's priority must exceed a running one's to preempt it"""
    disable_priority_preemption: bool = flag(False, _MEMORY)
    """let priority order the queue, but never preempt a running request"""
    page_size: int | None = flag(None, _MEMORY, minimum=1, maximum=4096)
    """tokens in each page of the KV cache; if unset, 16, or 32 for DeepSeek-V4"""
    chunked_prefill_size: int | None = flag(None, _MEMORY, minimum=-1)
    """maximum prompt tokens in a step; 8192 on a GPU and 1024 on a CPU if unset, and -1 for no limit"""
    num_reserved_decode_tokens: int = flag(512, _MEMORY, minimum=0)
    """tokens of KV cache kept free for each request's output when new requests are admitted"""
    disable_radix_cache: bool = flag(False, _MEMORY)
    """turn off prefix caching"""
    disable_overlap_schedule: bool = flag(False, _MEMORY)
    """turn off overlap scheduling, so that a step is planned only after the previous one ends"""

    enable_hierarchical_cache: bool = flag(False, _TIERS, aliases=("--enable-hicache",))
    """keep a larger prefix cache in pinned host memory, behind the one on the device"""
    hicache_ratio: float = flag(2.0, _TIERS, minimum=0.01)
    """size of the host tier, as a multiple of the device's KV cache"""
    hicache_size: float = flag(0.0, _TIERS, minimum=0)
    """size of the host tier for each rank, in GB; above 0 it overrides --hicache-ratio"""
    hicache_write_policy: str = flag("write_through", _TIERS, choices=tuple(map(str, WritePolicy)))
    """when a page is copied to the host: once it is computed, once it is hit, or before the device evicts it"""
    hicache_storage_backend: str | None = flag(None, _TIERS, choices=("file", "mooncake"))
    """a store behind the host tier, which workers share and which outlasts them; it turns the host tier on"""
    hicache_storage_backend_extra_config: str = flag("{}", _TIERS)
    """a JSON object of the store's options"""
    hicache_storage_prefetch_policy: str = flag("timeout", _TIERS, choices=tuple(map(str, PrefetchPolicy)))
    """how long a request waits for a cached prefix: about as long as computing it would take (timeout), not at all
    for the store (best_effort), or up to a minute whatever computing would cost (wait_complete)"""
    kv_events_config: str | None = flag(None, _TIERS)
    """a JSON object that says where to publish the prefix cache's events, for outside routers"""
    enable_hisparse: bool = flag(False, _TIERS)
    """for sparse attention, keep the latents in host memory, and only index keys and a hot buffer on the device"""
    hisparse_config: str = flag("{}", _TIERS)
    """a JSON object of HiSparse's options"""

    device: str | None = flag(None, _DEVICE, choices=("cpu", "cuda"))
    """the type of device; if unset, cuda where there is a GPU"""
    base_gpu_id: int = flag(0, _DEVICE, minimum=0)
    """index of the GPU for this node's first rank"""
    gpu_id_step: int = flag(1, _DEVICE, minimum=0)
    """step between the GPU indices of consecutive ranks; 0 puts all on one GPU, with gloo for collectives"""
    attention_backend: str | None = flag(None, _DEVICE, choices=("fa3", "flashinfer", "triton", "cpp", "torch_native"))
    """the attention kernels; if unset, the first of these that needs no long compilation and passes its start-up
    check"""
    disable_cuda_graph: bool = flag(False, _DEVICE)
    """turn off CUDA graphs, and the graphs of a CPU"""
    cuda_graph_max_bs: int = flag(256, _DEVICE, minimum=1, aliases=("--cuda-graph-max-bs-decode",))
    """largest decode batch size for which a graph is captured; a CPU stops at 32"""
    cuda_graph_max_prefill_tokens: int | None = flag(None, _DEVICE, minimum=0, aliases=("--cuda-graph-max-bs-prefill",))
    """most tokens in a step with prefill that replays CUDA graphs, or 0; chosen by role and free memory if unset"""

    tp_size: int = flag(1, _RANKS, minimum=1, maximum=1024, aliases=("--tp", "--tensor-parallel-size"))
    """tensor parallel size"""
    pp_size: int = flag(1, _RANKS, minimum=1, maximum=1024, aliases=("--pp", "--pipeline-parallel-size"))
    """pipeline parallel size"""
    dp_size: int = flag(1, _RANKS, minimum=1, maximum=1024, aliases=("--dp", "--data-parallel-size"))
    """data parallel size: the number of model replicas, or of attention groups with --enable-dp-attention"""
    enable_dp_attention: bool = flag(False, _RANKS)
    """use DP attention: split the --tp ranks into --dp attention groups, which share the MoE experts"""
    attn_dp_size: int = flag(1, _RANKS, minimum=1, maximum=1024)
    """data parallel size of attention; the same as --dp N --enable-dp-attention"""
    enable_dp_lm_head: bool = flag(False, _RANKS)
    """with DP attention, always run the whole LM head in each attention group; small decode steps otherwise split it"""
    disable_custom_all_reduce: bool = flag(False, _RANKS)
    """leave every all-reduce to NCCL, instead of using torch's symmetric memory where it is faster"""
    enable_torch_symm_mem: bool = flag(False, _RANKS)
    """stop start-up if all-reduces cannot use torch's symmetric memory; it overrides --disable-custom-all-reduce"""
    ep_size: int = flag(1, _RANKS, minimum=1, aliases=("--ep", "--expert-parallel-size"))
    """expert parallel size"""
    moe_a2a_backend: str = flag("none", _RANKS, choices=("none", "deepep"))
    """the all-to-all back end for MoE layers: none uses torch's collectives; deepep sets --ep to --tp"""
    deepep_mode: str = flag("auto", _RANKS, choices=("auto", "normal", "low_latency"))
    """DeepEP's mode; auto uses low_latency for small batches and normal for the rest"""
    ep_num_redundant_experts: int = flag(0, _RANKS, minimum=0, maximum=4096)
    """slots for replicas of experts in each MoE layer; --ep must divide the experts and these together"""
    ep_dispatch_algorithm: str = flag("dynamic", _RANKS, choices=("dynamic",))
    """the tokens of a step take an expert's replicas in turn; SGLang's static and lp do the same here"""
    init_expert_location: str = flag("trivial", _RANKS)
    """where experts start: trivial, or a JSON object or file with a physical_to_logical_map or a logical_count"""
    enable_eplb: bool = flag(False, _RANKS)
    """balance the experts over the ranks by their measured load, while serving (EPLB)"""
    eplb_rebalance_num_iterations: int = flag(1000, _RANKS, minimum=1)
    """steps over which the load is measured before each rebalance"""
    eplb_rebalance_layers_per_chunk: int = flag(1, _RANKS, minimum=1)
    """layers whose experts move between two steps"""
    eplb_min_rebalancing_utilization_threshold: float = flag(1.0, _RANKS, minimum=0, maximum=1)
    """rebalance only if the ranks' mean load is below this fraction of the busiest rank's"""
    expert_distribution_recorder_mode: str | None = flag(None, _RANKS, choices=("stat",))
    """count each expert's tokens for /dump_expert_distribution_record, as --enable-eplb also does"""
    nnodes: int = flag(1, _RANKS, minimum=1)
    """number of nodes; run the same command on each"""
    node_rank: int = flag(0, _RANKS, minimum=0)
    """this node's index; node 0 serves the API"""
    dist_init_addr: str | None = flag(None, _RANKS, aliases=("--nccl-init-addr",))
    """HOST:PORT on node 0, to which the other nodes connect"""
    dist_timeout: float = flag(1800.0, _RANKS, minimum=1)
    """seconds that ranks wait for each other, at start-up and in collectives"""
    node_timeout: float = flag(15.0, _RANKS, minimum=1, maximum=3600)
    """seconds of network silence between nodes that the worker survives"""

    speculative_algorithm: str | None = flag(
        None, _DRAFTS, choices=("eagle", "eagle3", "nextn", "dflash", "dspark", "standalone", "ngram")
    )
    """the speculative decoding algorithm; eagle without a draft model means nextn (MTP)"""
    speculative_draft_model_path: str | None = flag(None, _DRAFTS, aliases=("--speculative-draft-model",))
    """the draft model: a Hugging Face repo id, or a local folder"""
    speculative_num_steps: int | None = flag(None, _DRAFTS, minimum=1, maximum=MAX_DRAFTS)
    """maximum number of draft tokens for a request in a step; 3 if unset, and without effect on dflash and dspark"""
    speculative_num_draft_tokens: int | None = flag(
        None, _DRAFTS, aliases=("--speculative-dflash-block-size",), minimum=2
    )
    """maximum number of tokens verified for a request in a step, which is its drafts plus one; for dflash and dspark,
    as the draft was trained if unset"""
    speculative_dspark_block_size: int | None = flag(None, _DRAFTS, minimum=1, maximum=MAX_DRAFTS)
    """maximum number of draft tokens of dspark"""
    speculative_draft_tail_tokens: int | None = flag(None, _DRAFTS, minimum=0)
    """how many of a prompt's last tokens a decode worker computes for its draft head, if prefill lacks that head;
    128 if unset, or 0 with HiSparse"""
    disable_adaptive_speculation: bool = flag(False, _DRAFTS)
    """always draft the maximum number of tokens, even when fewer would be faster"""

    disaggregation_mode: str = flag("null", _HANDOFF, choices=("null", "prefill", "decode"))
    """this worker's role in PD disaggregation; null runs both prefill and decode"""
    enable_pd_role_switch: bool = flag(False, _HANDOFF)
    """allow POST /pd_role_switch, and capture the graphs of both roles at the start"""
    disaggregation_transfer_backend: str = flag("auto", _HANDOFF, choices=BACKENDS)
    """the transport for KV transfer; auto chooses for each peer: cuda_ipc on the same host, mooncake with RDMA and
    --host 0.0.0.0, or else tcp"""
    disaggregation_bootstrap_port: int = flag(8998, _HANDOFF, minimum=1, maximum=65535)
    """port of a prefill worker's bootstrap server; a decode worker uses it when a request's bootstrap_port is null"""
    disaggregation_ib_device: str | None = flag(None, _HANDOFF)
    """RDMA devices, separated by commas, of which each rank uses the nearest; or a JSON map from GPU to devices, inline
    or in a file"""
    disaggregation_peer_timeout: float = flag(3.0, _HANDOFF, minimum=0.1)
    """seconds without a heartbeat after which a peer worker counts as lost"""
    disaggregation_fallback: str = flag("local", _HANDOFF, choices=("local", "error"))
    """what a decode worker does when a hand-off fails: prefill the prompt itself (local), or fail the request
    (error)"""
    disaggregation_fallback_chunk_size: int | None = flag(None, _HANDOFF, minimum=1)
    """maximum tokens of fallback prefill in a step while other requests decode; 512 on a GPU and 32 on a CPU if
    unset"""
    disaggregation_max_fallback_tokens: int | None = flag(None, _HANDOFF, minimum=1)
    """maximum prompt tokens that wait for fallback prefill, beyond which a request gets 503; no limit if unset"""
    disaggregation_enable_kv_checksum: bool = flag(False, _HANDOFF)
    """verify every KV transfer with a checksum; setting it on either worker is enough"""
    disaggregation_secret: str | None = flag(None, _HANDOFF, secret=True)
    """a shared secret with which workers and gateways authenticate each other; also read from
    BATON_DISAGGREGATION_SECRET"""
    disaggregation_allowed_peers: str | None = flag(None, _HANDOFF)
    """the host names, addresses or networks that a request's bootstrap_host may name, separated by commas"""

    decode_log_interval: int = flag(40, LOGS, minimum=1)
    """minimum number of steps between two status lines in the log"""

    def __post_init__(self) -> None:
        for name in ("speculative_algorithm", "dllm_algorithm"):
            if isinstance(value := getattr(self, name), str):  # SGLang spells these with capitals
                object.__setattr__(self, name, value.lower())
        check_fields(self)
        object.__setattr__(self, "host", bare_host(self.host))
        readers: list[Callable[[], object]] = [
            self.config_overrides,
            self.template_variables,
            lambda: read_hisparse(self.enable_hisparse, self.hisparse_config),
            lambda: self.kv_events and self.kv_events.bound_ports(self.topology.dp_ranks),
            lambda: self.nnodes > 1 and self.dist_address(),
            lambda: read_origins(self.allowed_origins),
            lambda: self.keys,
            lambda: self.peer_secret,
        ]
        with (errors := ErrorCollector()).collect():
            for read in readers:
                with errors.catch():
                    read()
            if broken := [*self._rank_problems(), *self._feature_problems(), *self._peer_problems()]:
                raise StartupErrors(*broken)

    # Each problem names all the flags that it rests on, for `Parser.checking_rules`.

    def _rank_problems(self) -> Iterator[str]:
        topology = self.topology
        if self.enable_dp_attention and self.attn_dp_size not in (1, self.dp_size):
            yield "--attn-dp-size contradicts --dp with --enable-dp-attention; give one or the other."
        for name, size, whole, total in (
            ("--dp" if self.enable_dp_attention else "--attn-dp-size", topology.dp, "--tp", topology.tp),
            ("--ep", topology.ep, "--tp", topology.tp),
            ("--nnodes", self.nnodes, "the number of ranks from --tp, --pp and --dp", topology.ranks),
        ):
            if total % size:
                sizes = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
                yield f"{name} {size} does not divide {whole}, which is {total}; use one of {sizes}."
        if self.moe_a2a_backend == "deepep" and self.ep_size not in (1, self.tp_size):
            yield f"--moe-a2a-backend deepep spreads experts over all ranks of --tp; use --ep {self.tp_size}."
        if self.requests_per_dp_rank > _MAX_RUNNING:
            yield f"--max-running-requests must be at most {_MAX_RUNNING} for each attention group of --dp."
        if self.node_rank >= self.nnodes:
            yield f"--node-rank must be below --nnodes, which is {self.nnodes}."

    def _feature_problems(self) -> Iterator[str]:
        if self.chunked_prefill_size == 0:
            yield "--chunked-prefill-size cannot be 0; give a number of tokens, or -1 for no limit."
        if self.enable_pd_role_switch and self.is_embedding:
            yield "An embedding worker has no role to switch; leave out --enable-pd-role-switch."
        algorithm, has_model = self.speculative_algorithm, self.speculative_draft_model_path is not None
        if algorithm in ("eagle3", "dflash", "standalone") and not has_model:
            yield f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path."
        if algorithm in (None, "ngram") and has_model:
            yield "--speculative-draft-model-path needs a --speculative-algorithm that uses a model."
        if algorithm != "dspark" and self.speculative_dspark_block_size is not None:
            yield "--speculative-dspark-block-size needs --speculative-algorithm dspark."
        if self.dllm_algorithm and (algorithm or self.is_embedding):
            yield "--speculative-algorithm and --is-embedding have no meaning with --dllm-algorithm; leave them out."
        if algorithm and self.is_embedding:
            yield "An embedding worker generates nothing; leave out --speculative-algorithm."
        if self.has_host_tier and self.disable_radix_cache:
            yield "The host tier and the store extend the prefix cache; leave out --disable-radix-cache."
        shape = self.hicache_ratio, self.hicache_size, self.hicache_write_policy
        if not self.has_host_tier and shape != (2.0, 0.0, WritePolicy.THROUGH):
            tier = "--enable-hierarchical-cache or --hicache-storage-backend"
            yield f"--hicache-ratio, -size and -write-policy need {tier}."
        if self.hicache_storage_backend is None and self.hicache_storage_backend_extra_config != "{}":
            yield "--hicache-storage-backend-extra-config needs a --hicache-storage-backend."

    def _peer_problems(self) -> Iterator[str]:
        for peer in comma_list(self.disaggregation_allowed_peers):
            try:
                ip_network(peer, strict=False) if "/" in peer else canonical_host(peer)
            except ValueError:
                yield f"--disaggregation-allowed-peers has {peer!r}; list names, addresses or networks like 10.0.0.0/8."

    @property
    def kv_events(self) -> KVEventsConfig | None:
        return read_kv_events_config(self.kv_events_config)

    @property
    def max_drafts(self) -> int:
        if self.speculative_algorithm is None:
            return 0
        steps, verified = self.speculative_num_steps, self.speculative_num_draft_tokens
        if self.drafts_blocks:
            steps = self.speculative_dspark_block_size
        return (steps or 3) if verified is None else min(steps or MAX_DRAFTS, verified - 1)

    @property
    def draft_tail_tokens(self) -> int:
        """The prompt tokens that decode computes for its draft head. With HiSparse, that is slow and so off."""
        given = self.speculative_draft_tail_tokens
        return 128 * (not self.enable_hisparse) if given is None else given

    @property
    def drafts_blocks(self) -> bool:
        return self.speculative_algorithm in ("dflash", "dspark")

    @property
    def topology(self) -> Topology:
        dp, replicas = (self.dp_size, 1) if self.enable_dp_attention else (self.attn_dp_size, self.dp_size)
        ep = self.tp_size if self.moe_a2a_backend == "deepep" else self.ep_size
        return Topology(self.tp_size, self.pp_size, dp, ep, replicas)

    def per_dp_rank(self, setting: int | None, default: int) -> int:
        """A limit's part for one DP rank. Attention groups share a stage's limits; replicas each have their own.

        A default is for a node's worth of groups, and grows with any more.
        """
        groups = self.topology.dp
        return default // min(groups, 8) if setting is None else max(1, setting // groups)

    @property
    def requests_per_dp_rank(self) -> int:
        return self.per_dp_rank(self.max_running_requests, 256)

    @property
    def counts_experts(self) -> bool:
        return self.enable_eplb or self.expert_distribution_recorder_mode is not None

    @property
    def maps_experts(self) -> bool:
        """Whether experts may lie in any other way than once each and in order."""
        return self.counts_experts or self.ep_num_redundant_experts > 0 or self.init_expert_location != "trivial"

    @property
    def local_ranks(self) -> range:
        each = self.topology.ranks // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    @property
    def schedulers(self) -> dict[int, range]:
        """By node, the DP ranks that are scheduled there: those whose first rank it has."""
        topology, shares = self.topology, dict[int, range]()
        for dp_rank in range(topology.dp_ranks):
            node = topology.first_member(dp_rank) * self.nnodes // topology.ranks
            shares[node] = range(shares[node].start if node in shares else dp_rank, dp_rank + 1)
        return shares

    def dist_address(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        with suppress(ValueError):
            if 0 < int(port) < 1 << 16:
                return canonical_host(host), int(port)
        raise StartupError("Several nodes need --dist-init-addr HOST:PORT, such as 10.0.0.1:5000 or [fd00::1]:5000.")

    @property
    def mode(self) -> Mode:
        return Mode.UNIFIED if self.disaggregation_mode == "null" else Mode(self.disaggregation_mode)

    def may_be(self, role: Mode) -> bool:
        return self.mode is role or self.enable_pd_role_switch

    @property
    def writes_replies(self) -> bool:
        """Whether it decodes, now or after a switch of its role."""
        return (self.mode is not Mode.PREFILL or self.enable_pd_role_switch) and not self.is_embedding

    @property
    def has_host_tier(self) -> bool:
        return self.enable_hierarchical_cache or self.hicache_storage_backend is not None

    @property
    def has_peers(self) -> bool:
        """Whether it opens the ports over which workers read each other's KV cache."""
        return self.mode.hands_off or self.enable_pd_role_switch or self.has_host_tier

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
        """Names the settings that may go on a child worker's command line, which every user of the host can read."""
        return public_values(self).keys() - {"host", "port", "otlp_traces_endpoint"}

    def config_overrides(self) -> dict[str, Any]:
        complaint = """--json-model-override-args must be a JSON object, like '{"rope_theta": 1e6}'."""
        return json_object(self.json_model_override_args, complaint) | self.diffusion_algorithm().config_overrides

    def diffusion_algorithm(self) -> LowConfidence:
        return read_algorithm(self.dllm_algorithm, self.dllm_algorithm_config)

    def template_variables(self) -> dict[str, Any]:
        complaint = """--default-chat-template-kwargs must be a JSON object, like '{"enable_thinking": false}'."""
        variables = json_object(self.default_chat_template_kwargs, complaint)
        if own := sorted(variables.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise StartupError(f"--default-chat-template-kwargs cannot set {own[0]}, which each request decides.")
        return variables


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(item.strip() for item in (text or "").split(",") if item.strip())
