"""Which attention back ends a GPU tries, and in what order."""

import os
from dataclasses import replace
from functools import partial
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
    installed["sglang_kernel"] = torch.__version__.partition("+")[0]  # here, the torch that it was built for

    def version(distribution):
        if (name := distribution.removesuffix("-python").replace("-", "_")) not in installed:
            raise PackageNotFoundError(distribution)
        return installed[name]

    monkeypatch.setattr(backends, "version", version)
    monkeypatch.setattr("baton_kernel.sglang_kernel.requires", lambda distribution: [f"torch=={version(distribution)}"])
    monkeypatch.setattr(backends, "find_spec", lambda name: SimpleNamespace(origin=None) if name in installed else None)
    monkeypatch.setattr("shutil.which", lambda tool, path: tool)
    return installed


def attention(named=None, layers=(FULL,), target="sm_90", ranks=None):
    limits, is_cuda = SimpleNamespace(target=target), target.startswith("sm")
    gpu = SimpleNamespace(is_gpu=True, has_cuda_libraries=is_cuda, limits=limits, description=target, device=None)
    return AttentionOperations(Selector(gpu, ranks or GroupCoordinator(), 0), named, layers, "any", own_kind="triton")


def lists(operations):
    return {each.name: " ".join(i.name for i in each.implementations) for each in operations.operations}


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        ([FULL], "fa3"),
        ([WINDOW, FULL], "fa3"),
        ([WINDOW], "fa3"),
        ([MLA], "fa3"),
        ([replace(MLA, cache_dtype=FP8)], "fa3"),
        ([replace(FULL, head_dim=80)], "fa3"),
        ([replace(MLA, mla=MlaShape(256, 64, 32, 64))], "triton"),
        ([replace(FULL, cache_dtype=FP8)], "triton"),
        ([replace(FULL, head_dim=100)], "triton"),
        ([replace(FULL, head_dim=512)], "triton"),
        ([replace(FULL, dtype=torch.float32, cache_dtype=torch.float32)], "triton"),
    ],
)
def test_the_name_is_that_of_what_will_run(packages, layers, name):
    assert [attention(named, layers).name for named in (None, "fa3")] == [name, name]


def test_a_vendors_kernel_comes_first_and_the_reference_last(packages):
    found = lists(attention())
    assert found.pop("prefill_attention") == found.pop("window_prefill_attention") == "fa3 triton torch_native"
    assert set(found.values()) == {"triton torch_native"}


@pytest.mark.parametrize(
    ("heads", "cache_dtype", "first"),
    [(128, torch.bfloat16, "fa3"), (64, torch.bfloat16, "fa3"), (32, torch.bfloat16, "triton"), (128, FP8, "triton")],
)
def test_by_default_fa3_decodes_only_wide_mla(packages, heads, cache_dtype, first):
    found = lists(attention(layers=[replace(MLA, heads=heads, cache_dtype=cache_dtype)]))
    assert found["mla_decode_attention"].split()[0] == first


def test_hopper_takes_flashinfer_only_if_it_is_named(packages):
    del packages["sglang_kernel"]
    assert [attention(named).name for named in (None, "flashinfer")] == ["triton", "flashinfer"]


def test_fa3_for_another_torch_counts_as_none(packages):
    packages["sglang_kernel"] = "2.9.1"
    assert attention().name == "triton"
    with pytest.raises(StartupError, match=r"fa3 needs a release of sglang-kernel for torch 2\."):
        attention("fa3")


@pytest.mark.parametrize(("target", "first"), [("sm_80", "flashinfer"), ("sm_100", "flashinfer"), ("gfx942", "triton")])
def test_other_gpus(packages, target, first):
    assert attention(target=target).name == first
    with pytest.raises(StartupError, match=r"fa3 needs a (Hopper GPU|CUDA device)"):
        attention("fa3", target=target)


def test_a_name_binds_only_the_layers_that_it_has_kernels_for(packages):
    def named(*arguments):
        return {each.name: each.implementations[0].name for each in attention(*arguments).operations if each.flag}

    full = ["prefill_attention", "decode_attention"]
    assert named("fa3") == dict.fromkeys([*full, *(f"window_{name}" for name in full)], "fa3")
    assert named("fa3", [MLA]) == dict.fromkeys([f"mla_{name}" for name in full], "fa3")
    assert named("fa3", [replace(MLA, cache_dtype=FP8)]) == {"mla_prefill_attention": "fa3"}
    assert named("flashinfer", [WINDOW, FULL]) == dict.fromkeys(full, "flashinfer")
    assert set(lists(attention("torch_native")).values()) == {"torch_native"}


def test_the_default_takes_flashinfer_only_while_what_it_built_is_there(packages, monkeypatch, tmp_path):
    del packages["flashinfer_jit_cache"]
    (library := tmp_path / "kernels.so").touch()
    monkeypatch.setattr(backends, "flashinfer_libraries", lambda: [str(library)])
    on_a100 = partial(attention, target="sm_80")
    assert on_a100().name == "triton"
    with on_a100("flashinfer").on_trial():
        assert "FLASHINFER_DISABLE_JIT" not in os.environ
    assert on_a100().name == "flashinfer"
    assert on_a100(layers=[replace(FULL, head_dim=64)]).name == attention(target="sm_100").name == "triton"
    library.unlink()
    assert on_a100().name == "triton"


@pytest.mark.parametrize("named", [None, "fa3"])
def test_unnamed_flashinfer_builds_nothing_that_the_prebuilt_package_lacks(packages, named):
    with attention(named).on_trial():
        assert os.environ["FLASHINFER_DISABLE_JIT"]
    assert "FLASHINFER_DISABLE_JIT" not in os.environ


@pytest.mark.parametrize("version", ["0.6.18+cu130", "0.7.8.post1+cu130", "0.7.80"])
def test_prebuilt_kernels_of_another_version_count_as_none(packages, version):
    packages["flashinfer_jit_cache"] = version
    assert attention(target="sm_80").name == "triton"


def test_no_rank_takes_a_library_if_one_lacks_it(packages):
    assert attention(ranks=SimpleNamespace(all_reduce_min=lambda number, device: 0)).name == "triton"


@pytest.mark.parametrize(("name", "package"), [("fa3", "sglang-kernel"), ("flashinfer", "flashinfer")])
def test_a_library_is_needed_only_if_it_would_run(packages, name, package):
    del packages[package.replace("-", "_")]
    assert attention(name, [replace(FULL, head_dim=100)]).name == "triton"
    with pytest.raises(StartupError, match=f"{name} needs the {package} package"):
        attention(name, [WINDOW, FULL])
