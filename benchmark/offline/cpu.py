"""Baton beside transformers' batched `generate` and llama.cpp, in fp32 on the same cores."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmark.common.output import Json, print_table
from benchmark.common.prompts import random_prompt
from benchmark.offline.driver import Setup, generate
from benchmark.offline.llama_cpp import PROGRAM, LlamaCpp, write_gguf

_TARGETS = {16: 1.5, 1: 1.0}  # for each number of requests, the speed over the faster peer's
_PEERS = ("transformers", "llama_cpp")
_PROMPT_TOKENS, _NEW_TOKENS = 256, 64
_SETTLE_S, _IDLE_S = 1, 10

Replies = list[list[int]]
# From prompts and a number of new tokens to seconds and greedy replies, if it gives any.
TimedEngine = Callable[[list[list[int]], int], tuple[float, Replies | None]]


def run(setup: Setup, repeats: int, llama_cpp: Path | None) -> Json:
    generator, vocab_size = random.Random(0), setup.config().vocab_size
    prompt_tokens, new_tokens = setup.scaled(_PROMPT_TOKENS), setup.scaled(_NEW_TOKENS)

    def fresh_prompts(batch: int) -> list[list[int]]:
        return [random_prompt(generator, prompt_tokens, vocab_size) for _ in range(batch)]

    with setup.start(device="cpu", dtype="float32") as engine, tempfile.TemporaryDirectory() as scratch:

        def baton(prompts: list[list[int]], count: int) -> tuple[float, Replies]:
            return generate(engine, prompts, [count] * len(prompts))

        baton(fresh_prompts(2), 2)
        idle_cores = _idle_cores(setup.divisor)
        peers = _load_peers(setup.folder, llama_cpp, Path(scratch))
        for peer in peers.values():
            peer(fresh_prompts(2), 2)
        engines: dict[str, TimedEngine] = {"baton": baton, **peers}
        rows = [_compare(engines, [fresh_prompts(batch) for _ in range(repeats)], new_tokens) for batch in _TARGETS]
    print_table(
        f"CPU, fp32, {prompt_tokens} tokens in and {new_tokens} out: medians of {repeats}",
        [{column: value for column, value in row.items() if column != "runs_s"} for row in rows],
    )
    if llama_cpp is None:
        print(f"llama.cpp is absent: put {PROGRAM} on PATH, or give its folder to --llama-cpp.")
    print(f"Idle, the worker uses {idle_cores:.2%} of a core.", flush=True)
    return {
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "llama_cpp": llama_cpp and str(llama_cpp),
        "idle_cores": idle_cores,
        "rows": rows,
    }


def _idle_cores(divisor: int) -> float:
    """The share of a core that an idle worker uses: this process, which is the front end, and its descendants."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used_s() -> float:
        return sum(times.user + times.system for times in (process.cpu_times() for process in family))

    time.sleep(_SETTLE_S / divisor)
    before_s = used_s()
    time.sleep(_IDLE_S / divisor)
    return (used_s() - before_s) / (_IDLE_S / divisor)


def _compare(engines: dict[str, TimedEngine], batches: list[list[list[int]]], new_tokens: int) -> Json:
    names = list(engines)
    runs_s: dict[str, list[float]] = {name: [] for name in names}
    replies: dict[str, Replies] = {name: [] for name in names}
    for repeat, prompts in enumerate(batches):
        # Taking turns to go first spreads any drift of the machine over all.
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            elapsed_s, tokens = engines[name](prompts, new_tokens)
            runs_s[name].append(elapsed_s)
            replies[name] += tokens or []
    medians_s = {name: statistics.median(runs_s[name]) for name in names}
    pairs = list(zip(replies["baton"], replies["transformers"], strict=True))
    return {
        "requests": len(batches[0]),
        **{f"{name}_s": medians_s.get(name) for name in ("baton", *_PEERS)},
        "speed_over_faster_peer": min(medians_s[name] for name in names if name in _PEERS) / medians_s["baton"],
        "target": _TARGETS[len(batches[0])],
        "replies": len(pairs),
        "equal_replies": sum(ours == theirs for ours, theirs in pairs),
        "runs_s": runs_s,
    }


def _load_peers(folder: Path, llama_cpp: Path | None, scratch: Path) -> dict[str, TimedEngine]:
    """Loads the peers. It imports torch late, so that the other parts' processes stay free of it."""
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Greedy and with no end token, whatever the model prefers.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    peers: dict[str, TimedEngine] = {"transformers": partial(_generate_with_transformers, model)}
    if llama_cpp is not None:
        peers["llama_cpp"] = LlamaCpp(llama_cpp, write_gguf(model, scratch / "model.gguf"), torch.get_num_threads())
    return peers


def _generate_with_transformers(model: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, Replies]:
    import torch

    with torch.inference_mode():
        ids = torch.tensor(prompts)
        began_s = time.perf_counter()
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens)
        elapsed_s = time.perf_counter() - began_s
    if output.shape[1] != ids.shape[1] + new_tokens:
        raise RuntimeError("transformers stopped early, so the two did not do the same work.")
    return elapsed_s, output[:, ids.shape[1] :].tolist()
