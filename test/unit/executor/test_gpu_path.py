"""The GPU path, as far as a CPU can run it: Triton in its interpreter, and graphs replayed by calling them again."""

import sys
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton.core.layout import FIRST_BLOCK, HOLE
from baton.core.messages import SamplingParams, Submit
from baton.errors import StartupError
from baton.executor.capture import graph_sizes
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.stages import require
from unit.executor import flashinfer_double

PROMPTS = [random_prompt(length) for length in (1, 5, 11, 19, 3)]
NEW_TOKENS = [7, 6, 8, 4, 3]  # they end at different steps, so the padding changes between replays


def replay_by_calling(launch):
    """As in a real graph, a replay sees only the tensors and the attention that were there at capture."""
    return launch


@pytest.fixture
def triton_engine(checkpoint):
    require("triton")
    flags = {"attention_backend": "triton", "chunked_prefill_size": 16, "cuda_graph_max_bs": 8, "max_total_tokens": 128}
    return InlineEngine(checkpoint("qwen3"), replay_by_calling, **flags)


def test_triton_kernels_and_padded_graphs_touch_only_their_own_blocks(triton_engine, checkpoint):
    blocks, graph_batches = triton_engine.executor.arena.blocks, []

    def launch(plan):
        before, graph_steps = blocks.clone(), triton_engine.executor.graph_steps
        wait = triton_engine.executor.launch(plan)
        written = (before != blocks).any(dim=1).nonzero().flatten().tolist()
        assert {block for block in written if block >= FIRST_BLOCK} <= set(plan.pins) and HOLE not in written
        used_graph = triton_engine.executor.graph_steps > graph_steps
        assert used_graph == all(span.length == 1 for span in plan.spans)
        graph_batches.extend([len(plan.spans)] * used_graph)
        return wait

    triton_engine.check_greedy(oracle_for(checkpoint("qwen3")), PROMPTS, NEW_TOKENS, launch=launch)
    assert set(graph_batches) - set(graph_sizes(8)), "no replay was padded"


class ForbidWaiting(TorchDispatchMode):
    """Fails on the operators that would make a host wait for a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"), name
        if name.startswith("index") and isinstance(args[1], list):
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), "a mask as an index"
        return operator(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on the sampler's infinities
def test_a_step_never_reads_from_the_device(triton_engine, checkpoint):
    def launch(plan):
        with ForbidWaiting():
            return triton_engine.executor.launch(plan)

    everything = {"top_k": 9, "top_p": 0.9, "frequency_penalty": 1, "logit_bias": ((4, 1.0),), "top_logprobs": 2}
    params = SamplingParams(3, min_new_tokens=3, stop_token_ids=(1,), seed=5, **everything)
    submits = [Submit(0, PROMPTS[2], params, n=2), Submit(1, PROMPTS[3], SamplingParams(2, temperature=0))]
    fused, plain = triton_engine.run(submits, launch), InlineEngine(checkpoint("qwen3")).run(submits)
    assert {key: reply.tokens for key, reply in fused.items()} == {key: reply.tokens for key, reply in plain.items()}


@pytest.mark.parametrize("graphs", [True, False])
def test_the_flashinfer_adapter_describes_the_pages_rightly(checkpoint, monkeypatch, graphs):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_double)
    monkeypatch.setattr("torch.cuda.Event", Mock)
    monkeypatch.setattr("baton.executor.build.choose_attention", lambda *arguments: "fa3")
    engine = InlineEngine(
        checkpoint(), replay_by_calling, chunked_prefill_size=16, cuda_graph_max_bs=8, disable_cuda_graph=not graphs
    )
    del sys.modules["baton.layers.attention.flashinfer"]  # it is bound to the double
    engine.check_greedy(oracle_for(checkpoint()), PROMPTS, NEW_TOKENS)
    assert (engine.executor.graph_steps > 0) == graphs


@pytest.mark.parametrize("backend", ["fa3", "flashinfer"])
def test_a_backend_that_cannot_run_is_refused(checkpoint, backend):
    with pytest.raises(StartupError, match=f"--attention-backend {backend} needs a CUDA device"):
        InlineEngine(checkpoint(), attention_backend=backend)


@pytest.mark.parametrize("largest", [1, 3, 8, 100, 256, 1000])
def test_every_batch_has_a_graph_that_wastes_little(largest):
    sizes = graph_sizes(largest)
    assert sizes == sorted(set(sizes)) and sizes[-1] == largest
    for batch in range(1, largest + 1):
        assert min(size for size in sizes if size >= batch) - batch < max(8, batch / 8)
