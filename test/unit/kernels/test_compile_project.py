"""Kernels launched with PDL keep the rules that make it safe, and the fused GEMMs stream their weights."""

from collections import Counter

import pytest

WAIT, ADMIT = "griddepcontrol.wait", "griddepcontrol.launch_dependents"
DEEP_TILE_BYTES = {8 * (tokens + 64) * 128 * 2 for tokens in (16, 32)}  # of eight stages, for a whole SM
TABLE_LOADS = {"ld.global.b64", "ld.global.b32"}  # lengths and rows; block ids. Queries and keys come in vectors
H100_SHARED_BYTES = 227 * 1024


@pytest.fixture
def with_pdl(usual):
    return {kernel["name"]: kernel for kernel in usual["pdl"][0]}


def before_the_wait(kernel):
    return Counter(kernel["order"][: kernel["order"].index(WAIT)])


def test_a_kernel_starts_early_exactly_if_it_waits(usual, with_pdl):
    assert all(kernel["starts_early"] for kernel in with_pdl.values())
    for name, (kernels, *_) in usual.items():
        assert all(kernel["starts_early"] == (WAIT in kernel["order"]) == (name == "pdl") for kernel in kernels)


def test_only_weights_and_the_steps_tables_are_touched_before_the_wait(with_pdl):
    early = {name: before_the_wait(kernel) for name, kernel in with_pdl.items()}
    assert early.pop("_project_few").keys() == {"prefetch.global.L2"}
    one = early.pop("_project_one")
    assert one.pop("ld.global.v4.b32") == 1  # the norm's
    assert one and all("evict_first" in load for load in one)
    assert early.pop("_attend_split").keys() - {"bra", "bra.uni"} == TABLE_LOADS | {"prefetch.global.L2"}
    assert len(early) == 4 and not any(early.values())


def test_the_next_kernel_is_admitted_only_after_the_wait(with_pdl):
    for kernel in with_pdl.values():
        assert [step for step in kernel["order"] if step in (WAIT, ADMIT)] == [WAIT, ADMIT]


def test_no_load_claims_that_its_memory_is_constant(with_pdl):
    """The assembler may move such a load above the wait."""
    assert not [step for kernel in with_pdl.values() for step in kernel["order"] if ".nc" in step]


@pytest.mark.stage("integration")
def test_every_tile_streams_its_weights_in_wide_loads(varied):
    for kernel in varied["tiles"]:
        programs = 1 if kernel["shared_bytes"] in DEEP_TILE_BYTES else 2
        assert not kernel["spilled_bytes"] and programs * (kernel["shared_bytes"] + 1024) <= H100_SHARED_BYTES
        assert not {"ld.global.b8", "ld.global.b16"} & set(kernel["instructions"])
        if kernel["name"] == "_project_few":
            assert "cp.async.cg.shared.global" in kernel["instructions"]
        if kernel["name"] == "_project_one":
            assert kernel["shared_bytes"] <= 256  # only the warps' sums
            assert all(load.endswith(("v4.b32", "v2.b32")) for load in kernel["order"] if "evict_first" in load)
