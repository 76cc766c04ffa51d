"""FlashInfer's delta rule for prefill: which calls it takes, and its values on a GPU or over stand-in kernels."""

import subprocess
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from support.gpus import GPUS, pretending
from support.stages import missing, require
from support.tools import Tool
from unit.kernels.cases import Target
from unit.kernels.compiling import ROOT, environment
from unit.kernels.delta_cases import QWEN3_NEXT, DeltaCase, Shape
from unit.kernels.test_delta_padding import LIVE, NO_BLOCKS, NO_ROW, check_padded_call

WIDE, AT_TP_4 = Shape(2, 4, 128, 128), Shape(4, 8, 128, 128)
HERE = Path(__file__).parent


@pytest.fixture
def adapter():
    return require("baton_kernel.delta_prefill.flashinfer")


def build_case(target, lengths, shape=AT_TP_4, **options):
    return DeltaCase(
        target, target.pick(WIDE, shape), target.pick(lengths, [2500 + lengths[0], *lengths[1:]]), **options
    )


def matches_the_reference(target):
    for case in (
        build_case(target, [37, 0, 2, 9]),
        build_case(target, [9], QWEN3_NEXT, index_dtype=torch.int32, state_dtype=torch.bfloat16),
    ):
        case.inputs[0][0] *= 1e-3  # Small enough for the norm's eps to matter.
        for actual, expected in zip(case.preview("flashinfer"), case.preview("reference"), strict=True):
            case.assert_close(actual, expected)


def leaves_padding_alone(target):
    case = build_case(target, [9, 3, 4])
    check_padded_call(case, lambda: case.run("flashinfer"), (LIVE, NO_ROW, NO_BLOCKS))


def keeps_a_nan_in_its_own_sequence(target):
    case = build_case(target, [9, 3, 3])
    expected, expected_states = case.preview("reference")
    first = case.lengths[0]
    case.inputs[0][first, -1], case.inputs[0][first + 3, case.shape.key_heads * 128] = torch.inf, torch.nan  # v, k
    out, states = case.preview("flashinfer")
    case.assert_close(out[:first], expected[:first])
    case.assert_close(states[0], expected_states[0])
    assert out[first + 2, -1].isnan().all() and out[-1, :2].isnan().all()


CHECKS = [matches_the_reference, leaves_padding_alone, keeps_a_nan_in_its_own_sequence]


@pytest.mark.stage("1-gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_gpu(adapter, monkeypatch, check, dtype):
    if not torch.cuda.is_available() or not adapter.suits(torch.device("cuda", 0)):
        missing("needs FlashInfer and a Hopper GPU")
    monkeypatch.setattr(adapter, "fused", None)
    check(Target("cuda", dtype))


@pytest.mark.stage("integration")
@pytest.mark.timeout(900)
def test_through_the_librarys_python_code(tmp_path):
    pins = HERE / "pins" / "flashinfer.txt"
    assert pins.read_text().split()[0] in (ROOT / "constraints.txt").read_text().split()
    command = [Tool(pins).python, "-m", "pytest", "-q", "--stage", "cpu", HERE / "flashinfer_delta.py"]
    env = environment() | {"FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "4 passed" in result.stdout, result.stdout[-20_000:] + result.stderr


@pytest.mark.parametrize(
    ("shape", "dtype", "lengths", "is_taken"),
    [
        (AT_TP_4, torch.bfloat16, [8192], True),
        (AT_TP_4, torch.float16, [2048, *[100] * 31], True),
        (QWEN3_NEXT, torch.bfloat16, [4096, 4096], True),
        (AT_TP_4, torch.bfloat16, [2047], False),
        (AT_TP_4, torch.bfloat16, [2048, *[2] * 32], False),
        (QWEN3_NEXT, torch.bfloat16, [2048] * 4, False),
        (AT_TP_4, torch.float32, [8192], False),
        (Shape(4, 8, 64, 128), torch.bfloat16, [8192], False),
        (Shape(4, 8, 128, 256), torch.bfloat16, [8192], False),
    ],
)
def test_the_library_takes_only_a_few_long_prompts(adapter, monkeypatch, shape, dtype, lengths, is_taken):
    for name in ("fused", "import_module", "_pack_tokens", "_copy_states"):
        monkeypatch.setattr(adapter, name, MagicMock())
    with torch.device("meta"), pretending("sm_90"):
        qkv, gates = (
            torch.empty(sum(lengths), shape.channels, dtype=dtype),
            torch.empty(sum(lengths), shape.value_heads),
        )
        rows, unread = torch.empty(len(lengths)), torch.empty(1, 1)
        adapter.delta_prefill(
            qkv, gates, gates, *[unread] * 5, rows, shape.key_heads, shape.key_dim, unread, max(lengths)
        )
    assert (adapter.import_module.called, adapter.fused.delta_prefill.called) == (is_taken, not is_taken)


def test_other_calls_get_the_right_values_without_the_library(adapter):
    case = DeltaCase(Target("cpu", torch.float32), Shape(1, 1, 16, 8), [5])
    for actual, expected in zip(case.preview("flashinfer"), case.preview("reference"), strict=True):
        case.assert_close(actual, expected)


@pytest.mark.parametrize("installed", [(), ("flashinfer",), ("flashinfer", "cutlass")])
@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "sm_100"])
def test_it_suits_only_a_hopper_that_has_the_library(adapter, monkeypatch, gpu, installed):
    monkeypatch.setattr(adapter, "find_spec", lambda name: name in installed or None)
    monkeypatch.setattr(adapter, "limits_of", lambda device: GPUS[gpu])
    assert adapter.suits(torch.device("cuda", 0)) == (gpu == "sm_90" and len(installed) == 2)
    assert not adapter.suits(torch.device("cpu"))
