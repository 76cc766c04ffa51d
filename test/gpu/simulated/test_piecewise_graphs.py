"""Prompts in piecewise CUDA graphs: their replies, the host's launches, and the memory that the pieces share."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.device.platforms import GraphCapture, break_graph
from simulated_gpu import graphs, operators, streams
from support.audit import StepAudit
from support.covering import CACHE_KINDS
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

FLAGS = {"device": "cuda", "dtype": "float32", "cuda_graph_max_bs": 2, "max_running_requests": 3}


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.quick), *CACHE_KINDS])
def test_chunks_prefix_hits_and_mixed_steps(checkpoint, family):
    audit = StepAudit(InlineEngine(checkpoint(family), chunked_prefill_size=18, **FLAGS))
    oracle, first = oracle_for(checkpoint(family)), random_prompt(21)
    audit.engine.check_greedy(oracle, [random_prompt(1), first], [4, 2], 2e-3, audit)
    audit.engine.check_greedy(oracle, [first + random_prompt(5)], [2], 2e-3, audit)
    assert audit.engine.core.counters().cached_tokens > 0
    assert min(audit.piecewise_steps) < 16 < max(audit.piecewise_steps)  # two sizes


def test_an_embedding_replays_them(checkpoint):
    def embedding(**flags):
        engine, results = InlineEngine(checkpoint("qwen3"), is_embedding=True, **flags), []

        def launch(plan):
            results.append(engine.executor.launch(plan)())
            return lambda: results[-1]

        engine.run([Submit(0, random_prompt(9), SamplingParams(1))], launch)
        return torch.frombuffer(bytearray(results[-1].embeddings[0]), dtype=torch.float32), engine.executor.graph_steps

    (replayed, graph_steps), (expected, _) = embedding(**FLAGS), embedding()
    assert graph_steps == 1 and replayed.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture
def launches(monkeypatch):
    """The names of the graphs, kernels and operators that the host has launched. Allocating launches nothing."""
    from triton.runtime.interpreter import InterpretedFunction

    names = []

    def note(owner, attribute, name_of):
        real = getattr(owner, attribute)

        def noted(first, *arguments, **options):
            if not (name := name_of(first)).startswith(("empty", "new_empty")):
                names.append(name)
            return real(first, *arguments, **options)

        monkeypatch.setattr(owner, attribute, noted)

    note(graphs.CUDAGraph, "replay", lambda graph: "graph")
    note(InterpretedFunction, "run", lambda kernel: kernel.__name__)
    note(operators, "_run", lambda operator: operator.overloadpacket.__name__)
    return names


@pytest.mark.parametrize(("family", "prompt_tokens"), [("llama", 512), ("qwen3_moe", 700)], ids=["whole", "padded"])
def test_the_host_launches_only_a_graph_and_attention_for_each_layer(checkpoint, launches, family, prompt_tokens):
    def count(layers):
        model = checkpoint(family, num_hidden_layers=layers, max_position_embeddings=1024)
        with streams.without_values():
            engine = InlineEngine(model, **FLAGS)
            launches.clear()
            engine.sample(random_prompt(prompt_tokens), max_new_tokens=1)
        assert launches.count("graph") == 1 + layers
        return len(launches)

    assert count(4) - count(2) == 2 * 2


def test_the_pieces_of_many_layers_share_the_memory_of_a_few():
    size_bytes, layers = 16 << 20, 12
    x = torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")

    def launch():
        y = x
        for _ in range(layers):
            out = torch.empty_like(x)
            break_graph(torch.Tensor.copy_, out, y + 1)
            y = out
        x.copy_(y)

    before_bytes = torch.cuda.memory_reserved()
    replay = GraphCapture()(launch)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before_bytes <= 4 * size_bytes
    replay()
    assert x[[0, -1]].tolist() == [2 * layers] * 2  # once before the capture, and once now
