"""Inter-token latency as long prompts arrive. Each deployment gets the same requests at the same times."""

from dataclasses import replace

from baton.bench_serving.client import RequestOutcome
from baton.bench_serving.summary import latency_figures
from benchmark.common.output import MIB, Json, print_table
from benchmark.disaggregation.rig import Deployment, Rig, on_two_cores

_STREAMS, _STREAM_TOKENS = 6, (16, 256)  # in and out
_LONG_PROMPTS, _LONG_TOKENS = 8, (512, 4)
_PREFILL_LOAD = 0.8  # of one core, which sets the time between long prompts
_SMALL_CHUNK_TOKENS = 64  # a unified server's own remedy, which trades time to first token for shorter stalls


async def run(rig: Rig) -> Json:
    author, chunk = rig.author("streams"), rig.scaled(_SMALL_CHUNK_TOKENS)
    streams = [[author.turn(*map(rig.scaled, _STREAM_TOKENS))] for _ in range(_STREAMS)]
    long_prompts = [[author.turn(*map(rig.scaled, _LONG_TOKENS))] for _ in range(_LONG_PROMPTS)]
    unified = on_two_cores("null", "null")
    deployments = {
        "prefill + decode": on_two_cores("prefill", "decode"),
        "two unified": unified,
        f"two unified, chunks of {chunk}": [
            replace(spec, flags=[*spec.flags, f"--chunked-prefill-size={chunk}"]) for spec in unified
        ],
    }
    rows, period_s = [], 0.0
    for name, specs in deployments.items():
        async with rig.deploy(specs) as deployment:
            prefill_s = await _warm_up(rig, deployment)
            period_s = period_s or prefill_s / _PREFILL_LOAD
            arrivals_s = [0.0] * _STREAMS + [(number + 0.5) * period_s for number in range(_LONG_PROMPTS)]
            before_bytes = await deployment.moved_bytes()
            outcomes = [outcome for (outcome,) in await deployment.converse([*streams, *long_prompts], arrivals_s)]
            moved_mib = (await deployment.moved_bytes() - before_bytes) / MIB
        rows.append({"workers": name, **_figures(outcomes[:_STREAMS], outcomes[_STREAMS:]), "moved_mib": moved_mib})
    prompt_tokens = rig.scaled(_LONG_TOKENS[0])
    print_table(f"{_STREAMS} streams, and a prompt of {prompt_tokens} tokens every {period_s:.2g} s", rows)
    gain = rows[1]["p99_itl_ms"] / rows[0]["p99_itl_ms"]
    print(f"Two unified workers have {gain:.3g} times the p99 inter-token latency.", flush=True)
    return {"long_prompt_tokens": prompt_tokens, "period_s": period_s, "rows": rows, "p99_itl_gain": gain}


async def _warm_up(rig: Rig, deployment: Deployment) -> float:
    """Two prompts at once reach both workers. Returns the time to first token of one more, alone."""
    author = rig.author("warm-up")
    prompts = [[author.turn(*map(rig.scaled, _LONG_TOKENS))] for _ in range(3)]
    await deployment.converse(prompts[:2], [0, 0])
    ((alone,),) = await deployment.converse(prompts[2:], [0])
    return alone.arrivals_s[0] - alone.sent_s


def _figures(streams: list[RequestOutcome], long_prompts: list[RequestOutcome]) -> Json:
    gaps, last_token_s = latency_figures(streams), max(stream.arrivals_s[-1] for stream in streams)
    return {
        **{name: gaps[name] for name in ("median_itl_ms", "mean_itl_ms", "p99_itl_ms", "max_itl_ms")},
        "long_ttft_ms": latency_figures(long_prompts)["median_ttft_ms"],
        "long_among_streams": sum(prompt.sent_s < last_token_s for prompt in long_prompts),
    }
