"""The delay that hand-offs cause in the thread that launches a prefill worker's kernels.

    python -m benchmark.launch_thread [--rounds 8] [--seconds 4] [--json launch.json]

A real prefill worker, with 61 tiny layers, is kept busy. In turns, a real decode worker fetches every prompt as it is
computed, and nobody does. The target is a p99 time per layer with hand-offs that is within 10% of that without.

The launching thread has a core to itself. The rank's other threads have the next, which they share with the other
processes only if there is no third, and then those run at the lowest priority. A layer in which the launching thread
lost its core to another program is left out, but for the last column. On a quiet host, what is left is the GIL, the
collector, and shared caches. On a busy one, a thread that has slept must also queue for its core, which counts against
hand-offs. Any other flag goes to both workers, such as --disaggregation-transfer-backend. It needs Linux.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

import aiohttp
import numpy as np
from numpy.typing import NDArray

from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, write_shape
from benchmark.common.output import Json, print_table, write_json
from benchmark.common.processes import HOST, Server, free_ports, process_kind, python_path
from benchmark.launch_thread.site_hook import sitecustomize as probe

LAYERS = 61
CHUNKS_PER_PROMPT = 4
CLIENTS = 3  # one prompt runs, one is fetched, and one waits
TARGET = 1.1
_LOWEST_PRIORITY = 19

Period = tuple[float, float]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser("launch_thread", __doc__)
    parser.add_argument("--rounds", type=int, default=8, help="each round has a turn without hand-offs and one with")
    parser.add_argument("--seconds", type=float, default=4, help="the length of a turn")
    parser.add_argument("--chunk", type=int, default=32, help="tokens in a step; each step's pages are one offer")
    options, flags = parser.parse_known_args()
    if options.rounds < 2 or options.seconds <= 0 or options.chunk < 2:
        parser.error("--rounds and --chunk must be at least 2, and --seconds positive")
    return options, flags


def worker_arguments(model: Path, role: str, chunk: int, bootstrap_port: int) -> list[object]:
    prompt_tokens = CHUNKS_PER_PROMPT * chunk + 1
    overrides = {"num_hidden_layers": LAYERS, "max_position_embeddings": 2 * prompt_tokens}
    flags = {
        "--model-path": model,
        "--load-format": "dummy",
        "--json-model-override-args": json.dumps(overrides),
        "--chunked-prefill-size": chunk,
        # A prompt that nobody fetches keeps its blocks for a while, and the next must not wait for them.
        "--max-total-tokens": (64 if role == "prefill" else 2 * CLIENTS) * prompt_tokens,
        "--disaggregation-mode": role,
        "--disaggregation-bootstrap-port": bootstrap_port,
        "--disaggregation-transfer-backend": "tcp",  # the one whose threads do most on the prefill side
        "--disaggregation-fallback": "error",  # so every reply shows that its prompt was fetched
    }
    return ["-m", "baton.launch_server", "--disable-radix-cache", *(f"{name}={value}" for name, value in flags.items())]


def pin(prefill: Server, decode: Server) -> str:
    """Pins every thread to its cores, and describes the result. Later threads inherit the cores of their starter."""
    first, *others = sorted(os.sched_getaffinity(0))
    beside = others[:1] or [first]
    rest = others[1:] or beside
    (rank,) = (process for process in prefill.processes if process_kind(process) == "rank")
    os.sched_setaffinity(0, rest)
    for process in (*prefill.processes, *decode.processes):
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, beside if process is rank else rest)
                if process is not rank and rest == beside:
                    os.setpriority(os.PRIO_PROCESS, thread.id, _LOWEST_PRIORITY)
    os.sched_setaffinity(rank.pid, [first])
    return f"Cores: {first} for the launching thread, {beside[0]} for its rank's other threads, {rest} for all else."


class PromptLoad:
    """Clients that keep the prefill worker busy, with or without a decode worker that fetches their prompts."""

    def __init__(self, session: aiohttp.ClientSession, bootstrap_port: int, chunk: int) -> None:
        self._session = session
        self._body = {
            "sampling_params": {"max_new_tokens": 1},
            "bootstrap_host": HOST,
            "bootstrap_port": bootstrap_port,
        }
        self._prompt_tokens = CHUNKS_PER_PROMPT * chunk + 1  # prefill leaves out the last
        self._rooms = count(1)

    async def turn(self, workers: Sequence[Server], seconds: float) -> Period:
        start_s = time.monotonic()
        await asyncio.gather(*(self._client(workers, start_s + seconds) for _ in range(CLIENTS)))
        return start_s, time.monotonic()

    async def _client(self, workers: Sequence[Server], end_s: float) -> None:
        while time.monotonic() < end_s:
            room = next(self._rooms)
            prompt = Random(room).choices(range(SHAPES["tiny"]["vocab_size"]), k=self._prompt_tokens)
            body = self._body | {"input_ids": prompt, "bootstrap_room": room}
            await asyncio.gather(*(self._post(worker, body) for worker in workers))

    async def _post(self, worker: Server, body: Json) -> None:
        async with self._session.post(f"{worker.url}/generate", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"The {worker.name} worker answered {response.status}: {await response.text()}")
            await response.read()


async def measure(options: argparse.Namespace, flags: list[str], scratch: Path, times: Path) -> list[list[Period]]:
    """Returns the turns without hand-offs, and those with."""
    model, ports = write_shape(scratch / "model", "tiny"), free_ports()
    bootstrap_port = next(ports)
    async with aiohttp.ClientSession() as session:
        prefill, decode = (
            Server(
                session, role, [*worker_arguments(model, role, options.chunk, bootstrap_port), *flags], port, scratch
            )
            for role, port in zip(("prefill", "decode"), ports, strict=False)
        )
        with ExitStack() as stack:
            with patch.dict(os.environ, python_path(Path(probe.__file__).parent) | {probe.FILE_VARIABLE: str(times)}):
                stack.enter_context(prefill)
            await prefill.until_ready()  # on one GPU, each must see what memory the other has left
            await stack.enter_context(decode).until_ready()
            load, kinds = PromptLoad(session, bootstrap_port, options.chunk), ([prefill], [prefill, decode])
            await load.turn([prefill, decode], options.seconds)
            print(pin(prefill, decode), flush=True)
            turns = [await load.turn(workers, options.seconds) for _ in range(options.rounds) for workers in kinds]
    return [turns[::2], turns[1::2]]


def summarize(name: str, records: NDArray[np.float64], turns: Sequence[Period], chunk: int) -> Json:
    start_s, took_s, tokens, sleeps, preemptions = records.T
    counted = np.any([(first <= start_s) & (start_s < last) for first, last in turns], axis=0) & (tokens == chunk)
    undisturbed = counted & (preemptions == 0)
    slept = undisturbed & (sleeps > 0)
    percentiles = np.percentile(1e6 * took_s[undisturbed], [50, 99, 99.9]).tolist()
    return {
        "hand_offs": name,
        "layers": int(counted.sum()),
        "lost_core_share": float(1 - undisturbed.sum() / counted.sum()),
        "slept_share": float(slept.sum() / undisturbed.sum()),
        "slept_p50_us": float(np.median(1e6 * took_s[slept])) if slept.any() else None,
        **dict(zip(("p50_us", "p99_us", "p99.9_us"), percentiles, strict=True)),
        "p99_of_all_us": float(np.percentile(1e6 * took_s[counted], 99)),
    }


def main() -> None:
    options, flags = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        times = Path(scratch) / "layers"
        times.touch()
        os.truncate(times, probe.MAX_RECORDS * probe.RECORD.size)
        without, streaming = asyncio.run(measure(options, flags, Path(scratch), times))
        records = np.fromfile(times).reshape(probe.MAX_RECORDS, -1)
    groups = {"none": without, "streaming": streaming, "none, odd rounds": without[::2], "none, even": without[1::2]}
    rows = [summarize(name, records, turns, options.chunk) for name, turns in groups.items()]
    ratio, noise = (rows[n + 1]["p99_us"] / rows[n]["p99_us"] for n in (0, 2))
    print_table("The launching thread's time for a layer; it sleeps when it waits for the GIL", rows)
    print(
        f"\np99 with hand-offs over without: {ratio:.3f} (target: {TARGET}). Between two halves without: {noise:.3f}."
    )
    if options.json:
        write_json(options.json, {"rows": rows, "p99_ratio": ratio, "p99_ratio_of_halves": noise})


if __name__ == "__main__":
    main()
