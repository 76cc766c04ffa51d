"""SGLang's flags and variables, each by name, and the three ways to give them."""

import dataclasses
import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from baton import cli, launch_router
from baton.bench_serving.options import BenchOptions
from baton.compare import CompareOptions
from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser, from_keywords
from baton.utils.errors import StartupError
from baton.utils.flags import Parser

# A command line, and the field that it sets.
WORKING = {
    "--model other": ("model_path", "other"),
    "--tokenizer-path t": ("tokenizer_path", "t"),
    "--skip-tokenizer-init": ("skip_tokenizer_init", True),
    "--load-format dummy": ("load_format", "dummy"),
    "--revision 0123": ("revision", "0123"),
    "--download-dir d": ("download_dir", "d"),
    "--context-length 99": ("context_length", 99),
    "--dtype half": ("dtype", "half"),
    "--quantization fp8": ("quantization", "fp8"),
    "--kv-cache-dtype fp8_e4m3": ("kv_cache_dtype", "fp8_e4m3"),
    """--json-model-override-args '{"a": 1}'""": ("json_model_override_args", '{"a": 1}'),
    "--host 0.0.0.0": ("host", "0.0.0.0"),
    "--port 1": ("port", 1),
    "--served-model-name n": ("served_model_name", "n"),
    "--api-key k": ("api_key", "k"),
    "--admin-api-key k": ("admin_api_key", "k"),
    "--chat-template f": ("chat_template", "f"),
    "--reasoning-parser qwen3": ("reasoning_parser", "qwen3"),
    "--tool-call-parser deepseekv3": ("tool_call_parser", "deepseekv3"),
    "--sampling-defaults openai": ("sampling_defaults", "openai"),
    """--preferred-sampling-params '{"top_k": 2}'""": ("preferred_sampling_params", '{"top_k": 2}'),
    "--stream-interval 2": ("stream_interval", 2),
    "--incremental-streaming-output": ("incremental_streaming_output", True),
    "--stream-output": ("incremental_streaming_output", True),
    "--allow-auto-truncate": ("allow_auto_truncate", True),
    "--skip-server-warmup": ("skip_server_warmup", True),
    "--enable-memory-saver": ("enable_memory_saver", True),
    "--weight-version 1.10": ("weight_version", "1.10"),
    "--mem-fraction-static 0.5": ("mem_fraction_static", 0.5),
    "--max-running-requests 7": ("max_running_requests", 7),
    "--max-total-tokens 70": ("max_total_tokens", 70),
    "--max-queued-requests 7": ("max_queued_requests", 7),
    "--chunked-prefill-size -1": ("chunked_prefill_size", -1),
    "--page-size 1": ("page_size", 1),
    "--enable-priority-scheduling": ("enable_priority_scheduling", True),
    "--disable-overlap-schedule": ("disable_overlap_schedule", True),
    "--disable-radix-cache": ("disable_radix_cache", True),
    **{f"{name} 2": ("tp_size", 2) for name in ("--tp-size", "--tensor-parallel-size", "--tp")},
    **{f"{name} 2": ("dp_size", 2) for name in ("--dp-size", "--data-parallel-size", "--dp")},
    **{f"{name} 2": ("pp_size", 2) for name in ("--pp-size", "--pipeline-parallel-size", "--pp")},
    **{f"--tp 2 {name} 2": ("ep_size", 2) for name in ("--ep-size", "--expert-parallel-size", "--ep")},
    "--tp 2 --attn-dp-size 2": ("attn_dp_size", 2),
    "--enable-dp-attention": ("enable_dp_attention", True),
    "--enable-dp-lm-head": ("enable_dp_lm_head", True),
    "--disable-custom-all-reduce": ("disable_custom_all_reduce", True),
    "--enable-torch-symm-mem": ("enable_torch_symm_mem", True),
    "--moe-a2a-backend deepep": ("moe_a2a_backend", "deepep"),
    "--enable-deepep-moe": ("moe_a2a_backend", "deepep"),
    "--deepep-mode normal": ("deepep_mode", "normal"),
    "--tp 2 --nnodes 2 --dist-init-addr a:1": ("nnodes", 2),
    "--tp 2 --nnodes 2 --node-rank 1 --nccl-init-addr a:1": ("node_rank", 1),
    "--dist-timeout 5": ("dist_timeout", 5),
    "--device cpu": ("device", "cpu"),
    "--base-gpu-id 1": ("base_gpu_id", 1),
    "--gpu-id-step 2": ("gpu_id_step", 2),
    "--random-seed 3": ("random_seed", 3),
    "--watchdog-timeout 9": ("watchdog_timeout", 9),
    "--attention-backend fa3": ("attention_backend", "fa3"),
    "--disable-cuda-graph": ("disable_cuda_graph", True),
    "--cuda-graph-backend-decode disabled": ("disable_cuda_graph", True),
    "--cuda-graph-backend-prefill disabled": ("cuda_graph_max_prefill_tokens", 0),
    "--disable-piecewise-cuda-graph": ("cuda_graph_max_prefill_tokens", 0),
    "--cuda-graph-max-bs 8": ("cuda_graph_max_bs", 8),
    "--cuda-graph-max-bs-decode 8": ("cuda_graph_max_bs", 8),
    "--cuda-graph-max-bs-prefill 64": ("cuda_graph_max_prefill_tokens", 64),
    "--cuda-graph-bs 1 8 2": ("cuda_graph_max_bs", 8),
    "--cuda-graph-bs-decode 1 8 2": ("cuda_graph_max_bs", 8),
    "--cuda-graph-bs-prefill 64 32": ("cuda_graph_max_prefill_tokens", 64),
    "--speculative-algorithm EAGLE": ("speculative_algorithm", "eagle"),
    "--speculative-algorithm EAGLE3 --speculative-draft-model-path d": ("speculative_draft_model_path", "d"),
    "--speculative-algorithm EAGLE3 --speculative-draft-model d": ("speculative_draft_model_path", "d"),
    "--speculative-num-steps 2": ("speculative_num_steps", 2),
    "--speculative-num-draft-tokens 4": ("speculative_num_draft_tokens", 4),
    "--log-level DEBUG": ("log_level", "debug"),
    "--log-level-http info": ("log_level_http", "info"),
    "--log-requests": ("log_requests", True),
    "--decode-log-interval 1": ("decode_log_interval", 1),
    "--enable-request-time-stats-logging": ("enable_request_time_stats_logging", True),
    "--disaggregation-mode decode": ("disaggregation_mode", "decode"),
    "--disaggregation-transfer-backend mooncake_tcp": ("disaggregation_transfer_backend", "mooncake_tcp"),
    "--disaggregation-bootstrap-port 9": ("disaggregation_bootstrap_port", 9),
    "--disaggregation-ib-device a,b": ("disaggregation_ib_device", "a,b"),
    "--disaggregation-enable-kv-checksum": ("disaggregation_enable_kv_checksum", True),
    "--num-reserved-decode-tokens 0": ("num_reserved_decode_tokens", 0),
    "--disable-decode-cuda-graph": ("disable_cuda_graph", True),
    "--disable-prefill-cuda-graph": ("cuda_graph_max_prefill_tokens", 0),
    "--tp 2 --attention-data-parallel-size 2": ("attn_dp_size", 2),
    """--enable-hisparse --hierarchical-sparse-attention-extra-config '{"top_k": 8}'""": (
        "hisparse_config",
        '{"top_k": 8}',
    ),
    "--context-length 128Ki": ("context_length", 131_072),
    "--max-total-tokens 1.001M": ("max_total_tokens", 1_001_000),
}
NOTED = """
    --tokenizer-mode slow; --trust-remote-code; --enable-cache-report
    --max-prefill-tokens 16384; --prefill-max-requests 4; --schedule-policy lpm; --schedule-conservativeness 0.3
    --enable-mixed-chunk; --radix-eviction-policy lfu
    --moe-dense-tp-size 1; --load-balance-method round_robin; --nccl-port 5000; --sampling-backend flashinfer
    --grammar-backend xgrammar; --enable-torch-compile; --enable-metrics
    --cuda-graph-backend-decode full; --cuda-graph-backend-prefill breakable; --attention-backend flashmla
    --load-format fastsafetensors; --disaggregation-decode-allocation-policy prefill_complete
    --disaggregation-decode-enable-radix-cache; --disaggregation-decode-retraction-backup cpu_tensor
    --disaggregation-decode-extra-slots 8; --disaggregation-decode-polling-interval 2
    --disaggregation-decode-host-receive-threshold 1.0; --optimistic-prefill-attempts 2
    --disaggregation-decode-tp 8; --disaggregation-decode-dp 8; --disaggregation-prefill-pp 2
    --prefill-round-robin-balance; --disaggregation-transfer-backend fake; --speculative-eagle-topk 4
    --moe-runner-backend marlin; --swa-full-tokens-ratio 0.1; --numa-node 0 1; --disable-flashinfer-autotune
    --dcp-size 1; --model-type LLM; --speculative-accept-threshold-acc 1.0; --attention-backend aiter
"""
REFUSED = {
    "--disaggregation-decode-host-receive-threshold 0.9": "waits for room",
    "--enable-deterministic-inference": "batch-invariant",
    "--lora-paths a b": "LoRA",
    "--quantization bitsandbytes": "no such format; choose one of fp8, ",
    "--kv-cache-dtype fp8_e5m2": "e4m3",
    "--load-format gguf": "safetensors",
    "--device xpu": "NVIDIA",
    "--speculative-eagle-topk 0": "at least 1",
    "--disaggregation-transfer-backend ascend": "no such transport",
    "--speculative-algorithm DFLY": "'dfly': Baton has no such drafter",
    "--dcp-size 4": "--dcp-size 4 is not supported: Baton has no context parallelism",
    "--enable-waterfill": "on the rank that has the token",
    "--ep-dispatch-algorithm fake": "always takes the experts that the router chose",
    "--enable-fp32-lm-head": "no fp32 head",
    "--speculative-accept-threshold-single 0.9": "lossy",
    "--ssl-certfile f": "TLS",
    "--model-type diffusion": "no models that make images",
    "--attention-data-parallel-size 0": "--attn-dp-size must be at least 1",
    "--context-length 8K": "invalid int value: '8K'",
    """--cuda-graph-config '{"verify": {}}'""": "unknown field `verify`",
    """--cuda-graph-config '{"decode": {"bs": [0]}}'""": "decode.bs",
}
ABBREVIATIONS = {
    "--mem-fraction 0.5": "--mem-fraction-static 0.5",
    "--mem-frac 0.5": "--mem-fraction-static 0.5",
    "--trust-remote": "--trust-remote-code",
    "--context-len 9": "--context-length 9",
    "--chunked-prefill 9": "--chunked-prefill-size 9",
    "--max-running 9": "--max-running-requests 9",
    "--disable-radix": "--disable-radix-cache",
    "--disable-overlap": "--disable-overlap-schedule",
    "--served-model n": "--served-model-name n",
    "--speculative-algo NEXTN": "--speculative-algorithm NEXTN",
    "--tp 2 --nnode 2 --dist-init a:1": "--tp 2 --nnodes 2 --dist-init-addr a:1",
    "--trust": "--trust-remote-code",
    "--attention fa3": "--attention-backend fa3",
    "--disable-pr": "--disable-priority-preemption",
    "--disable-pre": "--disable-prefill-cuda-graph",
}
PD = "SGLANG_DISAGGREGATION_"
NOTED_VARIABLES = [
    *(PD + name for name in ("BOOTSTRAP_TIMEOUT", "WAITING_TIMEOUT", "THREAD_POOL_SIZE", "QUEUE_SIZE")),
    *(PD + name for name in ("DEFERRED_DECODE_KV_RELEASE", "DEFERRED_DECODE_KV_RELEASE_TIMEOUT", "ZMQ_MAX_SOCKETS")),
    *(PD + name for name in ("BOOTSTRAP_ENTRY_CLEANUP_INTERVAL", "ENGINE_INIT_TIMEOUT", "ZMQ_SEND_TIMEOUT")),
    *(PD + name for name in ("NIXL_BACKEND", "NIXL_BACKEND_PARAMS", "FORCE_QUERY_PREFILL_DP_RANK")),
    *(PD + "ALL_CP_RANKS_TRANSFER", "SGLANG_DISAGG_STAGING_BUFFER", "SGLANG_DISAGG_STAGING_POOL_SIZE_MB"),
    *("SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX", "SGLANG_TIMEOUT_KEEP_ALIVE", "SGLANG_HEALTH_CHECK_TIMEOUT"),
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
    *(PD + name for name in ("HEARTBEAT_INTERVAL", "HEARTBEAT_MAX_FAILURE", "PREFILL_RELEASE_DRAIN_TIMEOUT")),
    PD + "BOOTSTRAP_LISTEN_BACKLOG",
]
PARSER = WorkerParser()


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SGLANG_")]:
        monkeypatch.delenv(name)


