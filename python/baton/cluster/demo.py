"""`baton demo`: one question through a hand-off, with an account of what happened."""

import json
import time
from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp

from baton.cluster.up import free_ports
from baton.server.serve import Service, serving
from baton.utils.errors import StartupError
from baton.utils.net import http_url

_QUESTION = "In a relay race, what is the baton for? Answer in two sentences."


async def demo(cluster: AbstractAsyncContextManager[Service], key: str) -> int:
    print("Starting a prefill worker, a decode worker and the gateway...", flush=True)
    (port,) = free_ports(1)
    async with serving("127.0.0.1", port, cluster) as service:
        frontend = service.frontend
        # Only /generate reports the hand-off, and it takes a prompt that is already in the chat's format.
        prompt = await frontend.renderer.render([{"role": "user", "content": _QUESTION}])
        tokens = frontend.tokenizer.encode(prompt, add_special_tokens=False)
        print(f"\n> {_QUESTION}\n", flush=True)
        _print_account(*await _stream(http_url("127.0.0.1", port), tokens, key))
    return 0


async def _stream(url: str, tokens: list[int], key: str) -> tuple[dict[str, Any], float, float]:
    """Prints the answer as it comes. Returns its metadata, and the times to its first token and its last."""
    body = {"input_ids": tokens, "stream": True, "sampling_params": {"temperature": 0, "max_new_tokens": 96}}
    started_s, times_s, shown = time.perf_counter(), [], 0
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.post(f"{url}/generate", json=body) as response,
    ):
        async for line in response.content:
            if not (data := line.removeprefix(b"data: ")).startswith(b"{"):
                continue
            if "error" in (event := json.loads(data)):
                raise StartupError(f"The request failed: {event['error']['message']}")
            times_s.append(time.perf_counter() - started_s)
            print(event["text"][shown:], end="", flush=True)
            shown = len(event["text"])
    return event["meta_info"], times_s[0], times_s[-1]


def _print_account(info: dict[str, Any], first_token_s: float, last_token_s: float) -> None:
    if (handoff := info.get("handoff")) is None:
        raise StartupError("The hand-off failed, and the decode worker computed the prompt; see its warning above.")
    stages = {
        "connect the workers, reserve blocks": handoff["alloc_s"],
        "prefill": handoff["bootstrap_s"],
        "transfer and confirm": handoff["latency_s"],
    }
    stages["first token, on the decode worker"] = first_token_s - sum(stages.values())
    stages[f"{info['completion_tokens'] - 1} more tokens"] = last_token_s - first_token_s
    print(
        f"\n\nHanded off: the cache of {handoff['tokens']} of the prompt's {info['prompt_tokens']} tokens, "
        f"{handoff['size_bytes'] / 2**20:.2f} MiB. The decode worker ran the last one itself."
    )
    for stage, seconds in stages.items():
        print(f"  {stage:<38}{seconds * 1e3:9.1f} ms")
