"""Splits a product of cases between the stages."""

import itertools

import pytest

INTEGRATION = pytest.mark.stage("integration")
# A family for each thing that a cache can hold besides every token's keys and values.
CACHE_KINDS = ("gemma3", "deepseek_v3", "qwen3_5")
SPARSE_KINDS = ("glm_moe_dsa", "deepseek_v4")  # index keys, and compressed keys


def covering(*axes, quick=()):
    """Every combination of the axes, as parameters. Those in `quick` run in `cpu`, and the rest in `integration`."""
    cases = list(itertools.product(*axes))
    quick = {case if isinstance(case, tuple) else (case,) for case in quick}
    assert quick <= set(cases), f"{quick - set(cases)} are not among the cases"
    return [pytest.param(*case, marks=() if case in quick else INTEGRATION) for case in cases]
