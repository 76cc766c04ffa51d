"""The acceptance that a draft head loses if only the decode worker has it, and so drafts from the hand-off on."""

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

_REPLY_TOKENS = (32, 256)
_PROMPT_WORDS = 64
_DAMPING = 0.004
_FLAGS = "--max-total-tokens", 16_384, "--disaggregation-transfer-backend", "tcp", "--disaggregation-mode"
_ROOMS = itertools.count(1)


async def run(rig: Rig, published: tuple[Path, Path] | None) -> Json:
    """Takes a model and its head, or else makes a pair."""
    model, head = published or _write_pair(rig.folder)
    texts, with_head = _long_prompts() if published else _random_prompts(), [*drafting("EAGLE", head), FIXED]
    rows = []
    async with rig.worker(model, *_FLAGS, "decode", *with_head) as decode:
        for sides, flags in (("both sides", with_head), ("decode only", [])):
            port = next(rig.ports)
            async with rig.worker(
                model, *_FLAGS, "prefill", "--disaggregation-bootstrap-port", port, *flags
            ) as prefill:
                for tokens in map(rig.scaled, _REPLY_TOKENS):
                    await decode.flush_cache()
                    measured = await decode.measure(_hand_off(prefill, port, decode, texts, tokens))
                    rows.append({"head_on": sides, "reply_tokens": tokens, "accept_length": measured.accept_length})
        if (await decode.server.metrics())["baton:handoff_fallbacks_total"]:
            raise RuntimeError("A hand-off failed, so the decode worker computed a prompt and its draft cache itself.")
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


def _random_prompts() -> list[str]:
    generator, words = random.Random(0), range(SHAPES["tiny"]["vocab_size"])
    return [" ".join(f"w{word}" for word in generator.sample(words, _PROMPT_WORDS)) for _ in PROMPTS]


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
