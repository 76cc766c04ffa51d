"""`baton.bench_serving` and `baton.compare` against real workers, alone and behind both routers."""

import json

import pytest

from baton import compare
from baton.bench_serving.__main__ import main as bench_serving
from support.servers import ROUTERS, Worker, running

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2")


@pytest.fixture(scope="module")
def servers(model):
    workers = {mode: Worker(model, mode, served_model_name="tiny") for mode in ("prefill", "decode", "null")}
    with running(*workers.values()):
        routers = {name: kind([workers["prefill"]], [workers["decode"]]) for name, kind in ROUTERS.items()}
        with running(*routers.values()):
            yield workers | routers


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, compare.PROMPTS[:4])))
    return str(path)


@pytest.mark.parametrize("backend", ["sglang-oai", "sglang-oai-chat"])
@pytest.mark.parametrize("name", ["null", *ROUTERS])
def test_conversations_complete_and_reuse_their_prefixes(servers, model, name, backend, tmp_path):
    output = tmp_path / "results.jsonl"
    lengths = ["--random-input-len=24", "--random-output-len=6", "--random-range-ratio=1", f"--tokenizer={model}"]
    load = ["--dataset-name=multi-turn", "--num-prompts=3", "--num-turns=2", "--request-rate=50", *lengths]
    files = [f"--output-file={output}", "--output-details"]
    assert bench_serving([f"--base-url={servers[name].url}", f"--backend={backend}", *load, *files]) == 0

    results = json.loads(output.read_text())
    assert (results["completed"], results["total_output_tokens"]) == (6, 36)
    assert all(request["cached_tokens"] >= 20 for request in results["requests"][1::2])
    if backend == "sglang-oai":
        assert [request["input_tokens"] for request in results["requests"][::2]] == [24] * 3


@pytest.mark.parametrize("name", ["null", *ROUTERS])
def test_a_trace_gets_the_hits_of_an_unbounded_cache(servers, model, name, tmp_path):
    trace, output = tmp_path / "trace.jsonl", tmp_path / "results.jsonl"
    chats = [[1, 2], [1, 3, 4], [1, 2, 5, 6], [7], [1, 3, 4, 8]]
    rows = [
        {"timestamp": time, "input_length": 512 * len(ids), "output_length": 8, "hash_ids": ids}
        for time, ids in enumerate(chats)
    ]
    trace.write_text("\n".join(map(json.dumps, rows)))
    load = ["--dataset-name=mooncake", f"--dataset-path={trace}", "--max-concurrency=1", f"--tokenizer={model}"]
    scales = [f"--trace-input-scale={16 / 512}", "--trace-output-scale=0.5"]
    flags = [f"--base-url={servers[name].url}", "--flush-cache", f"--output-file={output}"]
    assert bench_serving([*flags, *load, *scales]) == 0

    results = json.loads(output.read_text())
    assert (results["total_input_tokens"], results["total_output_tokens"]) == (14 * 16, 20)
    assert results["cache_hit_rate"] == results["unbounded_cache_hit_rate"] == 6 / 14
    assert sum(results["cached_tokens_by_source"].values()) == 6 * 16


@pytest.mark.parametrize("name", ROUTERS)
def test_a_pair_agrees_with_an_ordinary_worker(servers, name, prompts, tmp_path):
    output = tmp_path / "results.json"
    flags = ["--prompts", prompts, "--max-new-tokens=8", "--threshold=1e-3", f"--json={output}"]
    assert compare.main([servers["null"].url, servers[name].url, *flags]) == 0
    assert json.loads(output.read_text())["compared_tokens"] > 4


def test_a_worker_with_another_rope_does_not(servers, model, prompts):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}
    with running(Worker(model, json_model_override_args=json.dumps(rope))) as other:
        assert compare.main([servers["null"].url, other.url, "--prompts", prompts, "--max-new-tokens=8"]) == 1
