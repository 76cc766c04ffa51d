"""The benchmark's flags, under the names of sglang.bench_serving where it has one."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

from baton.bench_serving.server import checked_url
from baton.utils.errors import StartupError
from baton.utils.flags import check_fields, flag
from baton.utils.net import http_url

KEY_VARIABLE = "OPENAI_API_KEY"
_SERVER, _LOAD, _WORKLOAD, _RESULTS = "Server", "Load", "Workload", "Results"
_SLO = "A good request (in milliseconds)"
_USUAL_TURNS = 4


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    base_url: str | None = flag(None, _SERVER, "such as http://127.0.0.1:30000")
    host: str = flag("127.0.0.1", _SERVER, "goes with --port")
    port: int | None = flag(None, _SERVER, "in place of --base-url", least=1, most=65535)
    backend: str = flag(
        "sglang-oai",
        _SERVER,
        "those that end in -chat use /v1/chat/completions, and the others /v1/completions",
        choices=("sglang-oai", "sglang-oai-chat", "vllm", "vllm-chat"),
    )
    api_key: str | None = flag(None, _SERVER, f"also read from {KEY_VARIABLE}", secret=True)
    model: str | None = flag(None, _SERVER, "the first in /v1/models, if unset")
    served_model_name: str | None = flag(None, _SERVER, "goes before --model")
    ready_check_timeout_sec: float = flag(60.0, _SERVER, "how long to wait for the server to start", least=0)
    extra_request_body: str = flag("{}", _SERVER, "JSON that is added to every request")

    request_rate: float = flag(math.inf, _LOAD, "conversations a second, as a Poisson process", least=1e-6)
    max_concurrency: int | None = flag(None, _LOAD, "the most conversations in progress", least=1)
    request_timeout: float = flag(600.0, _LOAD, "seconds after which a request has failed", least=1e-3)
    warmup_requests: int = flag(1, _LOAD, "go first, with other prompts, and must succeed", least=0)
    flush_cache: bool = flag(False, _LOAD, "call /flush_cache after the warm-up")
    seed: int = flag(1, _LOAD, "of the prompts and the arrivals")

    dataset_name: str = flag(
        "random", _WORKLOAD, "all are made up", choices=("random", "generated-shared-prefix", "multi-turn")
    )
    tokenizer: str | None = flag(None, _WORKLOAD, "a folder or hub name to draw one-token words from")
    num_prompts: int = flag(1000, _WORKLOAD, "conversations of random and multi-turn", least=1)
    num_turns: int | None = flag(
        None, _WORKLOAD, f"in each: {_USUAL_TURNS} for multi-turn, or else 1", least=1, aliases=("--gsp-num-turns",)
    )
    random_input_len: int = flag(1024, _WORKLOAD, "the most tokens that a turn adds", least=1)
    random_output_len: int = flag(1024, _WORKLOAD, "the most tokens in a reply", least=1)
    random_range_ratio: float = flag(0.0, _WORKLOAD, "the least lengths, as a share of those", least=0, most=1)
    gsp_num_groups: int = flag(64, _WORKLOAD, "shared prefixes", least=1)
    gsp_prompts_per_group: int = flag(16, _WORKLOAD, "conversations that share each", least=1)
    gsp_system_prompt_len: int = flag(2048, _WORKLOAD, "tokens in each", least=1)
    gsp_question_len: int = flag(128, _WORKLOAD, "tokens that a turn adds to it", least=1)
    gsp_output_len: int = flag(256, _WORKLOAD, "tokens in a reply", least=1)
    disable_ignore_eos: bool = flag(False, _WORKLOAD, "let replies end early")

    slo_ttft_ms: float | None = flag(None, _SLO, "has its first token within this", least=0)
    slo_tpot_ms: float | None = flag(None, _SLO, "has later ones this far apart on average, at most", least=0)
    slo_itl_ms: float | None = flag(None, _SLO, "has no longer gap than this", least=0)
    slo_e2e_ms: float | None = flag(None, _SLO, "has its last token within this", least=0)

    output_file: str | None = flag(None, _RESULTS, "gets one more line of JSON")
    output_details: bool = flag(False, _RESULTS, "that line has every request too")
    plot: str | None = flag(None, _RESULTS, "a picture to write, such as run.png; needs the bench extra")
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
        return checked_url(http_url(self.host, self.port))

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
