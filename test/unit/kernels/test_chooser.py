"""The choice between fused and separate kernels, in Triton's interpreter, with timers that say what is to win."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch

from baton.errors import StartupError
from baton.layers import tuning
from baton.layers.chain import MANY_TOKENS, Chain, Separate
from baton.layers.linear import Fp8Linear
from baton.layers.tuning import timer as timer_module
from baton.layers.tuning.lock import device_lock
from baton.layers.tuning.trials import Shape
from support.covering import CACHE_KINDS, covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.stages import require
from support.variants import as_fp8
from unit.kernels.moe_cases import scaled_mm, uneven_fp8

SHAPE = Shape(8, 64, has_bias=True, norm_dtype=torch.float32, activation="silu")
CPU = torch.device("cpu")


def fused_wins(trial):
    return 2 if trial.way is Separate.PLAIN else 1


def fused_loses(trial):
    return 1 if trial.way is Separate.PLAIN else 2


def never(trial):
    pytest.fail("nothing should be timed")  # no Exception, which the chooser would survive


@pytest.fixture
def chooser(monkeypatch, tmp_path):
    require("triton")
    from baton.layers.tuning.chooser import Chooser

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "records"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def make(timer, name="H100", budget_seconds=1000):
        return Chooser(CPU, torch.float32, name, timer, budget_seconds)

    return make


@pytest.fixture
def wrap_project(monkeypatch):
    """Kernels that are loaded afterwards pass each result of the fused one, and its arguments, through a function."""
    require("triton")
    from baton_kernel.project import fused

    project = fused.project
    return lambda after: monkeypatch.setattr(fused, "project", lambda *given: after(project(*given), *given))


def test_the_fastest_way_is_chosen_for_each_number_of_tokens(chooser):
    def timer(trial):
        if trial.way is Separate.PLAIN:
            return 0 if len(trial.x) in (4, 32) else 1
        return 1 / trial.way.rows

    tiles = chooser(timer).ways(SHAPE)
    assert {tokens: tile.rows for tokens, tile in tiles.items()} == {1: 8} | dict.fromkeys(range(5, 17), 32)


def test_a_warm_start_measures_only_what_is_new(chooser):
    tiles = chooser(fused_wins).ways(SHAPE)
    assert set(tiles) == set(range(1, 33))
    assert chooser(never).ways(SHAPE) == tiles
    assert chooser(fused_loses, "H200").ways(SHAPE) == chooser(never, "H200").ways(SHAPE) == {}
    assert chooser(fused_loses).ways(replace(SHAPE, activation=None)) == {}


@pytest.mark.parametrize("damage", ["", "9", "-1"])
def test_a_damaged_record_is_measured_again(chooser, tmp_path, damage):
    chooser(fused_loses).ways(SHAPE)
    for record in tmp_path.rglob("*.choice"):
        record.write_text(damage)
    assert len(chooser(fused_wins).ways(SHAPE)) == 32


def test_what_the_budget_leaves_out_is_measured_at_the_next_start(chooser):
    assert set(chooser(fused_wins, budget_seconds=1e-9).ways(SHAPE)) == {1}
    assert set(chooser(fused_wins, budget_seconds=1e-9).ways(SHAPE)) == {1, 2, 3, 4}


def test_a_start_says_how_many_shapes_it_leaves(chooser, caplog):
    caplog.set_level("INFO", "baton")
    chooser(fused_loses).ways(SHAPE)
    late = chooser(never, budget_seconds=0)
    for rows in (SHAPE.rows, 16, 32, 16):
        late.ways(replace(SHAPE, rows=rows))
    assert [line.split()[-1] for line in caplog.messages if tuning.OUT_OF_TIME in line] == ["1", "2"]


def test_the_budget_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("BATON_TUNING_SECONDS", "120")
    assert tuning._budget_seconds() == 120
    monkeypatch.setenv("BATON_TUNING_SECONDS", "long")
    with pytest.raises(StartupError, match="whole number"):
        tuning._budget_seconds()


def test_a_narrow_win_is_taken_for_noise(chooser):
    def timer(trial):
        return 1 if trial.way is Separate.PLAIN else 0.96 if len(trial.x) == 1 else 0.98

    assert set(chooser(timer).ways(SHAPE)) == {1}


def test_workers_on_one_device_time_in_turns_and_never_wait_for_good(chooser):
    def timer(trial):
        with device_lock(CPU, 0) as is_free:
            assert not is_free
        return fused_wins(trial)

    with device_lock(CPU, 0):
        assert chooser(never, budget_seconds=0.05).ways(SHAPE) == {}
        assert not chooser(never, budget_seconds=0.05).overlap_wins()
    assert len(chooser(timer).ways(SHAPE)) == 32


def test_what_the_lock_s_holder_measured_is_not_measured_again(chooser, monkeypatch):
    @contextmanager
    def after_another_worker(device, wait_seconds):
        monkeypatch.setattr("baton.layers.tuning.chooser.device_lock", device_lock)
        chooser(fused_wins).ways(SHAPE)
        yield True

    monkeypatch.setattr("baton.layers.tuning.chooser.device_lock", after_another_worker)
    assert len(chooser(never).ways(SHAPE)) == 32


def test_a_lock_that_cannot_be_made_does_not_stop_the_timing(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with device_lock(CPU, 0) as may_time:
        assert may_time and "without a lock" in caplog.text


def test_a_way_or_a_probe_that_fails_is_reported_at_every_start(chooser, monkeypatch, caplog):
    from baton_kernel.overlap import overlap_options

    def timer(trial):
        if overlap_options()["OVERLAP"] or getattr(trial, "way", Separate.PLAIN) is not Separate.PLAIN:
            raise KeyError("a compiler's fault")
        return 1

    monkeypatch.setattr("baton.layers.tuning.chooser._RELAY_SHAPE", (8, 8))
    monkeypatch.setattr("baton.layers.tuning.chooser._TIMED_TOKENS", (1,))
    for _ in range(2):
        assert (chooser(timer).overlap_wins(), chooser(timer).ways(SHAPE)) == (False, {})
    assert [(record.levelname, record.exc_info[0]) for record in caplog.records] == [("ERROR", KeyError)] * 4


def test_a_launch_that_fails_ends_the_capture(monkeypatch):
    monkeypatch.setattr(timer_module, "torch", stand_in := MagicMock())
    with pytest.raises(KeyError):
        timer_module.GraphTimer(CPU)(Mock(side_effect=[None, KeyError()]))
    stand_in.cuda.CUDAGraph().capture_end.assert_called_once()


def test_a_tile_that_does_not_fit_the_device_loses(chooser):
    def timer(trial):
        if trial.way is not Separate.PLAIN and trial.way.tokens > 1:
            raise require("triton").OutOfResources(2, 1, "shared memory")
        return fused_wins(trial)

    assert set(chooser(timer).ways(SHAPE)) == {1}


def test_cublas_takes_fp8_products_only_where_it_can_run(chooser, monkeypatch):
    def timer(trial):
        if trial.way is Separate.CUBLAS_FP8:
            replace(trial, chains=trial.chains[:1])()
        return fused_wins(trial)

    monkeypatch.setattr("baton.layers.tuning.chooser._TIMED_TOKENS", (17,))
    shape = Shape(16, 512, fp8_block=(128, 128))
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=NotImplementedError("needs CUDA 12.9")))
    assert chooser(timer, "A100").ways(shape) == {}
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert chooser(timer).ways(shape)[17] is Separate.CUBLAS_FP8
    for unsuited in ({"depth": 640}, {"rows": 24}, {"fp8_block": (64, 128)}):
        assert chooser(never).ways(replace(shape, **unsuited)) == {}


def test_any_number_of_tokens_above_the_largest_timed_runs_as_that_does():
    kernels = Mock()
    chain = Chain(kernels, None, Fp8Linear(uneven_fp8((16, 512), (128, 128)), None, kernels), None)
    chain.ways = {MANY_TOKENS: Separate.CUBLAS_FP8}
    assert chain(torch.empty(5000, 512))[0] is kernels.cublas_fp8_linear.return_value
    assert chain(torch.empty(5, 512))[0] is kernels.fp8_linear.return_value


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, stream: (out * 1.01, stream),
        lambda out, stream: (out * torch.nan, stream),
        lambda out, stream: (out, stream + 1e-3),
    ],
    ids=["result", "nan", "stream"],
)
def test_a_wrong_winner_is_reported_at_every_start_and_never_used(chooser, wrap_project, caplog, spoil):
    wrap_project(lambda result, *given: spoil(*result))
    for _ in range(2):
        caplog.clear()
        assert chooser(fused_wins).ways(SHAPE) == {}
        assert "gave a wrong result" in caplog.text


@pytest.mark.parametrize(("seconds", "error", "wins"), [(1, 0, True), (1.96, 0, False), (1, 1, False)])
def test_kernels_overlap_only_if_that_is_faster_and_changes_nothing(chooser, monkeypatch, caplog, seconds, error, wins):
    from baton_kernel.overlap import overlap_options

    def timer(relay):
        """The interpreter cannot overlap, so the result is made up too."""
        if not overlap_options()["OVERLAP"]:
            relay()
            results.append(relay.result)
            return 2
        relay.result.copy_(results[0] + error)
        return seconds

    results = []
    monkeypatch.setattr("baton.layers.tuning.chooser._RELAY_SHAPE", (8, 8))
    assert chooser(timer).overlap_wins() == wins
    assert overlap_options() == {"OVERLAP": False}
    assert ("gave a wrong result" in caplog.text) == bool(error)
    assert chooser(timer if error else never).overlap_wins() == wins


@pytest.fixture
def serve(chooser, wrap_project, monkeypatch):
    """Checks a model against its oracle. Counts the fused launches by (one token, norm, activation)."""

    def run(model, twin, timer):
        def count(result, x, residual, norm, weight, bias, activation, tile):
            launches[tile.tokens == 1, norm is not None, activation is not None] += 1
            return result

        launches = Counter()
        wrap_project(count)
        monkeypatch.setattr("baton.layers.tuning.chooser._TIMED_TOKENS", (1, 4))
        monkeypatch.setattr("baton.models.decoder.chains.chooser_for", Mock(return_value=chooser(timer)))
        monkeypatch.setattr("baton.layers.linear.Linear.pack", Mock())  # as on a GPU, weights stay plain
        engine = InlineEngine(model, attention_backend="triton", disable_cuda_graph=True, max_total_tokens=64)
        launches.clear()
        engine.check_greedy(oracle_for(twin), [random_prompt(3)], [2])
        return launches

    return run


@pytest.mark.stage("integration")
def test_a_dense_layer_of_one_token_is_four_fused_products(checkpoint, serve):
    launches, layers = serve(checkpoint("qwen2"), checkpoint("qwen2"), fused_wins), 2
    few = {(False, True, False): layers, (False, True, True): layers, (False, False, False): 2 * layers}
    # Both steps project one token to logits.
    assert launches == few | {(True, True, False): layers, (True, True, True): layers, (True, False, False): 6}


def test_a_model_whose_fused_products_lose_runs_none(checkpoint, serve):
    assert not serve(checkpoint("qwen2"), checkpoint("qwen2"), fused_loses)


@pytest.mark.parametrize("family", covering(CACHE_KINDS))
def test_other_kinds_of_layer_with_fused_products(checkpoint, serve, family):
    launches = serve(checkpoint(family), checkpoint(family), fused_wins)
    assert launches[True, True, False] and launches[False, True, False]


@pytest.mark.parametrize("family", covering(["qwen3"]))
def test_fp8_weights_with_fused_products(checkpoint, serve, tmp_path, family):
    launches = serve(*as_fp8(checkpoint(family), tmp_path), fused_wins)
    assert launches[True, True, True] and launches[False, True, True]
