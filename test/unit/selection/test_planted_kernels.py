"""A wrong kernel or graph of each kind is found at start-up, and the replies are still transformers'."""

import shutil

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.executor.model_runner import DecodeGraphs
from baton.executor.piecewise_graphs import PiecewiseGraphs
from baton.executor.sampling_graphs import SamplingGraphs
from baton.selection.kernels import CONTRACTS
from baton.selection.selector import Selector
from baton.utils.errors import StartupError
from support import planted
from support.drafts import good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.planted import plant, wrong_result, wrong_write
from support.quantized import quantize
from support.stages import QUICK_INTEGRATION
from support.variants import as_fp8

pytestmark = QUICK_INTEGRATION

PROMPTS, NEW_TOKENS = [random_prompt(length) for length in (2, 13, 70)], [5, 4, 3]

FAULTS = [
    ("llama", "add_rms_norm", wrong_result),
    ("llama", "add_rms_norm", wrong_write(1)),
    ("llama", "add_rms_norm", planted.does_not_load),
    ("llama", "silu_and_mul", planted.does_not_launch),
    ("llama", "silu_and_mul", planted.wrong_from(tokens=41)),
    ("llama", "silu_and_mul", planted.wrong_in_one_row),
    ("llama", "rope_and_cache", wrong_result),
    ("llama", "rope_and_cache", wrong_write(7)),
    ("llama", "rope_and_cache", planted.stray_write),
    ("llama", "sample", planted.wrong_token),
    ("llama", "penalize", wrong_result),
    ("llama", "penalize", lambda kernel: lambda logits, *others: logits.clone()),
    ("llama", "softmax_statistics", wrong_result),
    ("llama", "copy_pieces", wrong_write(1)),
    ("gemma3", "gelu_and_mul", wrong_result),
    ("deepseek_v3", "latent_rope_and_cache", wrong_write(7)),
    ("deepseek_v3", "route", wrong_result),
    ("deepseek_v3", "run_experts", wrong_result),
    ("qwen3_next", "causal_conv", wrong_write(2)),
    ("qwen3_next", "causal_conv_runs", wrong_write(2)),
    ("qwen3_next", "delta_prefill", wrong_write(5)),
    ("qwen3_next", "delta_runs", wrong_write(5)),
    ("qwen3_next", "delta_runs", wrong_result),
    ("qwen3_next", "gated_rms_norm", wrong_result),
    *(("glm_moe_dsa", name, wrong_result) for name in ("index_scores", "top_k", "sparse_attention")),
    ("glm_moe_dsa", "rotate_heads", planted.skips_the_cache),
    ("deepseek_v4", "compress", planted.skips_the_cache),
    *(("deepseek_v4", name, wrong_result) for name in ("stream_weights", "mix_streams")),
]
ATTENTION_FAULTS = [
    ("llama", "prefill_attention", wrong_result, {"prefill_attention"}),
    ("llama", "decode_attention", planted.reads_whole_pages, {"decode_attention"}),
    ("llama", "decode_attention", planted.in_batches(planted.reads_whole_pages), {"decode_attention"}),
    ("llama", "decode_attention", planted.in_batches(planted.reads_few_pages), {"decode_attention"}),
    ("gemma3", "prefill_attention", planted.reads_whole_pages, {"prefill_attention", "window_prefill_attention"}),
    ("gemma3", "decode_attention", planted.does_not_launch, {"decode_attention", "window_decode_attention"}),
    ("deepseek_v3", "latent_expand", wrong_result, {"mla_prefill_attention"}),
    ("deepseek_v3", "latent_prefill", wrong_write(6), {"mla_prefill_attention"}),
    ("deepseek_v3", "latent_decode", wrong_result, {"mla_decode_attention"}),
]
CPP_FAULTS = [
    ("llama", "packed_linear", wrong_result),
    ("llama", "packed_embedding", wrong_result),
    ("llama", "rope_and_cache", planted.stray_write),
    ("llama", "prefill_attention", planted.reads_whole_pages),
    ("llama", "decode_attention", wrong_result),
    ("llama", "sample", planted.wrong_token),
    ("granitemoe", "run_experts", planted.does_not_launch),
]


def replay_by_calling(launch):
    launch()
    return launch


@pytest.fixture
def start(monkeypatch):
    """As on a GPU, Triton's kernels come first without having been named."""
    monkeypatch.setattr("baton.executor.build.choose_own_kernels", lambda *arguments: "triton")

    def start(model, capture=replay_by_calling, **flags):
        return InlineEngine(model, capture, Selector, **{"chunked_prefill_size": 48, "cuda_graph_max_bs": 16} | flags)

    return start


def gave_way(engine):
    return {operation for operation, choice in engine.worker.kernels.items() if choice.rejected}


def test_every_kernel_has_a_planted_fault():
    only_deepep_calls_it = {"quantize_tokens", "run_masked_experts"}  # see test_compare.py
    planted_apart = {"fp8_linear", "quantized_linear", "swap_in"} | only_deepep_calls_it
    assert {name for _, name, _ in FAULTS + CPP_FAULTS if name in CONTRACTS} | planted_apart == set(CONTRACTS)


