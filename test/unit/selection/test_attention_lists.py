"""Which attention back ends a GPU tries, and in what order."""

import os
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest
import torch

from baton.layers.attention import backends
from baton.layers.attention.base import AttentionShape, MlaShape
from baton.parallel.groups import GroupCoordinator
from baton.selection.attention import AttentionOperations
from baton.selection.selector import Selector
from baton.utils.errors import StartupError
from unit.attention.dense import FP8

FULL = AttentionShape(32, 8, 128, torch.bfloat16, torch.bfloat16, 0.1)
WINDOW = replace(FULL, window=1024)
MLA = replace(FULL, kv_heads=1, head_dim=192, mla=MlaShape(512, 128, 64, 128))


@pytest.fixture
def packages(monkeypatch):
    installed = {"triton": "3.6", "flashinfer": "0.7.8", "flashinfer_jit_cache": "0.7.8+cu130"}

    def version(distribution):
        if (name := distribution.removesuffix("-python").replace("-", "_")) not in installed:
            raise PackageNotFoundError(distribution)
        return installed[name]

    monkeypatch.setattr(backends, "version", version)
    monkeypatch.setattr(backends, "find_spec", lambda name: SimpleNamespace(origin=None) if name in installed else None)
    monkeypatch.setattr("shutil.which", lambda tool, path: tool)
    return installed


def attention(named=None, layers=(FULL,), target="sm_90", ranks=None):
    limits, is_cuda = SimpleNamespace(target=target), target.startswith("sm")
    gpu = SimpleNamespace(is_gpu=True, has_cuda_libraries=is_cuda, limits=limits, description=target, device=None)
    return AttentionOperations(Selector(gpu, ranks or GroupCoordinator(), 0), named, layers, "any", has_triton=True)


def lists(operations):
    return {each.name: " ".join(i.name for i in each.implementations) for each in operations.operations}


@pytest.mark.parametrize(
    ("layers", "by_default", "for_fa3"),
    [
        ([FULL], "fa3", "fa3"),
        ([WINDOW, FULL], "fa3", "fa3"),
        ([WINDOW], "triton", "triton"),
        ([MLA], "triton", "triton"),
        ([replace(FULL, cache_dtype=FP8)], "flashinfer", "flashinfer"),
        ([replace(FULL, head_dim=80)], "triton", "triton"),
        ([replace(FULL, dtype=torch.float32, cache_dtype=torch.float32)], "triton", "triton"),
    ],
)
def test_the_name_is_that_of_what_will_run(packages, layers, by_default, for_fa3):
    assert [attention(named, layers).name for named in (None, "fa3")] == [by_default, for_fa3]


def test_a_vendors_kernel_comes_first_and_the_reference_last(packages):
    found = lists(attention())
    assert found.pop("prefill_attention") == "fa3 flashinfer triton torch_native"
    assert found.pop("decode_attention") == "flashinfer triton torch_native"
    assert set(found.values()) == {"triton torch_native"}


@pytest.mark.parametrize(("target", "first"), [("sm_80", "flashinfer"), ("sm_100", "flashinfer"), ("gfx942", "triton")])
def test_other_gpus(packages, target, first):
    assert attention(target=target).name == first
    with pytest.raises(StartupError, match=r"fa3 needs a (Hopper GPU|CUDA device)"):
        attention("fa3", target=target)


def test_a_name_binds_only_the_layers_that_it_has_kernels_for(packages):
    named = {each.name: each.implementations[0].name for each in attention("fa3").operations if each.flag}
    assert named == {"prefill_attention": "fa3", "decode_attention": "flashinfer"}
    assert set(lists(attention("torch_native")).values()) == {"torch_native"}


def test_the_default_takes_flashinfer_only_while_what_it_built_is_there(packages, monkeypatch, tmp_path):
    del packages["flashinfer_jit_cache"]
    (library := tmp_path / "kernels.so").touch()
    monkeypatch.setattr(backends, "flashinfer_libraries", lambda: [str(library)])
    assert attention().name == "triton"
    for built in ("flashinfer", "fa3"):
        with attention(built).on_trial():
            assert "FLASHINFER_DISABLE_JIT" not in os.environ
        assert attention().name == built
    assert attention(layers=[replace(FULL, head_dim=64)]).name == attention(target="sm_80").name == "triton"
    library.unlink()
    assert attention().name == "triton"


def test_the_default_builds_nothing_that_the_prebuilt_package_lacks(packages):
    with attention().on_trial():
        assert os.environ["FLASHINFER_DISABLE_JIT"]
    assert "FLASHINFER_DISABLE_JIT" not in os.environ


@pytest.mark.parametrize("version", ["0.6.18+cu130", "0.7.8.post1+cu130", "0.7.80"])
def test_prebuilt_kernels_of_another_version_count_as_none(packages, version):
    packages["flashinfer_jit_cache"] = version
    assert attention().name == "triton"


def test_no_rank_takes_flashinfer_if_one_lacks_it(packages):
    assert attention(ranks=SimpleNamespace(all_reduce_min=lambda number, device: 0)).name == "triton"


def test_flashinfer_is_needed_only_if_it_would_run(packages):
    del packages["flashinfer"]
    assert attention("fa3", [MLA]).name == "triton"
    with pytest.raises(StartupError, match="fa3 needs the flashinfer package"):
        attention("fa3", [WINDOW, FULL])