def parse(line=""):
    return ServerArgs(**PARSER.read(["--model-path", "m", *shlex.split(line)]))


def keywords_of(line):
    keywords = {"model_path": "m"}
    for flag in line.split("--")[1:]:
        name, *values = shlex.split(flag)
        keywords[name.replace("-", "_")] = values if len(values) > 1 else values[0] if values else True
    return keywords


@pytest.fixture
def config(tmp_path):
    def write(content):
        (tmp_path / "flags.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config {tmp_path / 'flags.yaml'}"

    return write


@pytest.mark.parametrize("line", WORKING)
def test_a_working_flag_sets_its_field(line, caplog):
    field, value = WORKING[line]
    assert getattr(parse(line), field) == value != getattr(parse(), field)
    assert from_keywords(keywords_of(line)) == parse(line)
    assert not caplog.records


@pytest.mark.parametrize("line", NOTED.replace("\n", ";").strip("; ").split(";"))
def test_a_needless_flag_changes_nothing_and_says_so(line, caplog):
    assert parse(line) == from_keywords(keywords_of(line)) == parse()
    assert [message.split()[0] for message in caplog.messages] == [line.split()[0]] * 2


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--tp 4 --moe-a2a-backend megamoe", "--tp 4 --moe-a2a-backend deepep"),
        (
            """--cuda-graph-config '{"decode": {"backend": "full", "max_bs": 8}, "prefill": {"bs": [64, 32]}}'""",
            "--cuda-graph-max-bs 8 --cuda-graph-max-prefill-tokens 64",
        ),
        (
            """--cuda-graph-config '{"prefill": {"backend": "disabled", "max_bs": 8}}'""",
            "--cuda-graph-max-prefill-tokens 0",
        ),
    ],
)
def test_a_flag_that_is_honoured_in_part_says_so(line, meaning, caplog):
    assert parse(line) == parse(meaning) != parse()
    assert len(caplog.messages) == 1


