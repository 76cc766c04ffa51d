"""The benchmark's flags, under the names of sglang.bench_serving where it has one."""

import math
import os
from dataclasses import dataclass
from typing import Any

from baton.bench_serving.server import checked_url
from baton.bench_serving.traces import BLOCK_TOKENS, FORMATS
from baton.utils.errors import StartupError
from baton.utils.flags import check_fields, flag, json_object
from baton.utils.net import bare_host, http_url

KEY_VARIABLE = "OPENAI_API_KEY"
_SERVER, _LOAD, _WORKLOAD, _RESULTS = "Server", "Load", "Workload", "Results"
_TRACE = "Traces (mooncake and azure)"
_SLO = "SLOs for goodput (in milliseconds)"
_SYNTHETIC = ("random", "generated-shared-prefix", "multi-turn")
_USUAL_TURNS = 4
_MAX_SCALE = 64


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The benchmark's settings. Each field is a flag."""

    base_url: str | None = flag(None, _SERVER)
    """the server's URL, such as http://127.0.0.1:30000"""
    host: str = flag("127.0.0.1", _SERVER)
    """the server's host, used with --port"""
    port: int | None = flag(None, _SERVER, minimum=1, maximum=65535)
    """the server's port, in place of --base-url"""
    backend: str = flag("sglang-oai", _SERVER, choices=("sglang-oai", "sglang-oai-chat", "vllm", "vllm-chat"))
    """the API to call: names that end in -chat use /v1/chat/completions, and the others /v1/completions"""
    api_key: str | None = flag(None, _SERVER, secret=True)
    """the server's API key; also read from OPENAI_API_KEY"""
    model: str | None = flag(None, _SERVER)
    """the model to request; if unset, the first that /v1/models lists"""
    served_model_name: str | None = flag(None, _SERVER)
    """the model's name in requests; overrides --model"""
    ready_check_timeout_sec: float = flag(60.0, _SERVER, minimum=0)
    """seconds to wait for the server to be ready"""
    extra_request_body: str = flag("{}", _SERVER)
    """a JSON object whose fields are added to every request"""

    request_rate: float = flag(math.inf, _LOAD, minimum=1e-6)
    """new conversations per second, as a Poisson process; inf starts all at once"""
    max_concurrency: int | None = flag(None, _LOAD, minimum=1)
    """maximum number of conversations in progress"""
    request_timeout: float = flag(600.0, _LOAD, minimum=1e-3)
    """seconds after which a request counts as failed"""
    warmup_requests: int = flag(1, _LOAD, minimum=0)
    """number of warm-up requests, which use other prompts and must succeed"""
    flush_cache: bool = flag(False, _LOAD)
    """call /flush_cache after the warm-up"""
    seed: int = flag(1, _LOAD)
    """the random seed for prompts and arrival times"""

    dataset_name: str = flag("random", _WORKLOAD, choices=(*_SYNTHETIC, *FORMATS))
    """a synthetic workload, or the format of the trace at --dataset-path"""
    tokenizer: str | None = flag(None, _WORKLOAD)
    """a tokenizer's folder or Hugging Face repo id; prompts are built from its one-token words"""
    num_prompts: int = flag(1000, _WORKLOAD, minimum=1)
    """number of conversations in the random and multi-turn workloads, or of a trace's earliest requests"""
    num_turns: int | None = flag(None, _WORKLOAD, minimum=1, aliases=("--gsp-num-turns",))
    """turns in each conversation; if unset, 4 for multi-turn and otherwise 1"""
    random_input_len: int = flag(1024, _WORKLOAD, minimum=1)
    """maximum input tokens that each turn adds"""
    random_output_len: int = flag(1024, _WORKLOAD, minimum=1)
    """maximum output tokens in each reply"""
    random_range_ratio: float = flag(0.0, _WORKLOAD, minimum=0, maximum=1)
    """minimum input and output lengths, as a fraction of the maximum ones"""
    gsp_num_groups: int = flag(64, _WORKLOAD, minimum=1)
    """generated-shared-prefix: number of distinct prefixes"""
    gsp_prompts_per_group: int = flag(16, _WORKLOAD, minimum=1)
    """generated-shared-prefix: conversations that share each prefix"""
    gsp_system_prompt_len: int = flag(2048, _WORKLOAD, minimum=1)
    """generated-shared-prefix: tokens in each prefix"""
    gsp_question_len: int = flag(128, _WORKLOAD, minimum=1)
    """generated-shared-prefix: input tokens that each turn adds"""
    gsp_output_len: int = flag(256, _WORKLOAD, minimum=1)
    """generated-shared-prefix: output tokens in each reply"""
    disable_ignore_eos: bool = flag(False, _WORKLOAD)
    """let replies end at an EOS token, before their full length"""

    dataset_path: str | None = flag(None, _TRACE)
    """the trace's file"""
    mooncake_slowdown_factor: float = flag(1.0, _TRACE, minimum=0, maximum=1e9, aliases=("--trace-slowdown-factor",))
    """multiplies the times of arrival: 2 is half the rate, and 0 sends all at once"""
    trace_input_scale: float = flag(1.0, _TRACE, minimum=1 / BLOCK_TOKENS, maximum=_MAX_SCALE)
    """multiplies the lengths of prompts, and of the prefixes that they share"""
    trace_output_scale: float = flag(1.0, _TRACE, minimum=0, maximum=_MAX_SCALE)
    """multiplies the lengths of replies, each of which keeps at least one token"""
    use_trace_timestamps: bool = flag(False, _TRACE)
    """has no effect, since a trace's times are always used"""

    slo_ttft_ms: float | None = flag(None, _SLO, minimum=0)
    """limit on the time to first token (TTFT)"""
    slo_tpot_ms: float | None = flag(None, _SLO, minimum=0)
    """limit on the mean time per output token (TPOT)"""
    slo_itl_ms: float | None = flag(None, _SLO, minimum=0)
    """limit on the longest inter-token latency (ITL)"""
    slo_e2e_ms: float | None = flag(None, _SLO, minimum=0)
    """limit on the end-to-end latency"""

    output_file: str | None = flag(None, _RESULTS)
    """a file to which the results are appended, as one line of JSON"""
    output_details: bool = flag(False, _RESULTS)
    """include every request in --output-file"""
    cache_report: bool = flag(False, _RESULTS)
    """ask the server where its cached tokens came from; a trace on an sglang back end always does"""
    plot: str | None = flag(None, _RESULTS)
    """an image file for plots of the run, such as run.png; needs the bench extra"""
    disable_tqdm: bool = flag(False, _RESULTS)
    """show no progress bar"""

    def __post_init__(self) -> None:
        check_fields(self)
        self.url()
        self.extra_fields()
        self._check_trace_flags()

    def _check_trace_flags(self) -> None:
        if not self.is_trace:
            scales = self.mooncake_slowdown_factor, self.trace_input_scale, self.trace_output_scale
            if self.dataset_path is not None or self.use_trace_timestamps or scales != (1, 1, 1):
                raise StartupError(f"The flags of traces need --dataset-name {' or '.join(FORMATS)}.")
        elif self.dataset_path is None:
            raise StartupError(f"--dataset-name {self.dataset_name} needs --dataset-path; no trace is downloaded.")
        elif self.request_rate != math.inf:
            raise StartupError("A trace has its own times; in place of --request-rate, give --trace-slowdown-factor.")
        elif self.turns > 1:
            raise StartupError("A trace has a line for every turn; leave out --num-turns.")

    def url(self) -> str:
        if self.base_url is not None:
            return checked_url(self.base_url)
        if self.port is None:
            raise StartupError("Name the server with --base-url, or with --host and --port.")
        return checked_url(http_url(bare_host(self.host), self.port))

    def extra_fields(self) -> dict[str, Any]:
        complaint = '--extra-request-body must be a JSON object, such as {"temperature": 0.6}.'
        asks_sources = self.cache_report or (self.is_trace and self.backend.startswith("sglang"))
        asked = {"return_cached_tokens_details": True} if asks_sources else {}
        return asked | json_object(self.extra_request_body, complaint)

    @property
    def is_trace(self) -> bool:
        return self.dataset_name in FORMATS

    @property
    def key(self) -> str | None:
        return self.api_key or os.environ.get(KEY_VARIABLE)

    @property
    def turns(self) -> int:
        return self.num_turns or (_USUAL_TURNS if self.dataset_name == "multi-turn" else 1)
