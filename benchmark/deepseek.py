"""What one of DeepSeek-V3.1's eight tensor-parallel ranks computes in a decode step, on one GPU with dummy weights.

    python benchmark/deepseek.py [--parts step attention] [--json results.json]

step       a few layers of experts and the head in FP8, beside the time to read their bytes; no collective, no sampling
attention  the kernel of latent attention alone, beside FlashInfer's if that is installed
"""

import torch
from common.arguments import new_parser, parse_for_gpu
from common.output import Json, write_json
from deepseek_parts import attention, step
from deepseek_parts.plans import FULL, TINY
from timing import copy_bandwidth

PARTS = {"step": step.run, "attention": attention.run}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parse_for_gpu(parser)
    plan = TINY if arguments.tiny else FULL
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(plan.device)
    results: Json = {"device": plan.device.type, "copy_gb_per_s": bandwidth / 1e9}
    for part in arguments.parts:
        results[part] = PARTS[part](plan, bandwidth)
        if arguments.json:
            write_json(arguments.json, results)  # after each part, so that a later failure loses nothing


if __name__ == "__main__":
    with torch.inference_mode():
        main()
