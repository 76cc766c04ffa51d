"""The benchmark's flags, under the names of sglang.bench_serving where it has one."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

from baton.bench_serving.server import checked_url
from baton.utils.errors import StartupError
from baton.utils.flags import check_fields, flag
from baton.utils.net import bare_host, http_url

KEY_VARIABLE = "OPENAI_API_KEY"
_SERVER, _LOAD, _WORKLOAD, _RESULTS = "Server", "Load", "Workload", "Results"
_SLO = "SLOs for goodput (in milliseconds)"
_USUAL_TURNS = 4


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The benchmark's settings. Each field is a flag."""

    base_url: str | None = flag(None, _SERVER, "the server's URL, such as http://127.0.0.1:30000")
    host: str = flag("127.0.0.1", _SERVER, "the server's host, used with --port")
    port: int | None = flag(None, _SERVER, "the server's port, in place of --base-url", minimum=1, maximum=65535)
    backend: str = flag(
        "sglang-oai",
        _SERVER,
        "the API to call: names that end in -chat use /v1/chat/completions, and the others /v1/completions",
        choices=("sglang-oai", "sglang-oai-chat", "vllm", "vllm-chat"),
    )
    api_key: str | None = flag(None, _SERVER, f"the server's API key; also read from {KEY_VARIABLE}", secret=True)
    model: str | None = flag(None, _SERVER, "the model to request; if unset, the first that /v1/models lists")
    served_model_name: str | None = flag(None, _SERVER, "the model's name in requests; overrides --model")
    ready_check_timeout_sec: float = flag(60.0, _SERVER, "seconds to wait for the server to be ready", minimum=0)
    extra_request_body: str = flag("{}", _SERVER, "a JSON object whose fields are added to every request")

    request_rate: float = flag(
        math.inf, _LOAD, "new conversations per second, as a Poisson process; inf starts all at once", minimum=1e-6
    )
    max_concurrency: int | None = flag(None, _LOAD, "maximum number of conversations in progress", minimum=1)
    request_timeout: float = flag(600.0, _LOAD, "seconds after which a request counts as failed", minimum=1e-3)
    warmup_requests: int = flag(
        1, _LOAD, "number of warm-up requests, which use other prompts and must succeed", minimum=0
    )
    flush_cache: bool = flag(False, _LOAD, "call /flush_cache after the warm-up")
    seed: int = flag(1, _LOAD, "the random seed for prompts and arrival times")

    dataset_name: str = flag(
        "random", _WORKLOAD, "the synthetic workload", choices=("random", "generated-shared-prefix", "multi-turn")
    )
    tokenizer: str | None = flag(
        None, _WORKLOAD, "a tokenizer's folder or Hugging Face repo id; prompts are built from its one-token words"
    )
    num_prompts: int = flag(
        1000, _WORKLOAD, "number of conversations in the random and multi-turn workloads", minimum=1
    )
    num_turns: int | None = flag(
        None,
        _WORKLOAD,
        f"turns in each conversation; if unset, {_USUAL_TURNS} for multi-turn and otherwise 1",
        minimum=1,
        aliases=("--gsp-num-turns",),
    )
    random_input_len: int = flag(1024, _WORKLOAD, "maximum input tokens that each turn adds", minimum=1)
    random_output_len: int = flag(1024, _WORKLOAD, "maximum output tokens in each reply", minimum=1)
    random_range_ratio: float = flag(
        0.0, _WORKLOAD, "minimum input and output lengths, as a fraction of the maximum ones", minimum=0, maximum=1
    )
    gsp_num_groups: int = flag(64, _WORKLOAD, "generated-shared-prefix: number of distinct prefixes", minimum=1)
    gsp_prompts_per_group: int = flag(
        16, _WORKLOAD, "generated-shared-prefix: conversations that share each prefix", minimum=1
    )
    gsp_system_prompt_len: int = flag(2048, _WORKLOAD, "generated-shared-prefix: tokens in each prefix", minimum=1)
    gsp_question_len: int = flag(128, _WORKLOAD, "generated-shared-prefix: input tokens that each turn adds", minimum=1)
    gsp_output_len: int = flag(256, _WORKLOAD, "generated-shared-prefix: output tokens in each reply", minimum=1)
    disable_ignore_eos: bool = flag(False, _WORKLOAD, "let replies end at an EOS token, before their full length")

    slo_ttft_ms: float | None = flag(None, _SLO, "limit on the time to first token (TTFT)", minimum=0)
    slo_tpot_ms: float | None = flag(None, _SLO, "limit on the mean time per output token (TPOT)", minimum=0)
    slo_itl_ms: float | None = flag(None, _SLO, "limit on the longest inter-token latency (ITL)", minimum=0)
    slo_e2e_ms: float | None = flag(None, _SLO, "limit on the end-to-end latency", minimum=0)

    output_file: str | None = flag(None, _RESULTS, "a file to which the results are appended, as one line of JSON")
    output_details: bool = flag(False, _RESULTS, "include every request in --output-file")
    plot: str | None = flag(
        None, _RESULTS, "an image file for plots of the run, such as run.png; needs the bench extra"
    )
    disable_tqdm: bool = flag(False, _RESULTS, "show no progress bar")

    def __post_init__(self) -> None:
        check_fields(self)
        self.url()
        self.extra_fields()

    def url(self) -> str:
        if self.base_url is not None:
            return checked_url(self.base_url)
        if self.port is None:
            raise StartupError("Name the server with --base-url, or with --host and --port.")
        return checked_url(http_url(bare_host(self.host), self.port))

    def extra_fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.extra_request_body)
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            raise StartupError('--extra-request-body must be a JSON object, such as {"temperature": 0.6}.')
        return fields

    @property
    def key(self) -> str | None:
        return self.api_key or os.environ.get(KEY_VARIABLE)

    @property
    def turns(self) -> int:
        return self.num_turns or (_USUAL_TURNS if self.dataset_name == "multi-turn" else 1)