def test_a_chain_of_drafts_is_taken_in_silence(caplog):
    assert parse("--speculative-eagle-topk 1") == parse() and not caplog.records


@pytest.mark.parametrize("settings", [ServerArgs, launch_router.RouterArgs, BenchOptions, CompareOptions])
def test_every_flag_has_a_docstring_for_its_help(settings):
    (parser := Parser("test")).add_fields(settings)
    helps = [help for _, rows in parser.sections() for _, help in rows]
    assert len(helps) == len(dataclasses.fields(settings))
    assert all(help.partition(" (default: ")[0] and "\n" not in help for help in helps)


@pytest.mark.parametrize("line", REFUSED)
def test_a_missing_feature_is_refused_with_the_reason(line):
    with pytest.raises(StartupError, match=REFUSED[line]):
        parse(line)
    with pytest.raises(StartupError, match=REFUSED[line]):
        from_keywords(keywords_of(line))


@pytest.mark.parametrize("short", ABBREVIATIONS)
def test_the_usual_abbreviations(short):
    assert parse(short) == parse(ABBREVIATIONS[short])


@pytest.mark.parametrize("name", NOTED_VARIABLES)
def test_a_needless_variable_changes_nothing_and_says_so(name, monkeypatch, caplog):
    plain = parse()
    monkeypatch.setenv(name, "100000")
    assert parse() == plain and [message.split()[0] for message in caplog.messages] == [name]


