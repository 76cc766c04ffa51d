"""The selftest's hand-off: a prompt goes through the gateway and two workers, as `baton up` runs them."""

import math
import random
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp

from baton.cluster.options import Layout, Role
from baton.cluster.up import free_ports, start_cluster
from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.models.config import read_config
from baton.selftest.report import Row, Status
from baton.server.serve import serving
from baton.utils.net import http_url

_NEW_TOKENS = 16
_LOGPROB_TOLERANCE = 0.1  # of the median: in bf16, a token now and then goes to another expert


class _HandoffError(Exception):
    """The hand-off check has failed, for the reason that its row will show."""


async def check_handoff(args: ServerArgs, is_gpu: bool) -> Row:
    args, usual = replace(args, disaggregation_enable_kv_checksum=True), ServerArgs(model_path="none")
    own = {name: value for name in args.passed_on() if (value := getattr(args, name)) != getattr(usual, name)}
    (port,) = free_ports(1)
    async with (
        serving("127.0.0.1", port, start_cluster(Role(args, WorkerParser().words(own)), Layout())),
        aiohttp.ClientSession(http_url("127.0.0.1", port), raise_for_status=True) as gateway,
    ):
        try:
            note = await _ask(gateway, args)
            await _inspect_workers(gateway, expects_graphs=is_gpu and not args.disable_cuda_graph)
        except _HandoffError as failure:
            return Row("hand-off", args.disaggregation_transfer_backend, Status.FAIL, str(failure))
    return Row("hand-off", args.disaggregation_transfer_backend, Status.PASS, note)


async def _ask(gateway: aiohttp.ClientSession, args: ServerArgs) -> str:
    """Hands off a prompt. A diffusion model has no logprobs, so only the checksums vouch for its bytes."""
    config, generator = read_config(Path(args.model_path), args.config_overrides()), random.Random(0)
    length = min((args.max_total_tokens or 0) // 4, (args.context_length or config.context_length) - 2 * _NEW_TOKENS)
    for _ in ("connecting", "timed"):
        prompt = [generator.randrange(config.vocab_size) for _ in range(length)]
        reply = await _generate(gateway, prompt, _NEW_TOKENS, return_logprob=config.blocks is None)
        if (handoff := reply["meta_info"].get("handoff")) is None:
            raise _HandoffError("the decode worker computed the prompt itself")
    if config.blocks is None:
        await _check_logprobs(gateway, prompt, reply)
    size_mib, latency_ms = handoff["size_bytes"] / 2**20, handoff["latency_s"] * 1e3
    return f"{handoff['tokens']:,} tokens, {size_mib:.1f} MiB in {latency_ms:.0f} ms with checksums"


async def _check_logprobs(gateway: aiohttp.ClientSession, prompt: list[int], reply: Any) -> None:
    """Holds them against those that decode computes by itself: a prompt's logprobs take no hand-off and no cache."""
    scored = await _generate(gateway, prompt + reply["output_ids"], 1, return_logprob=True, logprob_start_len=0)
    computed = scored["meta_info"]["input_token_logprobs"][len(prompt) :]
    pairs = zip(reply["meta_info"]["output_token_logprobs"], computed, strict=True)
    errors = [math.inf if None in (given[0], own[0]) else abs(given[0] - own[0]) for given, own in pairs]
    if not statistics.median(errors) <= _LOGPROB_TOLERANCE:
        raise _HandoffError(f"logprobs after the hand-off differ from computed ones by {statistics.median(errors):.2g}")


async def _generate(gateway: aiohttp.ClientSession, prompt: list[int], new_tokens: int, **more: int) -> Any:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, **more}
    async with gateway.post("/generate", json=body) as response:
        return await response.json()


async def _inspect_workers(gateway: aiohttp.ClientSession, expects_graphs: bool) -> None:
    async with gateway.get("/workers") as response:
        urls = [worker["url"] for worker in (await response.json())["workers"]]
    for url in urls:
        async with aiohttp.request("GET", f"{url}/server_info", raise_for_status=True) as response:
            info = await response.json()
        if gave_way := [operation for operation, choice in info["kernels"].items() if choice["rejected"]]:
            raise _HandoffError(f"the {info['disaggregation_mode']} worker fell back for {', '.join(gave_way)}")
        uses_graphs = "step_launch" in info["kernels"] or info["attention_backend"] == "torch_native"
        if expects_graphs and info["disaggregation_mode"] == "decode" and not uses_graphs:
            raise _HandoffError("the decode worker has no graphs")
