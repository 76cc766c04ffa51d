"""OpenVINO GenAI as a peer: its continuous batching, with fp16 weights and KV cache and fp32 arithmetic.

Its exporter pins other versions than Baton's tests do, so it has an environment of its own. This file is also
the program that runs there, and imports nothing else of the project when it does.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_STEP_TOKENS = 2048


@contextmanager
def start(
    environment: Path, folder: Path, scratch: Path, threads: int, cache_gib: int
) -> Iterator[Callable[[list[list[int]], int], Any]]:
    """Exports the model, and gives a function from prompts and new tokens to (arrivals, replies)."""
    export = "export", "openvino", "-m", folder, "--task=text-generation-with-past", "--weight-format=fp16", scratch
    exported = subprocess.run([environment / "bin/optimum-cli", *export], capture_output=True, text=True)
    if exported.returncode:
        raise RuntimeError(f"optimum-cli could not export the model:\n{exported.stderr[-2000:]}")
    command = [environment / "bin/python", "-P", __file__, scratch, threads, cache_gib]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run(prompts: list[list[int]], new_tokens: int) -> Any:
            assert peer.stdin is not None and peer.stdout is not None
            print(json.dumps([prompts, new_tokens]), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                raise RuntimeError("OpenVINO has ended; its own message is above.")
            return json.loads(answer)

        yield run


def _serve(folder: str, threads: str, cache_gib: str) -> None:
    numpy, openvino, genai = map(import_module, ("numpy", "openvino", "openvino_genai"))
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = int(cache_gib), _STEP_TOKENS
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16", "INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", exact)
    for prompts, new_tokens in map(json.loads, sys.stdin):
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        inputs, began_s = [openvino.Tensor(numpy.array([prompt])) for prompt in prompts], time.perf_counter()
        handles = [pipeline.add_request(id, ids, config) for id, ids in enumerate(inputs)]
        arrivals_s: list[list[float]] = [[] for _ in prompts]
        replies: list[list[int]] = [[] for _ in prompts]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for handle, times_s, reply in zip(handles, arrivals_s, replies, strict=True):
                while handle.can_read():
                    reply += [token for output in handle.read().values() for token in output.generated_ids]
                times_s += [time.perf_counter() - began_s] * (len(reply) - len(times_s))
        print(json.dumps([arrivals_s, replies]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
