"""What only a GPU can show. The comparisons with the references, in `unit/kernels`, run in this stage too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.layers.fused_linear import FusedLinear
from baton.layers.linear import Linear
from baton_kernel import load_kernels
from baton_kernel.limits import limits_of
from baton_kernel.prologue_epilogue import RmsNorm
from support.stages import missing, require
from unit.kernels.cases import REFERENCE, Target, paged_sequences, rope_table, sampling_inputs

pytestmark = pytest.mark.stage("1-gpu")

GPU = Target("cuda", torch.bfloat16)


@pytest.fixture
def fused():
    if not torch.cuda.is_available():
        missing("needs a CUDA device")
    require("triton")
    torch.manual_seed(0)
    return load_kernels("triton")


def captured(function):
    """Returns a graph of the call and its output. Capturing fails if the call synchronises."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return graph, output


def test_a_decode_graph_follows_the_lengths_on_the_device(fused):
    paged = paged_sequences(GPU, [3000, 3000, 3000], 8, 16, 128)
    inputs = (GPU.randn(3, 32, 128), *paged, 128**-0.5)
    lengths = paged[-1].fill_(1)
    graph, out = captured(lambda: fused.decode_attention(*inputs))
    for new_lengths in ([3000, 1, 65], [2, 2049, 700]):
        lengths.copy_(torch.tensor(new_lengths))
        graph.replay()
        GPU.assert_close(out, REFERENCE.decode_attention(*inputs))


def test_a_sampling_graph_follows_the_settings_on_the_device(fused):
    inputs = sampling_inputs(4 * torch.randn(16, 151936, device="cuda"), keys=torch.arange(16))
    _, _, top_k, top_p, _, _, positions = inputs
    graph, tokens = captured(lambda: fused.sample(*inputs, True))
    top_k.fill_(20)
    top_p.fill_(0.9)
    positions.fill_(5)
    graph.replay()
    assert torch.equal(tokens, REFERENCE.sample(*inputs, True))


def test_a_side_thread_copies_through_pinned_memory_on_its_own_stream(fused):
    size_bytes = 2**22
    source = torch.randint(256, (size_bytes,), dtype=torch.uint8, device="cuda")
    host, back = torch.zeros(size_bytes, dtype=torch.uint8).pin_memory(), torch.zeros_like(source)
    copies = torch.tensor([(0, 0, size_bytes)], device="cuda")
    torch.cuda.synchronize()

    def round_trip():
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            fused.copy_pieces(source, host, copies, size_bytes)
            fused.copy_pieces(host, back, copies, size_bytes)
        stream.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(round_trip).result()
    assert torch.equal(host, source.cpu())
    assert torch.equal(back, source)


@pytest.fixture
def set_pdl(fused):
    """Gives the PDL switch. An engine in this process may have set it."""
    from baton_kernel import limits, pdl

    if not limits.limits_of(torch.device("cuda")).has_dependent_launch:
        missing("PDL needs Hopper or later")
    was_on = pdl.pdl_options()["PDL"]
    yield pdl.set_pdl
    pdl.set_pdl(was_on)


@pytest.mark.parametrize("tokens", [1, 4, 64])
def test_layers_with_pdl_give_the_same_bits(fused, set_pdl, tokens):
    """At 64 tokens the GEMMs are cuBLAS's."""
    from baton_kernel.project.tiles import tiles_for

    def linear(rows, depth, has_norm=False, activation=None):
        norm = RmsNorm(1 + GPU.randn(depth) / 4, 1e-6) if has_norm else None
        made = FusedLinear(fused, norm, Linear(GPU.randn(rows, depth) * depth**-0.5), activation)
        limits = limits_of(made.linear.weight.device)
        made.variants = {count: tiles_for(count, rows, depth, None, limits)[0] for count in (1, 4)}
        return made

    qkv, output = linear(4096, 1024, has_norm=True), linear(1024, 2048)
    gate_up, down = linear(6144, 1024, has_norm=True, activation="silu"), linear(1024, 3072)
    k_cache, v_cache, table, rows, lengths = paged = paged_sequences(GPU, [700] * tokens, 8, 16, 128)
    slots, rope, start = (
        table[rows, 699 // 16].long() * 16 + 699 % 16,
        rope_table(700, 128, "cuda"),
        GPU.randn(tokens, 1024),
    )
    positions = lengths - 1

    def layers():
        x, residual = start.clone(), None
        for _ in range(20):
            x, residual = qkv(x, residual)
            q = fused.rope_and_cache(x, positions, rope, None, None, 1e-6, k_cache, v_cache, slots)
            x, residual = down(*gate_up(*output(fused.decode_attention(q, *paged, 128**-0.5).flatten(1), residual)))
        return x + residual

    set_pdl(False)
    expected = layers()
    set_pdl(True)
    graph, out = captured(layers)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)
    assert torch.equal(layers(), expected)
