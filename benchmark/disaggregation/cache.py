"""The effect of the decode worker's prefix cache on multi-turn chat. The prefill worker always has its own."""

from baton.bench_serving.summary import latency_figures
from benchmark.common.output import MIB, Json, print_table
from benchmark.disaggregation.rig import Rig, on_two_cores

_CONVERSATIONS, _LATER_TURNS = 2, 4
_OPENING_TOKENS, _QUESTION_TOKENS, _REPLY_TOKENS = 384, 32, 16
_LOCAL_PREFILL_TOKENS = 256  # less than an opening, and more than a later turn


async def run(rig: Rig) -> Json:
    author, local_tokens = rig.author("cache"), rig.scaled(_LOCAL_PREFILL_TOKENS)
    lengths = [_OPENING_TOKENS] + [_QUESTION_TOKENS] * _LATER_TURNS
    warm_up, *conversations = (
        [author.turn(rig.scaled(tokens), rig.scaled(_REPLY_TOKENS)) for tokens in lengths]
        for _ in range(1 + _CONVERSATIONS)
    )
    variants: dict[str, tuple[list[str], list[str]]] = {  # the decode worker's flags, and the gateway's
        "off": (["--disable-radix-cache"], []),
        "on": ([], ["--local-prefill-tokens=0"]),
        "on, later turns not handed off": ([], [f"--local-prefill-tokens={local_tokens}"]),
    }
    rows = []
    for name, (decode_flags, gateway_flags) in variants.items():
        async with rig.deploy(on_two_cores("prefill", "decode", decode_flags), *gateway_flags) as deployment:
            await deployment.converse([warm_up[:1]], [0])
            before_bytes = await deployment.moved_bytes()
            outcomes = await deployment.converse(conversations, [0] * _CONVERSATIONS, max_concurrency=1)
            moved_mib = (await deployment.moved_bytes() - before_bytes) / MIB
        ttfts_ms = {
            column: latency_figures(outcome for turns in outcomes for outcome in turns[which])["median_ttft_ms"]
            for column, which in (("opening_ttft_ms", slice(1)), ("later_ttft_ms", slice(1, None)))
        }
        rows.append({"decode's cache": name, "moved_mib": moved_mib, **ttfts_ms})
    print_table(f"{_CONVERSATIONS} conversations of {len(lengths)} turns; times are medians", rows)
    return {"rows": rows}
