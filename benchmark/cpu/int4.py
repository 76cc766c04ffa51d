"""A model in INT4 beside itself in 16 bits, on a CPU and through HTTP. compressed-tensors quantizes it.

    python -m benchmark.cpu.int4 --model HuggingFaceTB/SmolLM2-360M-Instruct
    python -m benchmark.cpu.int4 --tiny          scaled down to seconds

Any other flag goes to both workers.
"""

import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from baton.models.loader.source import locate, stored_tensors
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.models import write_tiny_model
from benchmark.common.output import Json, print_table, write_json
from benchmark.common.prompts import random_prompt
from benchmark.cpu import worker
from benchmark.cpu.timing import Timing

_TARGET = 1.3  # for the decode step of one request
_GROUP_SIZE = 64  # the usual 128 does not divide SmolLM2's sizes


@torch.no_grad()
def write_int4(source: Path, folder: Path) -> Path:
    """Rounds every linear layer but the LM head to the nearest, with no calibration."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = _GROUP_SIZE
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and hasattr(module, "quantization_scheme"):
            ranges = torch.unflatten(module.weight, 1, (-1, _GROUP_SIZE)).aminmax(dim=2)
            module.get_parameter("weight_scale").copy_(calculate_qparams(*ranges, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def linear_bytes(folder: Path) -> int:
    return sum(tensor.size_bytes for name, tensor in stored_tensors(folder).items() if "_proj." in name)


def compare(
    workers: dict[str, worker.Worker], requests: int, prompt_tokens: int, new_tokens: int, repeats: int
) -> Json:
    generator, runs = random.Random(requests), {name: list[Timing]() for name in workers}
    for repeat in range(repeats):
        prompts = [random_prompt(generator, prompt_tokens, 256) for _ in range(requests)]
        for name in sorted(workers, reverse=repeat % 2 == 1):  # taking turns spreads any drift of the host
            runs[name].append(workers[name](prompts, new_tokens))
    steps = {name: median(1e3 * (run.step_s or 0) for run in runs[name]) for name in workers}
    totals = {name: median(run.total_s for run in runs[name]) for name in workers}
    return {
        "requests": requests,
        **{f"{name}_step_ms": step for name, step in steps.items()},
        "step_speedup": steps["plain"] / steps["int4"],
        "target": _TARGET if requests == 1 else None,
        "total_speedup": totals["plain"] / totals["int4"],
    }


def main() -> None:
    parser = new_parser("cpu.int4", __doc__)
    parser.add_argument("--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense one")
    parser.add_argument("--tiny", action="store_true", help="try it out, on a small random model")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 16], help="the batch sizes")
    parser.add_argument("--repeats", type=int, default=5, help="of each timing, whose median counts")
    options, flags = parser.parse_known_args()
    if min(options.repeats, *options.requests) < 1:
        parser.error("--repeats and --requests must be at least 1")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = write_tiny_model(scratch / "model") if options.tiny else locate(options.model)
        folders = {"plain": source, "int4": write_int4(source, scratch / "int4")}
        workers = {name: stack.enter_context(worker.start(folder, flags)) for name, folder in folders.items()}
        for each in workers.values():
            each([[1, 2, 3], [4, 5, 6]], 4)
        memory = [
            {"weights": name, "linear_mib": linear_bytes(folders[name]) / 2**20, "resident_mib": each.resident_mib()}
            for name, each in workers.items()
        ]
        print_table("The linear layers as stored, and all of a worker's processes", memory)
        tokens = (16, 32) if options.tiny else (256, 64)
        rows = [compare(workers, requests, *tokens, options.repeats) for requests in options.requests]
    print_table("{} tokens in and {} out".format(*tokens), rows)
    if options.json:
        write_json(options.json, {"memory": memory, "rows": rows})


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")
