"""One long prompt's time to first token on a pair of workers, beside that on a unified one. All share a device."""

import random
import statistics
import time

from baton.models.config import read_config
from benchmark.common.output import MIB, Json, print_table
from benchmark.disaggregation.rig import Deployment, Rig, WorkerSpec

_PROMPT_TOKENS = 8192
_WARM_UPS, _REPEATS = 2, 7


async def run(rig: Rig) -> Json:
    tokens = rig.scaled(_PROMPT_TOKENS)
    flags = [
        "--load-format=dummy",
        f"--context-length={2 * tokens}",
        f"--max-total-tokens={4 * tokens}",
        "--mem-fraction-static=0.4",
        "--max-running-requests=8",
    ]
    rows = []
    for name, modes in (("one unified", ["null"]), ("prefill + decode", ["prefill", "decode"])):
        async with rig.deploy([WorkerSpec(mode, flags) for mode in modes]) as deployment:
            rows.append({"workers": name, **await _measure(deployment, tokens, read_config(rig.model).vocab_size)})
    if not rows[1]["moved_mib"]:
        raise RuntimeError("The pair handed nothing off.")
    added_share = rows[1]["ttft_ms"] / rows[0]["ttft_ms"] - 1
    print_table(f"A prompt of {tokens:,} tokens, medians of {_REPEATS}: the hand-off adds {added_share:.1%}", rows)
    return {"prompt_tokens": tokens, "rows": rows, "added_share": added_share}


async def _measure(deployment: Deployment, tokens: int, vocab_size: int) -> Json:
    generator, times_s = random.Random(0), []
    for _ in range(_WARM_UPS + _REPEATS):
        sampling = {"temperature": 0, "max_new_tokens": 1, "ignore_eos": True}
        body = {"input_ids": generator.choices(range(vocab_size), k=tokens), "sampling_params": sampling}
        began_s = time.perf_counter()
        async with deployment.client.session.post(f"{deployment.client.url}/generate", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"The gateway answered {response.status}: {await response.text()}")
            info = (await response.json())["meta_info"]
        times_s.append(time.perf_counter() - began_s)
        if info["completion_tokens"] != 1 or info["cached_tokens"]:
            raise RuntimeError(f"A prompt gave no token, or hit a prefix cache: {info}")
    moved_mib = await deployment.moved_bytes() / len(times_s) / MIB
    return {"ttft_ms": statistics.median(times_s[_WARM_UPS:]) * 1e3, "moved_mib": moved_mib}