def test_a_wrong_4_bit_gemm_gives_way(checkpoint, monkeypatch, start, tmp_path):
    folder, twin = quantize(checkpoint(), tmp_path, "ct-int4")
    plant(monkeypatch, quantized_linear=wrong_result)
    engine = start(folder)
    assert gave_way(engine) == {"quantized_linear"}
    engine.check_greedy(oracle_for(twin), PROMPTS, NEW_TOKENS)


def fetches_nothing(kernel):
    return lambda keys, places, buffer: kernel(keys, places, buffer._replace(keys=buffer.keys.clone()))


@pytest.mark.parametrize("fault", [wrong_result, fetches_nothing])
def test_a_wrong_swap_in_gives_way(checkpoint, monkeypatch, start, fault):
    plant(monkeypatch, swap_in=fault)
    engine = start(checkpoint("glm_moe_dsa"), enable_hisparse=True)
    assert gave_way(engine) == {"swap_in"}
    engine.check_greedy(oracle_for(checkpoint("glm_moe_dsa")), PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "qwen3_next"])
def test_right_kernels_and_graphs_are_kept(checkpoint, monkeypatch, start, family):
    plant(monkeypatch)
    engine = start(checkpoint(family))
    engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert {choice.implementation for choice in engine.worker.kernels.values()} == {"triton", "graph"}
    assert not gave_way(engine) and engine.executor.graph_steps


@pytest.mark.parametrize(("family", "name", "fault"), CPP_FAULTS)
def test_a_wrong_cpp_kernel_gives_way(checkpoint, monkeypatch, caplog, family, name, fault):
    plant(monkeypatch, **{name: fault})
    engine = InlineEngine(checkpoint(family), selector_type=Selector)
    assert gave_way(engine) == {name} and f"cpp gives way for {name}: " in caplog.text
    assert engine.executor.target.graphs is None
    engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize(("family", "name", "fault"), FAULTS)
def test_a_wrong_kernel_gives_way(checkpoint, monkeypatch, start, caplog, family, name, fault):
    plant(monkeypatch, **{name: fault})
    engine = start(checkpoint(family))
    assert gave_way(engine) == {name} and engine.worker.kernels[name].implementation == "torch"
    assert f"triton gives way for {name}: " in caplog.text
    engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert bool(engine.executor.graph_steps) == (
        name in ("sample", "penalize") or not CONTRACTS[name].reference_breaks_graphs
    )
    drawn = [Submit(0, PROMPTS[1], SamplingParams(4, top_k=5, seed=1), n=2)]
    plant(monkeypatch)
    replies = [each.run(drawn) for each in (engine, InlineEngine(checkpoint(family)))]
    assert all(replies[0][key].tokens == reply.tokens for key, reply in replies[1].items())


@pytest.mark.parametrize(("family", "name", "fault", "operations"), ATTENTION_FAULTS)
def test_wrong_attention_gives_way(checkpoint, monkeypatch, start, family, name, fault, operations):
    plant(monkeypatch, **{name: fault})
    engine = start(checkpoint(family))
    assert gave_way(engine) == operations
    engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert bool(engine.executor.graph_steps) == all("prefill" in operation for operation in operations)


def test_a_wrong_fp8_gemm_gives_way(checkpoint, monkeypatch, start, tmp_path):
    plant(monkeypatch, fp8_linear=wrong_result)
    model, twin = as_fp8(checkpoint("qwen3"), tmp_path)
    engine = start(model)
    assert gave_way(engine) == {"fp8_linear"}
    engine.check_greedy(oracle_for(twin), PROMPTS, NEW_TOKENS)


def test_a_drafts_attention_is_proved_too(checkpoint, tmp_path, monkeypatch, start):
    def wrong_with_gaps(kernel):
        def planted(*arguments):
            *_, firsts, _ = arguments
            return (kernel if firsts is None else wrong_result(kernel))(*arguments)

        return planted

    plant(monkeypatch, decode_attention=wrong_with_gaps)
    pair = good_pair("eagle", checkpoint(), tmp_path)
    engine = start(model := pair.target, **pair.flags)
    assert gave_way(engine) == {"draft_decode_attention"}
    engine.check_greedy(oracle_for(model), PROMPTS, [12] * 3)
    assert engine.core.counters().accepted_drafts


def test_a_back_end_that_was_named_stops_the_start(checkpoint, monkeypatch, start):
    plant(monkeypatch, decode_attention=wrong_result)
    assert gave_way(start(checkpoint())) == {"decode_attention"}
    for _ in ("after another start's verdict", "after its own"):
        with pytest.raises(StartupError, match=r"--attention-backend triton fails in decode_attention: it differs"):
            start(checkpoint(), attention_backend="triton")


def test_a_window_model_runs_a_whole_chunk_in_one_step(checkpoint, monkeypatch, start):
    plant(monkeypatch, gelu_and_mul=planted.wrong_from(tokens=200))
    assert gave_way(start(checkpoint("gemma3"), chunked_prefill_size=200, max_total_tokens=2048)) == {"gelu_and_mul"}


