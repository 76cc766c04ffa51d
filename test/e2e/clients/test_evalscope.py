"""`evalscope perf` with the load of the reference deployment, behind sglang-router."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from support.servers import SglangRouter, running, wait_until

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

CLIENT = "evalscope"
LOAD = """
    --api openai --model deepseek-ai/DeepSeek-V3.1-Terminus
    --dataset random --min-prompt-length 400 --max-prompt-length 400 --min-tokens 60 --max-tokens 60
    --number 100 --rate 100 --parallel 1500 --seed 1
"""


def records(folder):
    """What evalscope noted of each request."""
    (path,) = folder.rglob("benchmark_data.db")
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT * FROM result").fetchall()


def test_the_reference_load_with_a_profile_of_prefill(tool, pair, tmp_path):
    def prompt_tokens(record):
        messages = json.loads(record["request"])["messages"]
        return len(pair.oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    traces, computed = tmp_path / "traces", pair.decode.computed_tokens()
    with running(SglangRouter([pair.prefill], [pair.decode])) as router:
        assert pair.prefill.post("/start_profile", {"output_dir": str(traces), "num_steps": 3}).ok
        where = ["--url", f"{router.url}/v1/chat/completions", "--tokenizer-path", pair.model]
        tool.run("evalscope", "perf", *where, *LOAD.split(), home=tmp_path)

    found = records(tmp_path)
    assert [(record["success"], record["completion_tokens"]) for record in found] == [(1, 60)] * 100
    lengths = [record["prompt_tokens"] for record in found]
    assert lengths == list(map(prompt_tokens, found))
    assert set(lengths) <= {400, 401, 402}  # where evalscope cuts a character, it sends one of three bytes instead
    assert pair.decode.computed_tokens() - computed == 101  # evalscope tries the connection with one more

    wait_until(lambda: len(list(traces.glob("*.json.gz"))) == 2, 60, "a trace for each rank")
    assert all(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"] for trace in traces.glob("*.json.gz"))
