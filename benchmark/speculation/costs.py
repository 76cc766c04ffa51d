"""The cost of a verify step beside a plain one, and of a grammar beside free decoding, on dummy weights."""

import json
import math
import random
import string
from pathlib import Path

from benchmark.common.models import SHAPES
from benchmark.common.output import Json, print_table
from benchmark.common.prompts import random_prompt
from benchmark.common.vocabulary import BYTE_PIECES, byte_tokenizer
from benchmark.speculation.rig import FIXED, Measurement, Rig, WorkerClient, drafting, sampling

_PROMPT_TOKENS, _NEW_TOKENS = 1024, 256
_GRAMMAR_BATCH, _GRAMMAR_PROMPT_TOKENS = 64, 128
_REPEATS = 3
_HEAD_TOKENS = 32_000  # as in the published EAGLE3 heads
_BLOCK_DRAFT_LAYERS = 5  # as in the published DFlash drafts
_STRING_TOKENS = 8
_FLAGS = "--load-format", "dummy", "--context-length", 2048
_FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
    "notes": {"type": "string"},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


async def run(rig: Rig, shape: str) -> Json:
    config = SHAPES[shape]
    model, quote = _write_model(rig.folder / "model", config)
    generator, vocab_size = random.Random(0), config["vocab_size"]
    single = {
        "input_ids": [random_prompt(generator, rig.scaled(_PROMPT_TOKENS), vocab_size)],
        "sampling_params": sampling(rig.scaled(_NEW_TOKENS)),
    }
    async with rig.worker(model, *_FLAGS) as worker:
        steps = {"plain": await _best(worker, single)}
        grammar_rows = await _grammar_rows(rig, worker, vocab_size, quote)
    head = _write_head(rig.folder / "head", config)
    block = _write_block_draft(rig.folder / "block", config)
    for name, flags in (
        ("verify, ngram", drafting("NGRAM")),
        ("verify and draft, eagle3", drafting("EAGLE3", head)),
        ("verify and draft, dflash", drafting("DFLASH", block)),
    ):
        async with rig.worker(model, *_FLAGS, *flags, FIXED) as worker:
            steps[name] = await _best(worker, single)
    step_rows = [
        {"step": name, "ms": 1e3 * _step_s(run), "over_plain": _step_s(run) / _step_s(steps["plain"])}
        for name, run in steps.items()
    ]
    print_table(f"{shape}: a step with 3 drafts at batch 1 should cost at most 1.25 plain ones", step_rows)
    print_table(f"{shape}: a grammar at batch {_GRAMMAR_BATCH} should cost under 0.05 of the speed", grammar_rows)
    return {"shape": shape, "steps": step_rows, "grammar": grammar_rows}


async def _best(worker: WorkerClient, body: Json) -> Measurement:
    """The fastest of several runs. An untimed one first caches the prompts and the grammar, so they only decode."""
    await worker.generate(body)
    return min([await worker.measure(worker.generate(body)) for _ in range(_REPEATS)], key=lambda run: run.seconds)


def _step_s(run: Measurement) -> float:
    return run.seconds / (run.tokens - run.accepted)


async def _grammar_rows(rig: Rig, worker: WorkerClient, vocab_size: int, quote: int) -> list[Json]:
    generator, new_tokens = random.Random(1), rig.scaled(_NEW_TOKENS)
    prompts = [random_prompt(generator, rig.scaled(_GRAMMAR_PROMPT_TOKENS), vocab_size) for _ in range(_GRAMMAR_BATCH)]
    # Dummy logits are nearly flat, so without a bias a reply would never leave its first string.
    free = sampling(new_tokens, temperature=1, logit_bias={quote: math.log(vocab_size / _STRING_TOKENS)})
    schema = {"type": "array", "items": _RECORD, "minItems": new_tokens // len(_FIELDS) + 1}  # no reply gets to its end
    plain, constrained = [
        await _best(worker, {"input_ids": prompts, "sampling_params": params})
        for params in (free, free | {"json_schema": json.dumps(schema)})
    ]
    if not all(result["text"].startswith("[") for result in constrained.results):
        raise RuntimeError("A reply does not follow the schema.")
    return [
        {"output": name, "tokens_per_s": run.tokens / run.seconds, "cost": 1 - plain.seconds / run.seconds}
        for name, run in (("free", plain), ("json schema", constrained))
    ]


def _write_model(folder: Path, config: Json) -> tuple[Path, int]:
    """Writes a model, and returns it with the id of a quote mark.

    A mask's cost depends on the tokens' spellings, so the tokens are bytes and made-up words.
    """
    generator, pieces = random.Random(0), dict.fromkeys(BYTE_PIECES)
    while len(pieces) < config["vocab_size"] - 1:
        letters = generator.choices(string.ascii_lowercase, k=generator.randint(2, 10))
        pieces[generator.choice(("", "Ġ")) + "".join(letters)] = None
    _write_config(folder, config | {"eos_token_id": len(pieces)})
    (folder / "tokenizer.json").write_text(byte_tokenizer(list(pieces), "<|end|>"))
    return folder, BYTE_PIECES.index('"')


def _write_head(folder: Path, config: Json) -> Path:
    layers = config["num_hidden_layers"]
    own = {"num_hidden_layers": 1, "draft_vocab_size": min(_HEAD_TOKENS, config["vocab_size"])}
    return _write_config(folder, config | own | {"eagle_aux_hidden_state_layer_ids": [1, layers // 2, layers - 1]})


def _write_block_draft(folder: Path, config: Json) -> Path:
    read = list(range(min(_BLOCK_DRAFT_LAYERS, config["num_hidden_layers"])))
    own = {"num_hidden_layers": len(read), "target_layer_ids": read, "block_size": 4, "mask_token_id": 0}
    return _write_config(folder, config | own)


def _write_config(folder: Path, config: Json) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder
