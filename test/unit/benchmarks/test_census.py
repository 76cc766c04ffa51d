"""The census holds Baton to its budget, and counts rightly. It runs in a process that does not interpret kernels."""

import json
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

from baton.models.config import read_config
from benchmark import ROOT
from benchmark.census.budget import SPILLS
from benchmark.census.shapes import SHAPES
from benchmark.common.floors import ModelSizes
from support.published import DEEPSEEK_V3_1, QWEN3_NEXT_80B
from support.published_recent import DEEPSEEK_V4_FLASH, GLM_5_2_NVFP4
from support.stages import require
from unit.kernels.compiling import environment

require("triton")


def run_census(folder, *flags, fault=None, cut=("--layers", "4")):
    program = [Path(__file__).with_name("planted_census.py"), fault] if fault else ["-m", "benchmark.census"]
    command = [sys.executable, *program, *cut, "--json", folder / "census.json", *flags]
    paths = {"PYTHONPATH": f"{environment()['PYTHONPATH']}:{ROOT}"}
    status = subprocess.run(command, cwd=ROOT, env=environment() | paths).returncode
    results = json.loads((folder / "census.json").read_text())
    assert status == any(row["in_budget"] is False for row in results["budget"])
    return results


def config_of(folder, keys, cut=(("num_hidden_layers", 4),)):
    (folder / "config.json").write_text(json.dumps(keys | dict(cut)))
    return read_config(folder)


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    return run_census(tmp_path_factory.mktemp("census"), "--no-compile", "--trace")


def record_of(census, shape, step):
    (record,) = [each for each in census["steps"] if (each["shape"], each["step"]) == (shape, step)]
    return record


def test_launches_and_grids_are_within_the_budget(census):
    assert [row for row in census["budget"] if not row["in_budget"] and row["count"] != SPILLS.name] == []


@pytest.mark.stage("integration")
@pytest.mark.timeout(1200)
def test_spills_are_within_the_budget(tmp_path):
    assert [row for row in run_census(tmp_path)["budget"] if not row["in_budget"]] == []


@pytest.mark.stage("integration")
def test_a_whole_model_leaves_memory_for_the_graph_of_the_longest_prompt(tmp_path):
    flags = "--no-compile", "--steps=prompt-8192", "--shapes", "llama-3.1-8b", "deepseek-tp8"
    budget = run_census(tmp_path, *flags, cut=())["budget"]
    assert [row["in_budget"] for row in budget if row["value"] is not None] == [True, True]


@pytest.mark.stage("integration")
@pytest.mark.parametrize(
    ("fault", "flags", "count"),
    [
        ("copy", "--no-compile --shapes qwen3-0.6b --steps decode-32", "Launches of a layer"),
        ("eager", "--no-compile --shapes qwen3-0.6b --steps prompt-512", "Launches of a layer by the host"),
        ("unlimited", "--no-compile --shapes glm-5.2-nvfp4-tp8 --steps long-stream", "Keys that a token attends to"),
        ("widen", "--no-compile --shapes llama-3.1-8b-nvfp4 --steps decode-1", "Reads of a 4-bit weight"),
        ("spill", "--shapes qwen3-0.6b --steps decode-1", SPILLS.name),
    ],
)
def test_a_planted_fault_breaks_the_budget(tmp_path, fault, flags, count):
    budget = run_census(tmp_path, *flags.split(), fault=fault)["budget"]
    assert [row["count"] for row in budget if row["in_budget"] is False] == [count]


@pytest.mark.stage("integration")
def test_planted_work_on_the_whole_buffer_is_found(tmp_path):
    results = run_census(tmp_path, "--no-compile", "--shapes=deepseek-deepep", "--steps=decode-1", fault="buffer")
    found = [(each["launch"], each["size"]) for each in results["steps"][0]["grows_with_buffer"]]
    assert found[:3] == [("zeros", "256"), ("__main__.fill", "1"), ("__main__.fill", "256")]
    assert ("__main__.fill", "2") not in found
    assert [row["in_budget"] for row in results["budget"] if "buffer" in row["count"]] == [False]


def test_the_host_launches_only_attention_between_the_pieces_of_a_graph(census):
    record = record_of(census, "llama-3.1-8b", "prompt-512")
    by_host = [each["launch"] for each in record["trace"] if each["by"] == "host" and each["layer"] is not None]
    assert by_host == ["prefill_attention._attend_tile", "replay"] * 4
    assert [layer["by_host"] for layer in record["layers"].values()] == [2]


def test_each_layer_of_a_tensor_parallel_rank_has_two_collectives(census):
    trace = record_of(census, "deepseek-tp8", "decode-32")["trace"]
    collectives = [(each["layer"], each["size"]) for each in trace if each["kind"] == "collective"]
    assert collectives[1:-1] == [(layer, "32x7168") for layer in range(4) for _ in range(2)]


def test_a_dense_floor_is_the_weights_and_the_cache(census, tmp_path):
    sizes = ModelSizes(config_of(tmp_path, SHAPES["llama-3.1-8b"].keys), "bfloat16")
    expected = 2 * (sizes.layer_parameters + sizes.head_parameters) + 32 * 1025 * sizes.token_bytes
    assert record_of(census, "llama-3.1-8b", "decode-32")["floor_bytes"] == pytest.approx(expected, rel=1e-4)


def test_one_token_reads_only_the_experts_that_it_chooses(census):
    one, all_of_them = (record_of(census, "deepseek-tp8", step)["floor_bytes"] for step in ("decode-1", "prompt-1024"))
    assert all_of_them - one == pytest.approx((256 - 8) * 3 * 7168 * 2048 / 8, rel=1e-2)


def test_only_the_indexers_read_more_of_a_longer_context(census):
    """Three of the four layers have an indexer, with keys of 128 elements. A latent has 576."""
    short, long = (record_of(census, "glm-5.2-nvfp4-tp8", step) for step in ("decode-1", "long-stream"))
    assert (short["attended_keys"], long["attended_keys"]) == (1025, 2048)
    assert long["floor_bytes"] - short["floor_bytes"] == 2 * (3 * 128 * (32_768 - 1024) + 4 * 576 * (2048 - 1024))


def test_4_bit_weights_move_as_they_are_stored(census, tmp_path):
    """NVFP4 has 4.5 bits for each element. The head stays in 16."""
    sizes = ModelSizes(config_of(tmp_path, SHAPES["llama-3.1-8b"].keys), "bfloat16")
    expected = 4.5 / 8 * sizes.layer_parameters + 2 * sizes.head_parameters + 1025 * sizes.token_bytes
    assert record_of(census, "llama-3.1-8b-nvfp4", "decode-1")["moved_bytes"] == pytest.approx(expected, rel=0.01)


def test_one_stream_moves_little_more_than_its_floor(census):
    """It would not if a look-up were taken to read its whole table, or a kernel the whole of a pool or a buffer."""
    for shape in SHAPES:
        record = record_of(census, shape, "decode-1")
        assert 1 < record["moved_bytes"] / record["floor_bytes"] < 1.2, shape


@pytest.mark.parametrize(
    ("shape", "published"),
    [
        ("qwen3-next-tp4", QWEN3_NEXT_80B),
        ("deepseek-tp8", DEEPSEEK_V3_1),
        ("glm-5.2-nvfp4-tp8", GLM_5_2_NVFP4),
        ("deepseek-v4-flash-tp4", DEEPSEEK_V4_FLASH),
    ],
)
def test_a_shape_has_the_published_sizes(tmp_path, shape, published):
    ours, theirs = config_of(tmp_path, SHAPES[shape].keys, cut={}), config_of(tmp_path, published, cut={})
    sizes = attrgetter("vocab_size", "hidden_size", "num_heads", "head_dim", "mixer_configs", "moe", "hyper")
    assert sizes(ours) == sizes(theirs) and (ours.mla or ours.num_kv_heads == theirs.num_kv_heads)


def test_only_the_innermost_loop_with_a_gemm_is_hot():
    from benchmark.census.machine_code import hot_loop_spill_bytes

    def sass(*lines):
        return "\n".join(line if line.endswith(":") else f"   /*00f0*/   {line} ;" for line in lines)

    plain = ".L_x_1:", "LDL.128 R4, [R1]", "@P0 BRA `(.L_x_1)"
    gemm = ".L_x_2:", "@!P1 LDL.LU.64 R4, [R1+0x10]", "HGMMA.64x64x16.F32 R24", "STL [R1], R4", "@P0 BRA `(.L_x_2)"
    nested = "STL [R1], R4", ".L_x_0:", "BRA `(.L_x_3)", *plain, *gemm, ".L_x_3:", "LDL R4, [R1]", "BRA `(.L_x_0)"
    assert [hot_loop_spill_bytes(sass(*code)) for code in (nested, plain, nested[:1])] == [12, 16, 0]
