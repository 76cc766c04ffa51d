"""`--load-format dummy`."""

import math
import shutil
import subprocess
import sys

import pytest
import torch

from baton.models.loader.weights import fill_dummy
from baton.models.parameters import SlotPart, WeightSlot
from support.audit import assert_holds_fp8_weights
from support.checkpoints import FAMILIES, WRAPPERS
from support.covering import CACHE_KINDS, INTEGRATION, covering
from support.inline import InlineEngine
from support.stages import require
from support.variants import as_fp8, edit_json


def config_alone(model, folder):
    shutil.copy(model / "config.json", folder)
    return folder


def dummy_logprobs(folder, **flags):
    engine = InlineEngine(folder, load_format="dummy", **flags)
    return engine.sample([1, 2, 3], max_new_tokens=3, temperature=0, top_logprobs=0).values


def assert_sane(logprobs):
    """They are finite, and the likeliest token stands out, as it would not among equal logits."""
    assert all(0.1 - math.log(288) < value < 0 for value in logprobs), logprobs


@pytest.mark.parametrize("family", covering(FAMILIES + WRAPPERS, quick=CACHE_KINDS))
def test_they_need_only_the_config(checkpoint, tmp_path, family):
    folder = config_alone(checkpoint(family), tmp_path)
    plain, again, quantized = dummy_logprobs(folder), dummy_logprobs(folder), dummy_logprobs(folder, quantization="fp8")
    assert plain == again
    assert_sane(plain + quantized)


@pytest.mark.parametrize("family", covering(("qwen3", "deepseek_v3", "qwen3_next")))
def test_an_fp8_config_gives_fp8_weights(checkpoint, tmp_path, family):
    require("triton")
    quantized, _ = as_fp8(checkpoint(family), tmp_path)
    with assert_holds_fp8_weights(quantized):
        engine = InlineEngine(config_alone(quantized, tmp_path), load_format="dummy", attention_backend="triton")
    assert_sane(engine.sample([1, 2, 3], max_new_tokens=2, temperature=0, top_logprobs=0).values)
    assert_sane(dummy_logprobs(tmp_path))


@pytest.mark.parametrize("family", covering(("qwen2", *CACHE_KINDS), quick=["qwen2"]))
def test_they_keep_a_deep_half_precision_model_finite(checkpoint, tmp_path, family):
    edit_json(config_alone(checkpoint(family), tmp_path) / "config.json", num_hidden_layers=32, layer_types=None)
    assert_sane(dummy_logprobs(tmp_path, dtype="float16"))


@INTEGRATION
def test_they_are_the_same_in_another_process(checkpoint, pytestconfig):
    code = "import sys, pathlib, unit.checkpoint.test_dummy as t; print(t.dummy_logprobs(pathlib.Path(sys.argv[1])))"
    command = [sys.executable, "-c", code, checkpoint()]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath / "test", text=True)
    assert output.strip() == str(dummy_logprobs(checkpoint()))


def test_they_fill_large_views_with_distinct_rows():
    fused, experts = torch.full((3000, 1024), torch.nan), torch.full((2, 1100, 1024), torch.nan)
    views = {"left": fused[:, :512], "right": fused[:, 512:], "experts": experts}
    fill_dummy(
        {name: WeightSlot(view.shape, [SlotPart(view, range(len(view)))]) for name, view in views.items()}, fused.device
    )
    rows = torch.cat((fused[:, :4], fused[:, 512:516]))
    assert len(rows.unique(dim=0)) > 0.99 * len(rows)
    assert 0.015 < fused.std() < 0.025
    assert 0.015 < experts.std() < 0.025
