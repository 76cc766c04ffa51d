import os
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from baton.errors import StartupError
from baton.layers.attention import prebuilt, select
from baton.layers.attention.base import AttentionShape, LatentShape
from unit.attention.dense import FP8

CUDA = torch.device("cuda")
FULL = AttentionShape(32, 8, 128, torch.bfloat16, torch.bfloat16, 0.1)
WINDOW = replace(FULL, window=1024)
LATENT = replace(FULL, kv_heads=1, head_dim=192, latent=LatentShape(512, 128, 64, 128))
FA2 = (
    "batch_prefill_with_kv_cache_dtype_q_bf16_dtype_kv_bf16_dtype_o_bf16_dtype_idx_i32_head_dim_qk_128_"
    "head_dim_vo_128_posenc_0_use_swa_False_use_logits_cap_False_f16qk_False"
)


@pytest.fixture
def packages(monkeypatch):
    """Those of a host with an H100."""
    installed = {"triton", "flashinfer", "flashinfer_jit_cache"}
    monkeypatch.setattr(select, "find_spec", lambda package: package if package in installed else None)
    monkeypatch.setattr(prebuilt, "find_spec", lambda package: Mock(origin=None) if package in installed else None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    return installed


@pytest.mark.parametrize(
    ("shapes", "by_default", "for_fa3"),
    [
        ([FULL], "fa3", "fa3"),
        ([WINDOW, FULL], "fa3", "fa3"),
        ([WINDOW], "triton", "triton"),
        ([LATENT], "triton", "triton"),
        ([replace(FULL, cache_dtype=FP8)], "flashinfer", "triton"),
        ([replace(FULL, head_dim=80)], "triton", "triton"),
        ([replace(FULL, dtype=torch.float32, cache_dtype=torch.float32)], "triton", "triton"),
    ],
)
def test_the_name_is_that_of_what_will_run(packages, shapes, by_default, for_fa3):
    assert select.choose_attention(None, CUDA, shapes) == by_default
    assert select.choose_attention("fa3", CUDA, shapes) == for_fa3


@pytest.fixture
def build(packages, monkeypatch, tmp_path):
    """FlashInfer is installed with nvcc and no kernels. This leaves in its cache what a build would."""

    def leave(name, architectures="90a", install="site"):
        (folder := tmp_path / ".cache/flashinfer/0.6.18" / architectures / "cached_ops" / name).mkdir(parents=True)
        (folder / "build.ninja").write_text(f"    -isystem {tmp_path / install}/flashinfer/data/include $\n")
        (folder / f"{name}.so").touch()
        return folder / f"{name}.so"

    (origin := tmp_path / "site/flashinfer/__init__.py").parent.mkdir(parents=True)
    origin.touch()
    packages.remove("flashinfer_jit_cache")
    monkeypatch.setattr(prebuilt, "find_spec", {"flashinfer": Mock(origin=str(origin))}.get)
    monkeypatch.setattr(prebuilt, "version", lambda name: "0.6.18")
    monkeypatch.setattr("shutil.which", lambda tool, path: tool)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.delenv("FLASHINFER_CUDA_ARCH_LIST", raising=False)
    return leave


def test_the_default_never_waits_for_nvcc(build):
    assert [select.choose_attention(name, CUDA, [FULL]) for name in (None, "fa3")] == ["triton", "fa3"]
    for built, default in ((FA2, "flashinfer"), (f"{FA2}_sm90", "fa3")):
        build(built)
        assert select.choose_attention(None, CUDA, [FULL]) == default
    assert select.choose_attention(None, CUDA, [replace(FULL, head_dim=64)]) == "triton"


@pytest.mark.parametrize(
    "stale",
    [
        lambda build: build(FA2, architectures="80"),
        lambda build: build(FA2, install="another"),
        lambda build: os.utime(build(FA2), (0, 0)),
    ],
    ids=["another GPU", "another install", "installed again since"],
)
def test_a_library_that_would_be_built_again_does_not_count(build, stale):
    stale(build)
    assert select.choose_attention(None, CUDA, [FULL]) == "triton"


def test_listed_architectures_replace_those_of_the_host(build, monkeypatch):
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "12.0 9.0a 8.0 10.0")
    build(FA2, architectures="80_90a_100a_120f")
    assert select.choose_attention(None, CUDA, [FULL]) == "flashinfer"


def test_flashinfer_is_needed_only_if_it_would_run(packages):
    packages.remove("flashinfer")
    assert select.choose_attention("fa3", CUDA, [LATENT]) == "triton"
    with pytest.raises(StartupError, match="fa3 needs the flashinfer package"):
        select.choose_attention("fa3", CUDA, [WINDOW, FULL])
