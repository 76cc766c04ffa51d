"""Weight loading time: a plain read, a load without the hashing for the digest, and a load with it.

The files are in the page cache, which is the worst case for the hash's share. Each figure is the median of the repeats,
which take turns. Without --model it writes a Llama of 0.9 GiB in bf16.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.source import locate, shard_files
from baton.models.loader.weights import load_model
from baton.models.parameters import Parameters
from baton_kernel import load_kernels
from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, llama_tensors, write_shape, write_tiny_model
from benchmark.common.output import Json, print_table, write_json

_SHAPE, _CUT = "llama-3.1-8b", {"num_hidden_layers": 2, "vocab_size": 8192}
_READ_BYTES = 1 << 24


def write_model(folder: Path) -> Path:
    shapes = llama_tensors(SHAPES[_SHAPE] | _CUT)
    tensors = {f"{name}.weight": torch.rand(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, write_shape(folder, _SHAPE) / "model.safetensors")
    return folder


def read(folder: Path) -> None:
    buffer = bytearray(_READ_BYTES)
    for file in shard_files(folder):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


@torch.inference_mode()
def load(folder: Path, overrides: Json, device: torch.device, dtype: torch.dtype, hashes: bool) -> Parameters:
    config, hasher = read_config(folder, overrides), Hasher(Sharing())
    parameters = Parameters(device, dtype, read_checkpoint(folder, config))
    load_model(BuildContext(config, parameters, load_kernels("torch"), 16), folder, hasher if hashes else None)
    hasher.finish()
    return parameters


def measure(runs: dict[str, Callable[[], object]], repeats: int) -> list[Json]:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name, run in runs.items():
            wall_s, processor_s = time.perf_counter(), time.process_time()
            loaded = run()
            times[name].append((time.perf_counter() - wall_s, time.process_time() - processor_s))
            del loaded  # freeing it is no part of a load
    medians = {
        name: [statistics.median(column) for column in zip(*own[1:], strict=True)] for name, own in times.items()
    }
    return [{"step": name, "wall_s": wall, "processor_s": processor} for name, (wall, processor) in medians.items()]


def main() -> None:
    parser = new_parser("loading", __doc__)
    parser.add_argument("--model", help="a folder or a hub name, of a model that is not quantized")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="try it out on a tiny model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write = write_tiny_model if options.tiny else write_model
        folder = locate(options.model) if options.model else write(Path(scratch, "model"))
        overrides = {} if options.model or options.tiny else _CUT
        loading = partial(load, folder, overrides, torch.device(options.device), getattr(torch, options.dtype))
        loads = {"load": partial(loading, False), "load and hash": partial(loading, True)}
        rows = measure({"read": partial(read, folder), **loads}, options.repeats)
        size_bytes = sum(file.stat().st_size for file in shard_files(folder))
    print_table(f"{size_bytes / 2**30:.2f} GiB of files, into {options.dtype} on {options.device}", rows)
    added = {clock: rows[2][clock] / rows[1][clock] - 1 for clock in ("wall_s", "processor_s")}
    print(f"Hashing adds {added['wall_s']:.1%} to the time, and {added['processor_s']:.1%} to the processor time.")
    if options.json:
        write_json(options.json, {"size_bytes": size_bytes, "steps": rows})


if __name__ == "__main__":
    main()
