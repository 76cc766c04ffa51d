"""The acceptance that a draft head loses if only the decode worker has it, and so sees only a prompt's tail."""

import asyncio
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmark.common.models import SHAPES, write_tiny_model
from benchmark.common.output import Json, print_table
from benchmark.common.processes import HOST
from benchmark.speculation.prompts import PROMPTS
from benchmark.speculation.rig import FIXED, Rig, WorkerClient, drafting, sampling

_REPLY_TOKENS = 64
_PROMPT_WORDS = 64, 160, 256, 1024
_DAMPING = 0.004
_FLAGS = "--max-total-tokens", 16_384, "--disaggregation-transfer-backend", "tcp", "--disaggregation-mode"
_ROOMS = itertools.count(1)


async def run(rig: Rig, published: tuple[Path, Path] | None) -> Json:
    """Takes a model and its head, or else makes a pair."""
    model, head = published or _write_pair(rig.folder)
    sets = [_long_prompts()] if published else [_random_prompts(words) for words in _PROMPT_WORDS]
    with_head, no_tail = [*drafting("EAGLE", head), FIXED], ["--speculative-draft-tail-tokens", 0]
    rows: list[Json] = []
    for sides, prefill_flags, decode_flags in (
        ("both sides", with_head, []),
        ("decode only", [], []),
        ("decode only, no tail", [], no_tail),
    ):
        port = next(rig.ports)
        async with (
            rig.worker(model, *_FLAGS, "prefill", "--disaggregation-bootstrap-port", port, *prefill_flags) as prefill,
            rig.worker(model, *_FLAGS, "decode", *with_head, *decode_flags) as decode,
        ):
            for number, texts in enumerate(sets):
                measured = await decode.measure(_hand_off(prefill, port, decode, texts, rig.scaled(_REPLY_TOKENS)))
                tokens, length = measured.results[0]["meta_info"]["prompt_tokens"], measured.accept_length
                rows.append({"head_on": sides, "prompt_tokens": tokens, "accept_length": length})
                rows[-1]["of_both_sides"] = length / rows[number]["accept_length"]
            if (await decode.server.metrics())["baton:handoff_fallbacks_total"]:
                raise RuntimeError("A hand-off failed, so the decode worker computed a whole prompt itself.")
    which = head.name if published else "A made-up head that knows the prompt only through its own cache, a worst case"
    print_table(f"{which}: tokens for each verification of 3 drafts", rows)
    return {"rows": rows}


async def _hand_off(
    prefill: WorkerClient, port: int, decode: WorkerClient, texts: Sequence[str], new_tokens: int
) -> list[Json]:
    address = {"bootstrap_host": HOST, "bootstrap_port": port, "bootstrap_room": [next(_ROOMS) for _ in texts]}
    body = {"text": texts, "sampling_params": sampling(new_tokens), **address}
    return (await asyncio.gather(prefill.generate(body), decode.generate(body)))[1]


def _long_prompts() -> list[str]:
    return ["\n\n".join(PROMPTS[start:] + PROMPTS[:start]) for start in range(len(PROMPTS))]


def _random_prompts(count: int) -> list[str]:
    generator, words = random.Random(count), range(SHAPES["tiny"]["vocab_size"])
    return [" ".join(f"w{word}" for word in generator.sample(words, count)) for _ in PROMPTS]


def _write_pair(folder: Path) -> tuple[Path, Path]:
    """A tiny model whose last layer does nearly all the work, and an EAGLE head that runs that layer a token ahead."""
    model, head, config = write_tiny_model(folder / "model"), folder / "head", SHAPES["tiny"]
    tensors, last = load_file(model / "model.safetensors"), f"model.layers.{config['num_hidden_layers'] - 1}."
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")) and not name.startswith(last):
            tensor *= _DAMPING
    # A head has no norm at either end, so the model's must do nothing.
    embedding = tensors["model.embed_tokens.weight"]
    embedding /= np.sqrt(np.square(embedding).mean(1, keepdims=True))
    tensors["model.norm.weight"][:] = tensors[f"{last}input_layernorm.weight"][:] = 1
    save_file(tensors, model / "model.safetensors")

    layer = {name.replace(last, "layers.0."): tensor for name, tensor in tensors.items() if name.startswith(last)}
    del layer["layers.0.input_layernorm.weight"]
    token_only = np.eye(config["hidden_size"], 2 * config["hidden_size"], dtype=np.float32)
    head.mkdir()
    save_file(layer | {"fc.weight": token_only}, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return model, head
