"""Published shapes at default flags, without values, under the worst load that the limits allow.

The host fails a test if a kernel is compiled after the warm-up, or if a step waits where the manual does not say so.
A step that runs out of memory ends its worker.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.server.checks import MAX_TOP_LOGPROBS
from simulated_gpu.host import GIB
from support import published, published_recent
from support.checkpoints import build_tokenizer
from support.oracle import random_prompt
from support.servers import Gateway, Worker, running, wait_until

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(1200)]

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_PER_LAYER = "layer_types", "mlp_layer_types", "indexer_types"
# The config, how it is cut, and the GiB of the missing layers. The last four need several GPUs, and get a rank's 60.
MODELS = {
    "Llama-8B": (LLAMA_8B, {"num_hidden_layers": 2}, 12),
    "Gemma-27B": (published.GEMMA3_27B, {"num_hidden_layers": 6}, 43),
    "Qwen3.5-4B": (published.QWEN3_5_4B, {"num_hidden_layers": 4, "layer_types": None}, 6),
    "Qwen3-Next-FP8": (published.QWEN3_NEXT_80B_FP8, {"num_hidden_layers": 4}, 52),
    "DeepSeek-V3.1": (published.DEEPSEEK_V3_1, {"num_hidden_layers": 2, "first_k_dense_replace": 1}, 45),
    "DeepSeek-V4-Flash": (published_recent.DEEPSEEK_V4_FLASH, {"num_hidden_layers": 4}, 44),
    "GLM-5.2-NVFP4": (published_recent.GLM_5_2_NVFP4, {"num_hidden_layers": 4} | dict.fromkeys(_PER_LAYER), 29),
}
MAX_RUNNING, CHUNK_TOKENS = 256, 8192
NEXTN, NGRAM = ({"speculative_algorithm": name, "disable_adaptive_speculation": True} for name in ("nextn", "ngram"))
SAMPLINGS = {"temperature": 0}, {"temperature": 1}, {"top_p": 0.9, "top_k": 20}
# Without values every token is 0, which spells "!".
EVERYTHING = {"top_p": 0.9, "presence_penalty": 1.5, "logit_bias": {"5": 1}, "regex": "!*", "temperature": 0.7}


def case(name, kind, flags=None, **options):
    first_flag = [f"{flag}={value}" for flag, value in (flags or {}).items()][:1]
    return pytest.param(name, kind, flags or {}, id="-".join([name, kind, *first_flag]), **options)


def write_model(name, folder):
    (config, cut, _), tokenizer = MODELS[name], build_tokenizer()
    ends = {"eos_token_id": tokenizer.eos_token_id}
    text = {key: value for key, value in (config.get("text_config", config) | cut | ends).items() if value is not None}
    (folder / "config.json").write_text(
        json.dumps(config | ends | {"text_config": text} if "text_config" in config else text)
    )
    tokenizer.save_pretrained(folder)
    return folder


def generate(server, lengths, samplings, **fields):
    prompts = [random_prompt(length, number) for number, length in enumerate(lengths)]
    body = {"input_ids": prompts, "sampling_params": [each | {"ignore_eos": True} for each in samplings], **fields}
    response = server.post("/generate", body, timeout=900)
    assert response.status_code == 200, response.text
    assert [len(reply["output_ids"]) for reply in response.json()] == [each["max_new_tokens"] for each in samplings]


def send_steps_of_every_size(server):
    batches = [1], [2], [17], [33] * 3, [300], [5, 1000, 16], [700] * 9, [9000], [3] * 20, [40] * 40, [257] * 70
    for number, lengths in enumerate(batches):
        settings = [SAMPLINGS[number % 3] | {"max_new_tokens": 2 + each % 3} for each in range(len(lengths))]
        generate(server, lengths, settings)


def check_the_largest_step(worker, host):
    """Every row asks for everything, one has the longest history, and the last one's chunks are scored beside them."""
    sampling = EVERYTHING | {"max_new_tokens": 30}
    longest = worker.get("/v1/models").json()["data"][0]["max_model_len"] - sampling["max_new_tokens"] - 1
    batches = (
        ([longest], {"top_logprobs_num": MAX_TOP_LOGPROBS}),
        ([6] * (MAX_RUNNING - 2), {}),
        ([3 * CHUNK_TOKENS], {"logprob_start_len": 0}),
    )
    # They queue up in this order during a pause, so that none ends before the last has begun.
    assert worker.post("/pause_generation", {}).status_code == 200
    with ThreadPoolExecutor(len(batches)) as pool:
        replies = []
        try:
            for lengths, fields in batches:
                waiting = worker.load()["num_waiting_reqs"] + len(lengths)
                samplings = [sampling] * len(lengths)
                replies.append(pool.submit(generate, worker, lengths, samplings, return_logprob=True, **fields))
                wait_until(lambda n=waiting: replies[-1].done() or worker.load()["num_waiting_reqs"] == n, 120)
        finally:
            worker.post("/continue_generation", {})
        for reply in replies:
            reply.result()
    assert MAX_RUNNING in host.take("steps")
    assert "gives way" not in worker.log


def default_worker(model, mode, host, **flags):
    defaults = {"page_size": None, "max_total_tokens": None, "device": None, "load_format": "dummy"}
    return Worker(model, mode, env=host.environment(), **defaults | flags)


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        case("Qwen3.5-4B", "H100", NEXTN, marks=pytest.mark.quick),
        case("Qwen3-Next-FP8", "H100"),
        case("DeepSeek-V4-Flash", "H100"),
        case("GLM-5.2-NVFP4", "H100", NEXTN),
        case("DeepSeek-V4-Flash", "H100", {"enable_hisparse": True, "max_total_tokens": 65_536}),
        case("Gemma-27B", "H100", {"disable_cuda_graph": True}),
        case("Llama-8B", "RTX 4090", NGRAM),
        case("Llama-8B", "A100", {"cuda_graph_max_bs": 1}),
    ],
)
def test_an_ordinary_worker(new_host, tmp_path, name, kind, flags):
    host = new_host(kind=kind, has_values=False, compares=True, absent_weight_bytes=MODELS[name][2] * GIB)
    with running(default_worker(write_model(name, tmp_path), "null", host, **flags), timeout_s=600) as worker:
        send_steps_of_every_size(worker)
        check_the_largest_step(worker, host)


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        case("Qwen3.5-4B", "H100", NEXTN),
        case("DeepSeek-V3.1", "H100"),
        case("Llama-8B", "RTX 4090", {"page_size": 1}),
    ],
)
def test_a_prefill_and_a_decode_worker(new_host, tmp_path, name, kind, flags):
    host = new_host(kind=kind, gpus=2, has_values=False, absent_weight_bytes=MODELS[name][2] * GIB)
    model, flags = write_model(name, tmp_path), flags | {"disaggregation_peer_timeout": 120}
    workers = [
        default_worker(model, mode, host, base_gpu_id=gpu, **flags) for gpu, mode in enumerate(("prefill", "decode"))
    ]
    with running(*workers, timeout_s=600) as (prefill, decode), running(Gateway([prefill], [decode])) as gateway:
        send_steps_of_every_size(gateway)
        assert decode.fallbacks() == 0 < decode.metric("baton:handoff_bytes_total") and "over cuda_ipc" in decode.log
        # A worker of either role takes a request that names no peer whole, which is the most that it can be given.
        for worker in workers:
            check_the_largest_step(worker, host)