def test_a_variable_sets_its_field(monkeypatch):
    for word, truth in {"True": True, "1": True, "false": False, "": False}.items():
        monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", word)
        assert parse().return_original_logprob is truth


@pytest.mark.parametrize(
    ("name", "value", "phrase"),
    [
        (PD + "NIXL_BACKEND", "LIBFABRIC", "only over UCX"),
        (PD + "SAMPLING_MASK_MAX_TOKENS", "64", "no sampling masks"),
        (PD + "SAMPLING_MASK_MAX_TOKENS", "nan", "must be a number"),
        (PD + "SAMPLING_MASK_MAX_TOKENS", "two", "must be a number"),
        ("SGLANG_RETURN_ORIGINAL_LOGPROB", "maybe", "true or false"),
    ],
)
def test_a_refused_variable_is_named(name, value, phrase, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=f"{name}.*{phrase}"):
        parse("--disaggregation-transfer-backend nixl")


FILE = """\
# A comment
model-path: from-the-file
tensor_parallel_size: 2
disaggregation-mode: null
disable-radix-cache: true
log-requests: false
enable-hicache: false
weight-version: 1.10
api-key: 0123
watchdog-timeout: 1e6
cuda-graph-bs-decode: [1, 8, 2]
disaggregation-ib-device:
  - mlx5_0
  - mlx5_1
json-model-override-args: {rope_theta: 5.0, tie_word_embeddings: true}
"""
LINE = """--tp 2 --disable-radix-cache --weight-version 1.10 --api-key 0123 --watchdog-timeout 1e6 --cuda-graph-max-bs 8
    --disaggregation-ib-device mlx5_0,mlx5_1
    --json-model-override-args '{"rope_theta": 5.0, "tie_word_embeddings": true}'"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_means_what_its_command_line_does(config, encoding, newline):
    flag = config(FILE.replace("\n", newline).encode(encoding))
    assert parse(flag) == parse(LINE)
    assert from_keywords({"config": Path(flag.split()[1])}) == parse(LINE + " --model from-the-file")


def test_the_command_line_goes_before_the_file_under_any_name(config):
    flag = config("tp-size: 4\ncuda-graph-bs: [64]\nquantization: awq\npage-size: 8")
    line = "--tensor-parallel-size 2 --cuda-graph-max-bs 8 --quantization fp8"
    assert parse(f"{line} {flag}") == parse(f"{flag} {line}") == dataclasses.replace(parse(line), page_size=8)
    assert parse(config("# nothing\n")) == parse()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("page-sise: 4", "did you mean --page-size"),
        ("page-size: many", "--page-size: invalid int value"),
        ("page-size: yes", "--page-size takes a value"),
        ("disable-radix-cache: 'no'", "--disable-radix-cache takes true or false"),
        ("- tp-size\n- 2", "must map flags to values"),
        ("1: 2", "must map flags to values"),
        ("port: 1\napi-key: hunter2: x", "line 2 is not valid YAML"),
        ("port: !!python/name:os.sep", "line 1 is not valid YAML"),
        (b"host: \xff\xfe", "UTF-8"),
        ("config: other.yaml", "another file"),
        ("help: true", "no flag '--help'"),
    ],
)
def test_a_mistake_in_a_file_names_it_in_one_line(config, content, phrase):
    with pytest.raises(StartupError, match=f"--config .*flags.yaml: .*{phrase}") as caught:
        parse(config(content))
    assert "\n" not in str(caught.value) and "hunter2" not in str(caught.value)


# A wrong flag, and the words that report it.
WRONG = {
    "--no-such-flag hunter2": "'--no-such-flag'",
    "--hf-token=hunter2": "'--hf-token'",
    "--page-sise 4": "'--page-sise' (did you mean --page-size?)",
    "--tokenizer t": "'--tokenizer' (did you mean --tokenizer-mode or --tokenizer-path or",
    "--enable-lora": "--enable-lora is not supported",
    "--enable-multimodal": "--enable-multimodal is not supported",
    "--quantization gguf": "--quantization cannot be 'gguf'",
    "--stream-interval many": "--stream-interval: invalid int value",
    "--cuda-graph-bs 1 two": "--cuda-graph-bs: invalid int value",
    "--max-running-requests 0": "--max-running-requests must be at least 1",
}


def refusal(read, *arguments):
    with pytest.raises(StartupError) as caught:
        read(*arguments)
    assert "\n" not in str(caught.value) and "hunter2" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("seed", range(20))
def test_one_start_reports_every_wrong_flag_and_no_other(seed, config):
    rng = random.Random(seed)
    wrong = rng.sample(sorted(WRONG), rng.randint(1, len(WRONG)))
    line, cut = " ".join(rng.sample([*wrong, "--tp 2", "--log-requests"], len(wrong) + 2)), rng.randint(0, len(wrong))
    filed = config(json.dumps(keywords_of(" ".join(wrong[:cut]).replace("=", " "))))
    for message in (
        refusal(parse, line),
        refusal(cli.read_command, ["up", "--model", "m", *line.split()]),
        refusal(from_keywords, keywords_of(line.replace("=", " "))),
        refusal(parse, " ".join([filed, *wrong[cut:]])),
    ):
        assert {flag for flag, words in WRONG.items() if words in message} == set(wrong)
    assert parse() == ServerArgs(model_path="m")


@pytest.mark.parametrize(
    ("line", "requests"),
    [
        ("", 256),
        ("--dp 16", 256),
        ("--tp 8 --dp 8 --enable-dp-attention", 32),
        ("--tp 144 --dp 144 --enable-dp-attention", 32),
        ("--tp 144 --dp 144 --enable-dp-attention --max-running-requests 18432", 128),
    ],
)
def test_a_dp_rank_of_a_wide_worker_keeps_a_useful_share_of_the_requests(line, requests):
    assert parse(line).requests_per_dp_rank == requests


def test_one_dp_rank_runs_a_bounded_number_of_requests():
    assert "at most 16384" in refusal(parse, "--max-running-requests 16385")


def test_wrong_variables_are_reported_with_the_flags(monkeypatch):
    names = {PD + "SAMPLING_MASK_MAX_TOKENS": "1", PD + "NIXL_BACKEND": "GDS", "SGLANG_RETURN_ORIGINAL_LOGPROB": "2"}
    for name, value in names.items():
        monkeypatch.setenv(name, value)
    message = refusal(parse, "--disaggregation-transfer-backend nixl --enable-lora")
    assert all(name in message for name in (*names, "--enable-lora"))


def test_the_gateway_reports_every_wrong_flag():
    line = "--decode http://d --no-such 1 --port x --tls-key-path=f --tool-call-parser z --worker-timeout 0"
    message = refusal(launch_router.read_command, line.split())
    assert all(word.partition("=")[0] in message for word in line.split()[2:] if word.startswith("--"))


def test_what_is_absent_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"none\.yaml: it cannot be read"):
        parse(f"--config {tmp_path / 'none.yaml'}")
    with pytest.raises(StartupError, match="--model-path is required"):
        PARSER.read([])


def test_keywords_are_python_values():
    keywords = {"model_path": Path("m"), "api_key": "-k", "preferred_sampling_params": {"top_k": 2}, "revision": None}
    line = """--api-key=-k --preferred-sampling-params '{"top_k": 2}'"""
    assert from_keywords(keywords | {"enable_lora": False, "lora_paths": []}) == parse(line)
    assert from_keywords(dataclasses.asdict(parse(LINE))) == parse(LINE)
    with pytest.raises(StartupError, match="did you mean --tp-size"):
        from_keywords({"model_path": "m", "tp_sise": 2})


def test_help_is_grouped_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "launch_server", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "baton.config.server_args" in imported and not imported & {
        "torch",
        "numpy",
        "fastapi",
        "aiohttp",
        "tokenizers",
        "yaml",
    }
    assert all(f"\n{title}:\n" in result.stdout for title in ("Model", "Serving", "Parallelism", "Hand-off", "Refused"))


@pytest.mark.parametrize(
    "line", ["--enable-hicache", "--disaggregation-decode-enable-offload-kvcache", "--hicache-storage-backend file"]
)
def test_each_of_sglangs_ways_turns_the_host_tier_on(line):
    assert parse(line).has_host_tier and not parse().has_host_tier
    with pytest.raises(StartupError, match="leave out --disable-radix-cache"):
        parse(f"{line} --disable-radix-cache")


@pytest.mark.parametrize("line", ["--hicache-ratio 3", "--hicache-size 1", "--hicache-write-policy write_back"])
def test_the_host_tiers_flags_are_refused_without_it(line):
    with pytest.raises(StartupError, match="need --enable-hierarchical-cache"):
        parse(line)
