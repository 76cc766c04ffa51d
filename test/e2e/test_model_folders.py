"""Model folders as people have them, where only a whole worker can show that they are read right."""

import json
import re
import subprocess
import sys

import pytest
import torch

import baton
from support.checkpoints import VOCAB_SIZE
from support.covering import CACHE_KINDS, INTEGRATION
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, free_port, greedy, running
from support.variants import as_shards, edit_json, read_tensors, reconfigure, rewrite

pytestmark = INTEGRATION


def as_base_model(source, target):
    """As `AutoModel` saves it: with no `model.` before the names, and no head."""
    tensors = {
        name.removeprefix("model."): each for name, each in read_tensors(source).items() if "lm_head" not in name
    }
    (architecture,) = json.loads((source / "config.json").read_text())["architectures"]
    base = architecture.replace("ForCausalLM", "Model")
    return rewrite(source, target, tensors, architectures=[base], tie_word_embeddings=False)


@pytest.mark.parametrize("family", ["qwen3", *CACHE_KINDS])
def test_a_base_model_gives_embeddings(checkpoint, tmp_path, family):
    folder, prompts = as_base_model(checkpoint(family), tmp_path), [random_prompt(length) for length in (1, 9, 45)]
    with baton.Engine(folder, device="cpu", is_embedding=True, chunked_prefill_size=8, page_size=4) as engine:
        for prompt in prompts * 2:  # the second time from the prefix cache
            with torch.inference_mode():
                hidden = oracle_for(checkpoint(family)).model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
            expected = (hidden / hidden.norm()).tolist()
            assert engine.encode(input_ids=prompt)["embedding"] == pytest.approx(expected, abs=2e-5)


def test_every_files_end_tokens_stop_and_neither_padding_nor_a_missing_template_does_harm(checkpoint, tmp_path):
    folder, oracle = reconfigure(checkpoint("qwen3"), tmp_path, eos_token_id=5), oracle_for(checkpoint("qwen3"))
    edit_json(folder / "generation_config.json", eos_token_id=[6, 7], temperature=0.5)
    (folder / "chat_template.jinja").unlink()

    def forced(token, **fields):
        body = {"prompt": "a", "max_tokens": 3, "logit_bias": {token: 100}, **fields}
        (choice,) = worker.post("/v1/completions", body).json()["choices"]
        return choice["finish_reason"], choice["text"]

    with running(Worker(folder, sampling_defaults="openai")) as worker:
        for token in (5, 6, 7, oracle.tokenizer.eos_token_id):
            assert (forced(token)[0], forced(token, ignore_eos=True)[0]) == ("stop", "length")
        padding = VOCAB_SIZE - 1
        assert padding >= len(oracle.tokenizer) and forced(padding) == ("length", "")
        oracle.check_result([1, padding], worker.generate(greedy([1, padding], 3)), 3)
        chat = worker.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})
        assert chat.status_code == 400 and "template" in chat.text


def without_a_shard(source, target):
    (as_shards(source, target, lambda name: len(name) % 2) / "model-1.safetensors").unlink()


def with_an_adapter(source, target):
    (reconfigure(source, target) / "adapter_config.json").write_text("{}")


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (with_an_adapter, r"adapter_config\.json would be ignored; merge"),
        (without_a_shard, r"lacks model-1\.safetensors"),
        (as_base_model, r"lacks the tensor lm_head\.weight.*--is-embedding"),
        (lambda *folders: reconfigure(*folders, model_type="gpt2"), r"config\.json.*gpt2.*llama.*deepseek_v3"),
        (
            lambda *folders: reconfigure(*folders, quantization_config={"quant_method": "bitsandbytes"}),
            r"quantization_config.*bitsandbytes.*fp8",
        ),
    ],
)
def test_start_up_stops_with_one_line(checkpoint, tmp_path, spoil, named):
    spoil(checkpoint(), tmp_path)
    command = [
        sys.executable,
        "-m",
        "launch_server",
        "--model",
        tmp_path,
        "--device",
        "cpu",
        "--port",
        str(free_port()),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = [line for line in (result.stdout + result.stderr).splitlines() if " INFO" not in line]
    assert result.returncode == 2 and re.match(f"error: .*{named}", line), line
