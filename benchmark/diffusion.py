"""The passes and the time that a diffusion model takes for a token, beside plain decoding of the same shape.

Dummy weights are never sure, so a threshold of 1 gives the most passes that a block can take, and one of 0 the fewest.
A pass is also held against a prompt chunk of its length. Any other flag goes to the workers, such as --device cpu.
"""

import asyncio
import json
import random
import tempfile
from pathlib import Path

import aiohttp

from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, write_shape
from benchmark.common.output import Json, print_table, write_json
from benchmark.common.prompts import random_prompt
from benchmark.speculation.rig import Rig, WorkerClient, sampling

_CONTEXT_TOKENS, _REPEATS = 256, 3
_FLAGS = "--load-format", "dummy", "--context-length", 2048


async def _time(worker: WorkerClient, prompts: list[list[int]], cached: int, **body: object) -> tuple[float, int]:
    """The least seconds of several runs, and their steps. The first `cached` tokens are computed before each."""
    runs = []
    for _ in range(_REPEATS):
        await worker.flush_cache()
        await worker.generate({"input_ids": [[*each[:cached], 0] for each in prompts], "sampling_params": sampling(0)})
        before = (await worker.server.metrics())["baton:steps_total"]
        seconds = (await worker.measure(worker.generate({"input_ids": prompts, **body}))).seconds
        runs.append((seconds, (await worker.server.metrics())["baton:steps_total"] - before))
    return min(runs)


async def run(rig: Rig, shape: str, block: int, batches: list[int], tokens: int) -> Json:
    model, generator, vocab_size = (
        write_shape(rig.folder / "model", shape),
        random.Random(0),
        SHAPES[shape]["vocab_size"],
    )
    prompts = [random_prompt(generator, _CONTEXT_TOKENS + tokens + 1, vocab_size) for _ in range(max(batches))]
    rows: list[Json] = []
    steps: dict[str, float] = {}

    async def decode(name: str, config: Json, *flags: object) -> None:
        async with rig.worker(model, *_FLAGS, "--json-model-override-args", json.dumps(config), *flags) as worker:
            for batch in batches:
                given = [prompt[: _CONTEXT_TOKENS + 1] for prompt in prompts[:batch]]
                seconds, passes = await _time(worker, given, _CONTEXT_TOKENS, sampling_params=sampling(tokens))
                per_token = {"passes_per_token": passes / tokens, "ms_per_token": 1e3 * seconds / tokens}
                rows.append({"decoding": name, "batch": batch, **per_token})
                steps.setdefault(name, seconds / passes)

    plain = {"model_type": "qwen3"}
    await decode("plain", plain)
    for name, threshold in (("most passes", 1), ("fewest passes", 0)):
        (rule := rig.folder / "rule.yaml").write_text(f"{{threshold: {threshold}, block_size: {block}}}")
        await decode(name, {"model_type": "sdar", "mask_token_id": 1}, "--dllm-algorithm-config", rule)
    costs = {"a pass over a block": steps["most passes"]}
    async with rig.worker(
        model, *_FLAGS, "--json-model-override-args", json.dumps(plain), "--chunked-prefill-size", block
    ) as worker:
        scored = {"return_logprob": True, "logprob_start_len": _CONTEXT_TOKENS}
        for name, fields in (("a prompt chunk", {}), ("a prompt chunk with its logits", scored)):
            seconds, count = await _time(worker, prompts[:1], _CONTEXT_TOKENS, sampling_params=sampling(0), **fields)
            costs[name] = seconds / count
    step_rows = [{"step": name, "ms": 1e3 * s, "over_chunk": s / costs["a prompt chunk"]} for name, s in costs.items()]
    print_table(f"{shape}, blocks of {block}: for each token of a request", rows)
    print_table(f"{shape}: a pass should cost no more than a prompt chunk of {block} tokens", step_rows)
    return {"block": block, "tokens": rows, "steps": step_rows}


async def main() -> None:
    parser = new_parser("diffusion", __doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 32], help="block sizes, which should divide 256")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument(
        "--tokens", type=int, default=63, help="in each reply, which begins a token into its first block"
    )
    options, flags = parser.parse_known_args()
    results = []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        for block in options.blocks:
            with tempfile.TemporaryDirectory() as scratch:
                rig = Rig(session, Path(scratch), flags, 1)
                results.append(await run(rig, options.shape, block, options.batches, options.tokens))
    if options.json:
        write_json(options.json, {"shape": options.shape, "runs": results})


if __name__ == "__main__":
    asyncio.run(main())
