"""A worker as RL trainers start it: on a folder that has no tokenizer."""

import shutil

import pytest

import baton
from support.oracle import oracle_for, random_prompt
from support.servers import greedy


def test_it_serves_token_ids_under_the_serving_flags(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    flags = {
        "skip_tokenizer_init": True,
        "allow_auto_truncate": True,
        "incremental_streaming_output": True,
        "stream_interval": 100,
        "preferred_sampling_params": '{"temperature": 0, "max_new_tokens": 3}',
    }
    oracle, prompt = oracle_for(checkpoint()), random_prompt(40)
    with baton.Engine(folder, device="cpu", max_total_tokens=256, context_length=32, **flags) as engine:
        result = engine.generate(input_ids=prompt[:9], return_logprob=True)
        oracle.check_result(prompt[:9], result, 3)
        assert "text" not in result
        oracle.check_result(prompt[:31], engine.generate(**greedy(prompt, 5)), 1)
        pieces = [event["output_ids"] for event in engine.generate(**greedy(prompt[:9], 20), stream=True)]
        assert len(pieces) <= 2 and sum(pieces, []) == oracle.greedy(prompt[:9], 20)  # noqa: RUF017
        with pytest.raises(baton.RequestError, match="--skip-tokenizer-init"):
            engine.generate("hello")
