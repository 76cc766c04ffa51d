"""Baton beside transformers' batched `generate`, in fp32 on the same cores."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from common.output import Json, print_table

from offline_parts.driver import Setup, generate, random_prompt

_BATCHES = (16, 1)
_PROMPT_TOKENS, _NEW_TOKENS = 256, 64

# From prompts and a number of new tokens to seconds and greedy replies.
Contestant = Callable[[list[list[int]], int], tuple[float, list[list[int]]]]


def run(setup: Setup, repeats: int) -> Json:
    generator, vocab_size = random.Random(0), setup.config().vocab_size
    prompt_tokens, new_tokens = setup.scaled(_PROMPT_TOKENS), setup.scaled(_NEW_TOKENS)

    def fresh_prompts(batch: int) -> list[list[int]]:
        return [random_prompt(generator, prompt_tokens, vocab_size) for _ in range(batch)]

    with setup.start(device="cpu", dtype="float32") as engine:
        contestants: dict[str, Contestant] = {
            "baton": lambda prompts, count: generate(engine, prompts, [count] * len(prompts)),
            "transformers": _load_transformers(setup.folder),
        }
        for contestant in contestants.values():
            contestant(fresh_prompts(2), 2)
        rows = [_race(contestants, [fresh_prompts(batch) for _ in range(repeats)], new_tokens) for batch in _BATCHES]
    print_table(
        f"CPU, fp32, {prompt_tokens} tokens in and {new_tokens} out: medians of {repeats}",
        [{column: value for column, value in row.items() if column != "runs_s"} for row in rows],
    )
    return {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "rows": rows}


def _race(contestants: dict[str, Contestant], batches: list[list[list[int]]], new_tokens: int) -> Json:
    runs_s: dict[str, list[float]] = {name: [] for name in contestants}
    replies: dict[str, list[list[int]]] = {name: [] for name in contestants}
    for repeat, prompts in enumerate(batches):
        # Taking turns to go first spreads any drift of the machine over both.
        for name in sorted(contestants, reverse=repeat % 2 == 1):
            elapsed_s, tokens = contestants[name](prompts, new_tokens)
            runs_s[name].append(elapsed_s)
            replies[name] += tokens
    baton_s, transformers_s = statistics.median(runs_s["baton"]), statistics.median(runs_s["transformers"])
    return {
        "requests": len(batches[0]),
        "baton_s": baton_s,
        "transformers_s": transformers_s,
        "speed_over_transformers": transformers_s / baton_s,
        "replies": len(replies["baton"]),
        "equal_replies": sum(ours == theirs for ours, theirs in zip(*replies.values(), strict=True)),
        "runs_s": runs_s,
    }


def _load_transformers(folder: Path) -> Contestant:
    """Imports late, so that the other parts' processes stay free of torch."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Greedy and with no end token, whatever the model prefers.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]

    @torch.inference_mode()
    def contestant(prompts: list[list[int]], new_tokens: int) -> tuple[float, list[list[int]]]:
        ids = torch.tensor(prompts)
        began_s = time.perf_counter()
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens)
        elapsed_s = time.perf_counter() - began_s
        if output.shape[1] != ids.shape[1] + new_tokens:
            raise RuntimeError("transformers stopped early, so the two did not do the same work.")
        return elapsed_s, output[:, ids.shape[1] :].tolist()

    return contestant
