"""Stages: each test is in exactly one, named by `@pytest.mark.stage(...)`, or `cpu` by default.

`sim-gpu` also runs the tests of `1-gpu`, on a simulated device.
"""

import functools
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

from support.old_interpreter import scalar_indices
from support.stages import REQUIRE_ALL, STAGES, gpus_of, select, shard


def pytest_addoption(parser):
    parser.addoption("--stage", choices=STAGES, default="cpu", help="run the tests of this stage")
    parser.addoption("--shard", type=shard, default=(1, 1), metavar="I/N", help="run only that part of its files")


def pytest_configure(config):
    stage = config.getoption("--stage")
    if gpus_of(stage) and not config.option.collectonly:
        insist_on_gpus(stage)
    # Subprocesses inherit both: Triton interprets its kernels, and every KV pool starts out full of NaN.
    if not gpus_of(stage):
        os.environ["TRITON_INTERPRET"] = "1"
        mend_old_interpreter()
    os.environ["BATON_POISON_KV_POOL"] = "1"
    # Transformers would take flash-linear-attention's kernels, which cannot run on the CPU, where the oracle does.
    sys.modules["fla"] = None
    # The models are tiny, and threads that spin for each other are very slow on a busy host.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.addinivalue_line("markers", "stage(name): the stage that runs this test")
    config.addinivalue_line(
        "markers", "quick: in the part of the integration or sim-gpu stage that .ci/run runs by default"
    )
    if stage == "sim-gpu":
        config.pluginmanager.import_plugin("simulated_gpu.plugin")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, building each variant once."""
    from support.checkpoints import build_checkpoint

    @functools.cache
    def build(family="llama", **options):
        return build_checkpoint(tmp_path_factory.mktemp(family), family, **options)

    return build


@pytest.fixture(scope="session")
def diffusion(tmp_path_factory):
    """Likewise for a diffusion model, with its oracle."""
    from support.diffusion import build_diffusion

    @functools.cache
    def build(family="sdar", block=4, **options):
        return build_diffusion(tmp_path_factory.mktemp(family), family, block, **options)

    return build


def mend_old_interpreter():
    if any(found.version.startswith("3.6.") for found in metadata.distributions(name="triton")):
        scalar_indices.install()
        folder = str(Path(scalar_indices.__file__).parent)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def insist_on_gpus(stage):
    """The stage must not pass on skips."""
    import torch

    if (found := torch.cuda.device_count()) < gpus_of(stage):
        raise pytest.UsageError(f"The {stage} stage cannot run: torch sees {found} GPUs.")
    os.environ[REQUIRE_ALL] = "1"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if (stage := item.get_closest_marker("stage")) and stage.kwargs.get("quick"):
            item.add_marker("quick")
    chosen = select(items, config.getoption("--stage"), *config.getoption("--shard"))
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen
