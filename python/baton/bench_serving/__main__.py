"""The benchmark's entry point. Its exit status is 1 if any request failed, and 2 if it could not run."""

import asyncio
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from tqdm import tqdm

from baton.bench_serving import workloads
from baton.bench_serving.client import RequestOutcome, StreamingClient
from baton.bench_serving.load import Run, run_load
from baton.bench_serving.options import BenchOptions
from baton.bench_serving.plot import check_can_plot, plot
from baton.bench_serving.server import flush_cache, listed_models, open_session
from baton.bench_serving.summary import as_text, details, summarize
from baton.bench_serving.words import load_words
from baton.utils.errors import StartupError
from baton.utils.flags import Parser, public_values
from baton.utils.process import allow_many_connections, command


def read_options(argv: Sequence[str] | None) -> BenchOptions:
    parser = Parser(
        "python -m baton.bench_serving", "Benchmarks an OpenAI-compatible server under synthetic load or a trace."
    )
    parser.add_fields(BenchOptions)
    options = BenchOptions(**parser.read(argv))
    for path in map(Path, filter(None, (options.output_file, options.plot))):
        if path.is_dir() or not path.parent.is_dir():
            raise StartupError(f"Cannot write {path}; name a file in a folder that exists.")
    if options.plot:
        check_can_plot(Path(options.plot))
    return options


async def _connect(session: aiohttp.ClientSession, options: BenchOptions) -> StreamingClient:
    url = options.url()
    listed = await listed_models(session, url, options.ready_check_timeout_sec)
    if (model := options.served_model_name or options.model or next(iter(listed), None)) is None:
        raise StartupError(f"{url}/v1/models lists no model; check the URL, or give --model.")
    is_chat, ignore_eos = options.backend.endswith("-chat"), not options.disable_ignore_eos
    return StreamingClient(session, url, model, is_chat, ignore_eos, options.request_timeout, options.extra_fields())


async def _warm_up(client: StreamingClient, conversations: Sequence[workloads.Conversation]) -> None:
    for outcome in (await run_load(client, conversations, [0.0] * len(conversations))).outcomes:
        if outcome.failure:
            raise StartupError(f"A warm-up request failed as {outcome.failure}: {outcome.detail}")


async def measure(options: BenchOptions, words: Sequence[str], workload: workloads.Workload) -> Run:
    conversations, arrivals_s = workload.conversations, workload.arrivals_s
    async with open_session(options.key) as session:
        client = await _connect(session, options)
        await _warm_up(client, workloads.warm_ups(options, words, like=conversations[0][0]))
        if options.flush_cache:
            await flush_cache(session, client.url)
        with tqdm(total=sum(map(len, conversations)), unit="request", disable=options.disable_tqdm) as bar:
            failed = 0

            def count(outcome: RequestOutcome) -> None:
                nonlocal failed
                failed += outcome.failure is not None
                bar.set_postfix(failed=failed, refresh=False)
                bar.update()

            return await run_load(client, conversations, arrivals_s, options.max_concurrency, count)


def report(run: Run, options: BenchOptions, workload: workloads.Workload) -> int:
    limits = {
        "ttft": options.slo_ttft_ms,
        "tpot": options.slo_tpot_ms,
        "itl": options.slo_itl_ms,
        "e2e_latency": options.slo_e2e_ms,
    }
    slo_ms = {name: limit for name, limit in limits.items() if limit is not None and limit < math.inf}
    figures = summarize(run, slo_ms, workload.trace)
    print(as_text(figures))
    if options.output_file:
        flags = {name: None if value == math.inf else value for name, value in public_values(options).items()}
        line = {"flags": flags, **figures, **({"requests": details(run)} if options.output_details else {})}
        with Path(options.output_file).open("a") as file:
            print(json.dumps(line), file=file)
    if options.plot:
        plot(run, slo_ms, Path(options.plot))
    return 1 if figures["failed"] else 0


@command
def main(argv: Sequence[str] | None = None) -> int:
    options = read_options(argv)
    allow_many_connections()
    words = load_words(options.tokenizer)
    workload = workloads.make_workload(options, words)
    if trace := workload.trace:
        longest = max(request.input_tokens + request.output_tokens for request in trace)
        cut = " (--num-prompts)" if len(trace) == options.num_prompts else ""
        print(f"Replaying {len(trace):,} requests{cut} over {trace[-1].arrival_s:,.1f} s, of up to {longest:,} tokens")
    return report(asyncio.run(measure(options, words, workload)), options, workload)


if __name__ == "__main__":
    sys.exit(main())