def replays_nothing(launch):
    launch()
    return lambda: None


def cannot_capture(launch):
    launch()
    raise RuntimeError("operation not permitted when stream is capturing")


def skips_sampling(launch):
    return replays_nothing(launch) if isinstance(launch.func.__self__, SamplingGraphs) else replay_by_calling(launch)


def skips_pieces(launch):
    return replays_nothing(launch) if isinstance(launch.func.__self__, PiecewiseGraphs) else replay_by_calling(launch)


@pytest.mark.parametrize("capture", [replays_nothing, cannot_capture, skips_sampling, skips_pieces])
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_wrong_graphs_give_way_to_eager_steps(checkpoint, monkeypatch, start, family, capture):
    plant(monkeypatch)
    engine = start(checkpoint(family), capture)
    assert gave_way(engine) == {"step_launch"} and engine.worker.kernels["step_launch"].implementation == "eager"
    engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert not engine.executor.graph_steps


def test_graphs_of_one_row_are_checked_and_vouch_for_no_others(checkpoint, monkeypatch, start, verdicts):
    plant(monkeypatch)
    assert not gave_way(start(checkpoint(), cuda_graph_max_bs=1))
    assert gave_way(start(checkpoint(), replays_nothing)) == {"step_launch"}
    shutil.rmtree(verdicts)
    assert gave_way(start(checkpoint(), replays_nothing, cuda_graph_max_bs=1)) == {"step_launch"}


@pytest.mark.parametrize(("algorithm", "family"), [("eagle", "llama"), ("nextn", "qwen3_5")])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_drafts_graphs_are_checked(checkpoint, monkeypatch, start, tmp_path, algorithm, family, is_wrong):
    def capture(launch):
        graphs = launch.func.__self__
        is_drafts = isinstance(graphs, DecodeGraphs) and graphs._logits is None
        return (replays_nothing if is_wrong and is_drafts else replay_by_calling)(launch)

    plant(monkeypatch)
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    assert gave_way(start(pair.target, capture, **pair.flags)) == ({"step_launch"} if is_wrong else set())


@pytest.fixture
def calls(monkeypatch):
    """Of a norm that is right, beside an activation that is not."""
    calls = []

    def counted(kernel):
        return lambda *arguments: (calls.append(len(arguments[0])), kernel(*arguments))[1]

    plant(monkeypatch, add_rms_norm=counted, silu_and_mul=wrong_result)
    return calls


def test_a_warm_start_runs_no_step_and_still_reports_what_gave_way(checkpoint, start, calls, caplog):
    start(checkpoint(), lambda launch: launch)
    assert calls
    calls.clear(), caplog.clear()
    assert gave_way(start(checkpoint(), lambda launch: launch)) == {"silu_and_mul"}
    assert not calls and "gives way for silu_and_mul" in caplog.text


@pytest.mark.parametrize("change", ["model", "page size", "torch", "device", "damage"])
def test_a_verdict_holds_only_for_what_it_was_reached_on(checkpoint, monkeypatch, start, calls, verdicts, change):
    start(checkpoint(), None)
    calls.clear()
    if change == "torch":
        monkeypatch.setattr("baton.selection.verdicts._software", lambda: "newer")
    elif change == "device":
        monkeypatch.setattr("baton.device.platforms.Platform.description", "another")
    elif change == "damage":
        for file in verdicts.glob("baton/*/*"):
            file.write_bytes(b'\xff"')
    start(checkpoint("qwen3" if change == "model" else "llama"), None, page_size=8 if change == "page size" else 4)
    assert calls


def test_an_error_that_may_pass_is_not_remembered(checkpoint, monkeypatch, start):
    plant(monkeypatch, add_rms_norm=planted.does_not_launch)
    assert gave_way(start(checkpoint())) == {"add_rms_norm"}
    plant(monkeypatch)
    assert not gave_way(start(checkpoint()))


def test_a_kernel_that_crashes_the_device_is_left_out_of_the_next_start(checkpoint, monkeypatch, start):
    def bad_access(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as device:
        crash = lambda *arguments: device.setattr("baton.device.platforms.Platform.synchronize", bad_access)  # noqa: E731
        plant(monkeypatch, copy_pieces=lambda kernel: crash)
        with pytest.raises(StartupError, match="triton crashed the GPU in copy_pieces"):
            start(checkpoint())
    assert "illegal memory access" in start(checkpoint()).worker.kernels["copy_pieces"].rejected["triton"]


def test_running_out_of_memory_blames_no_kernel(checkpoint, monkeypatch, start):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    plant(monkeypatch, silu_and_mul=lambda kernel: exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        start(checkpoint())


def test_a_cache_that_cannot_be_written_costs_only_time(checkpoint, monkeypatch, start, verdicts, caplog):
    plant(monkeypatch)
    verdicts.touch()
    assert not gave_way(start(checkpoint()))
    assert caplog.text.count("set TRITON_CACHE_DIR") == 1
