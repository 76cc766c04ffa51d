"""Decode speed of one of DeepSeek-V3.1's eight tensor-parallel ranks, on one GPU with dummy weights.

    python -m benchmark.kernels.deepseek [--parts step attention] [--json results.json]

step       a few layers of experts and the head in FP8, beside the time to read their bytes; no collective, no sampling
attention  the MLA decode kernel alone, beside FlashInfer's if that is installed
"""

import torch

from benchmark.common.arguments import new_parser, parse_for_gpu
from benchmark.common.output import Json, write_json
from benchmark.kernels.deepseek import attention, step
from benchmark.kernels.deepseek.setups import FULL, TINY
from benchmark.kernels.timing import copy_bandwidth

PARTS = {"step": step.run, "attention": attention.run}


def main() -> None:
    parser = new_parser("kernels.deepseek", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parse_for_gpu(parser)
    setup = TINY if arguments.tiny else FULL
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(setup.device)
    results: Json = {"device": setup.device.type, "copy_gb_per_s": bandwidth / 1e9}
    for part in arguments.parts:
        results[part] = PARTS[part](setup, bandwidth)
        if arguments.json:
            write_json(arguments.json, results)  # after each part, so that a later failure loses nothing


if __name__ == "__main__":
    with torch.inference_mode():
        main()
