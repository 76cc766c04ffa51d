"""Baton on a CPU, through HTTP, beside OpenVINO GenAI, llama.cpp, transformers and this host's limits.

    python -m benchmark.cpu --openvino ENVIRONMENT --llama-cpp FOLDER
    python -m benchmark.cpu --model HuggingFaceTB/SmolLM2-360M-Instruct --workloads one sixteen
    python -m benchmark.cpu --tiny          scaled down to seconds

Any other flag goes to the worker, which otherwise runs on its defaults.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from baton.core.arithmetic import cdiv
from baton.models.config import read_config
from baton.models.loader.source import locate
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.floors import ModelSizes, decode_work, floor_s, prefill_work
from benchmark.common.models import write_tiny_model
from benchmark.common.output import Json, print_table, write_json
from benchmark.common.prompts import random_prompt
from benchmark.cpu import llama_cpp, openvino_peer, transformers_peer, worker
from benchmark.cpu.limits import Probe
from benchmark.cpu.timing import Engine, Timing, from_arrivals

PEERS = "openvino", "llama_cpp", "transformers"
_TINY_DIVISOR = 16
_IDLE_S = 5


@dataclass(frozen=True)
class Workload:
    """A batch of requests, and the speed over the fastest peer's that Baton aims for in all or in a decode step."""

    requests: int
    prompt_tokens: int
    new_tokens: int
    total_target: float | None
    step_target: float | None = None

    def scaled(self, divisor: int) -> "Workload":
        return replace(self, prompt_tokens=self.prompt_tokens // divisor, new_tokens=cdiv(self.new_tokens, divisor))


WORKLOADS = {
    "one": Workload(1, 256, 64, 1.1),
    "sixteen": Workload(16, 256, 64, 1.1),
    "long": Workload(1, 4096, 1, 1.0),
    "streams": Workload(8, 4000, 80, None, 1.1),  # the first decodes while the others' prompts run, and outlasts them
}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser("cpu", __doc__)
    parser.add_argument("--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense one")
    parser.add_argument("--tiny", action="store_true", help="try it out, on a small random model")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--openvino", type=Path, metavar="FOLDER", help="a virtual environment that has OpenVINO GenAI")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="its programs, if they are not on PATH")
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing, whose median counts")
    options, flags = parser.parse_known_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.openvino and not (options.openvino / "bin/optimum-cli").exists():
        parser.error(f"there is no bin/optimum-cli in {options.openvino}; docs/benchmarks.md shows how to install it")
    return options, flags


def start_peers(options: argparse.Namespace, sizes: ModelSizes, folder: Path, stack: ExitStack) -> dict[str, Engine]:
    scratch, threads = Path(stack.enter_context(tempfile.TemporaryDirectory())), torch.get_num_threads()
    model, peers = transformers_peer.load(folder), dict[str, Engine]()
    if options.openvino and "openvino" not in options.without:
        tokens = max(each.requests * (each.prompt_tokens + each.new_tokens) for each in WORKLOADS.values())
        cache_gib = cdiv(tokens * sizes.token_bytes // 2, 1 << 30)
        run = stack.enter_context(openvino_peer.start(options.openvino, folder, scratch, threads, cache_gib))

        def openvino(prompts: list[list[int]], new_tokens: int) -> Timing:
            arrivals_s, replies = run(prompts, new_tokens)
            return from_arrivals(arrivals_s, replies, new_tokens)

        peers["openvino"] = openvino
    if "llama_cpp" not in options.without and (program := llama_cpp.find_program(options.llama_cpp)):
        peers["llama_cpp"] = llama_cpp.LlamaCpp(program, llama_cpp.write_gguf(model, scratch / "model.gguf"), threads)
    if "transformers" not in options.without:
        peers["transformers"] = partial(transformers_peer.generate, model)
    return peers


def compare(
    name: str, work: Workload, engines: dict[str, Engine], probe: Probe, sizes: ModelSizes, repeats: int
) -> list[Json]:
    """Returns a row for the whole batch and, if it decodes, one for a step."""
    generator, names, limits = random.Random(name), list(engines), []
    runs: dict[str, list[Timing]] = {engine: [] for engine in names}
    for repeat in range(repeats):
        prompts = [random_prompt(generator, work.prompt_tokens, sizes.config.vocab_size) for _ in range(work.requests)]
        first = repeat % len(names)  # taking turns to go first spreads any drift of the host over all
        for engine in names[first:] + names[:first]:
            runs[engine].append(engines[engine](prompts, work.new_tokens))
            limits += [probe()] if engine == "baton" else []
    step = decode_work(work.requests, work.prompt_tokens + work.new_tokens // 2)
    step_floor_s = median(floor_s(step, sizes, each) for each in limits)
    prompt_floor_s = median(floor_s(prefill_work(work.prompt_tokens), sizes, each) for each in limits)
    total_floor_s = work.requests * prompt_floor_s + (work.new_tokens - 1) * step_floor_s
    totals = {engine: [each.total_s for each in timings] for engine, timings in runs.items()}
    steps = {engine: [1e3 * each.step_s for each in timings if each.step_s] for engine, timings in runs.items()}
    host = {
        "host_gb_s": median(each.bytes_per_s for each in limits) / 1e9,
        "host_gflop_s": median(each.operations_per_s for each in limits) / 1e9,
        "equal_replies": _equal_replies(runs["baton"], runs.get("transformers", ())),
    }
    rows = [_row(f"{name}, s", totals, total_floor_s, work.total_target) | host]
    if steps["baton"]:
        rows.append(_row(f"{name}, step in ms", steps, 1e3 * step_floor_s, work.step_target) | host)
    return rows


def _row(label: str, times: dict[str, list[float]], floor: float, target: float | None) -> Json:
    medians = {engine: median(each) for engine, each in times.items() if each}
    fastest = min((medians[peer] for peer in PEERS if peer in medians), default=None)
    return {
        "workload": label,
        **{engine: medians.get(engine) for engine in ("baton", *PEERS)},
        "over_fastest_peer": fastest and fastest / medians["baton"],
        "target": target,
        "share_of_floor": floor / medians["baton"],
        "runs": times,
    }


def _equal_replies(ours: Sequence[Timing], theirs: Sequence[Timing]) -> str | None:
    batches = (zip(a.replies or (), b.replies or (), strict=True) for a, b in zip(ours, theirs, strict=False))
    agreements = [one == other for batch in batches for one, other in batch]
    return f"{sum(agreements)} of {len(agreements)}" if agreements else None


def main() -> None:
    (options, flags), results = parse_arguments(), dict[str, object]()
    divisor = _TINY_DIVISOR if options.tiny else 1
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = write_tiny_model(scratch / "model") if options.tiny else locate(options.model)
        config = read_config(folder)
        sizes = ModelSizes(config, "float32", config.dtype)
        probe = Probe(scratch, torch.get_num_threads(), (1 << 30) // divisor)
        baton = stack.enter_context(worker.start(folder, flags))
        engines: dict[str, Engine] = {"baton": baton, **start_peers(options, sizes, folder, stack)}
        for engine in engines.values():
            engine([[1, 2, 3], [4, 5, 6]], 4)
        results["idle_cores"] = idle_cores = baton.idle_cores(_IDLE_S / divisor)
        print(f"Idle, the worker uses {idle_cores:.2%} of a core. The peers: {', '.join(list(engines)[1:]) or 'none'}.")
        results["rows"] = rows = list[Json]()
        for name in options.workloads:
            work = WORKLOADS[name].scaled(divisor)
            rows += (found := compare(name, work, engines, probe, sizes, options.repeats))
            title = f"{work.requests} of {work.prompt_tokens} tokens in and {work.new_tokens} out"
            print_table(title, [{column: row[column] for column in row if column != "runs"} for row in found])
            if options.json:
                write_json(options.json, results)  # after each workload, so that a later failure loses nothing


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")
