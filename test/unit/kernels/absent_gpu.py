"""Compiles the fused kernels for a GPU that is not there, and describes their code."""

import re
from contextlib import contextmanager
from functools import cache

from benchmark.common.absent_gpu import AbsentGpu, resources
from support.gpus import pretending


@contextmanager
def absent_gpu(target, merges_sizes=False):
    with pretending(target) as limits, (gpu := AbsentGpu(limits, merges_sizes)).installed():
        yield gpu


@cache
def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:(?:ld|st)\.global|cp\.async|wgmma|mma)\.[\w.]+", ptx))),
        "shuffles": ptx.count("shfl.sync"),
        "starts_early": kernel.metadata.launch_pdl,
        "order": re.findall(r"\b(?:griddepcontrol|prefetch|(?:ld|st|atom)\.global|cp\.async|bra|ret)\b[\w.:]*", ptx),
        **resources(kernel),
    }
