"""Decode throughput with each speculative algorithm, beside that without."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmark.common.output import Json, print_table
from benchmark.speculation.prompts import PROMPTS
from benchmark.speculation.rig import FIXED, Measurement, Rig, WorkerClient, drafting, sampling

# For each size of batch, how many batches run in turn and the tokens of a reply.
_WORKLOADS = {1: (2, 32), 16: (1, 24)}
_WARM_UP_TOKENS = 8
_FLAGS = "--page-size", 1, "--max-total-tokens", 8192  # the warm-up then leaves no part of a prompt to be timed


async def run(rig: Rig, model: Path, draft: Path) -> Json:
    variants: dict[str, list[object]] = {
        "none": [],
        "standalone, fixed": [*drafting("STANDALONE", draft), FIXED],
        "standalone, adaptive": drafting("STANDALONE", draft),
        "ngram, fixed": [*drafting("NGRAM"), FIXED],
        "ngram, adaptive": drafting("NGRAM"),
        "useless draft, adaptive": drafting("STANDALONE", _useless_draft(draft, rig.folder / "useless")),
    }
    runs: dict[tuple[int, str], Measurement] = {}
    for variant, flags in variants.items():
        async with rig.worker(model, *_FLAGS, *flags) as worker:
            for batch, (count, tokens) in _WORKLOADS.items():
                batches = [PROMPTS[number * batch :][:batch] for number in range(count)]
                await _in_turn(worker, batches, _WARM_UP_TOKENS)
                runs[batch, variant] = await worker.measure(_in_turn(worker, batches, rig.scaled(tokens)))
    rows = [
        _row(variant, batch, runs[batch, variant], runs[batch, "none"]) for batch in _WORKLOADS for variant in variants
    ]
    print_table("Greedy decoding with up to 3 drafts. Adaptive drafting should keep 0.95 of the speed or more", rows)
    print("Drafts pay only where accept_length is above plain_steps_per_step, the cost of drafting and verifying.")
    return {"rows": rows}


async def _in_turn(worker: WorkerClient, batches: Sequence[Sequence[str]], new_tokens: int) -> list[Json]:
    bodies = ({"text": texts, "sampling_params": sampling(new_tokens)} for texts in batches)
    return [result for body in bodies for result in await worker.generate(body)]


def _useless_draft(draft: Path, folder: Path) -> Path:
    """Writes a draft model that costs as much as `draft`, but whose norms let nothing through."""
    folder.mkdir()
    for file in draft.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file.resolve())
    config = json.loads((draft / "config.json").read_text()) | {"rms_norm_eps": 1e9}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _row(variant: str, batch: int, run: Measurement, plain: Measurement) -> Json:
    return {
        "drafting": variant,
        "batch": batch,
        "tokens_per_s": run.tokens / run.seconds,
        "speed_over_none": plain.seconds / run.seconds,
        "accept_length": run.accept_length,
        "plain_steps_per_step": run.accept_length and run.accept_length * run.seconds / plain.seconds,
        "replies": len(run.replies),
        "equal_replies": sum(ours == theirs for ours, theirs in zip(run.replies, plain.replies, strict=True)),
    }
