"""What each rank does in the dispatcher tests, on a CPU or a GPU. Every rank can work out every group's tokens."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton.layers.quantization.base import UNQUANTIZED
from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import DispatchOptions, GlobalTokenCounts, MaskedDispatched
from baton.parallel.moe.deepep import CAP_VARIABLE
from baton.parallel.moe.select import open_dispatcher
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8, quantize
from baton_kernel.run_experts.reference import run_experts
from support.servers import wait_until

LAYERS = 3


@dataclass(frozen=True)
class Setup:
    backend: str = "none"
    mode: str = "auto"
    experts: int = 8
    top_k: int = 3
    hidden: int = 128
    inner: int = 16
    dtype: torch.dtype = torch.float32
    fp8: bool = False
    decode_tokens: int = 8
    environment: dict = field(default_factory=dict)

    def open(self, rank):
        sizes = self.experts, self.top_k, self.hidden
        options = DispatchOptions(
            self.backend, self.mode, *sizes, self.dtype, rank.device, kernels_for(rank), self.fp8, self.decode_tokens
        )
        with patch.dict(os.environ, self.environment):
            return open_dispatcher(rank.mesh, options)


@dataclass(frozen=True)
class Step:
    tokens: tuple  # of each attention group
    padded_to: int | None = None  # in a graph
    few: bool = False  # whether all tokens choose the first experts


def varied_steps(groups, graphs=True):
    """Uneven groups, empty ones, ranks that get nothing, and graphs whose padding changes."""

    def step(tokens, **options):
        return Step((tokens * groups)[:groups], **options)

    eager = [step((7, 2, 0, 5)), step((0, 1, 0, 0)), step((1, 0, 0, 0)), step((0,)), step((3, 6, 1, 1), few=True)]
    replayed = [step((4, 1, 0, 2), padded_to=4), step((0, 3, 4, 4), padded_to=4), step((1, 0), padded_to=1)]
    return [*eager, *(replayed if graphs else []), step((2, 9, 3, 4))]


def kernels_for(rank):
    return load_kernels("triton" if rank.device.type == "cuda" else "torch")


class Recorder(TorchDispatchMode):
    """Fails on an operator that makes a host wait for a GPU, and notes the others with their shapes."""

    def __init__(self):
        super().__init__()
        self.launches = []
        # On a CPU this is no operator.
        self._no_lists = patch.object(torch.Tensor, "tolist", side_effect=AssertionError("tolist"))

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it would import it, which takes seconds in each rank.

    def __enter__(self):
        self._no_lists.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._no_lists.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        assert operator.overloadpacket is not torch.ops.aten.is_nonzero
        if not operator.is_view:
            self.launches.append((str(operator), [tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]))
        return operator(*args, **(kwargs or {}))


class Model:
    """Layers of the same experts, each with its own input."""

    def __init__(self, rank, setup):
        self.rank, self.setup, self.kernels = rank, setup, kernels_for(rank)
        self.dispatcher = setup.open(rank)
        rank_info, random = rank.mesh.rank_info, torch.Generator(rank.device).manual_seed(0)
        self.group, self.held = rank_info.dp_rank % rank_info.topology.dp, rank_info.experts.of(setup.experts)
        gate, up, down = torch.randn(
            (3, setup.experts, setup.inner, setup.hidden), generator=random, device=rank.device
        )
        parts = gate * setup.hidden**-0.5, up * setup.hidden**-0.5, down * setup.inner**-0.5
        self.whole = self._matrices(*parts)
        self.own = self._matrices(*(part[self.held][:, rank_info.within_expert.of(setup.inner)] for part in parts))
        self._graphs = {}

    def _matrices(self, gate, up, down):
        plain = [matrices.to(self.rank.device).contiguous() for matrices in (torch.cat([gate, up], 1), down.mT)]
        return [quantize(w, (128, 128)) if self.setup.fp8 else w.to(self.setup.dtype) for w in plain]

    def inputs(self, number, step, group):
        """Tokens, their experts and their weights, each [layers, tokens, ...]."""
        setup, shape = self.setup, (LAYERS, step.tokens[group])
        random = torch.Generator().manual_seed(100 * number + group)
        x = torch.randn((*shape, setup.hidden), generator=random).to(setup.dtype)
        weights, experts = torch.rand((*shape, setup.top_k if step.few else setup.experts), generator=random).topk(
            setup.top_k
        )
        return [tensor.to(self.rank.device) for tensor in (x, experts, weights)]

    def forward(self, inputs, token_counts, watch=None):
        results, watch = [], watch or nullcontext()
        for layer, (x, experts, weights) in enumerate(zip(*inputs, strict=True)):
            with watch:
                arrived = self.dispatcher.dispatch(x, experts, weights, token_counts)
            assert isinstance(arrived.x, Fp8) == (self.setup.fp8 and self.rank.mesh.stage.size > 1)
            load = sum(token_counts.tokens) * self.setup.top_k / self.setup.experts
            y = UNQUANTIZED.apply_experts(self.kernels, arrived, self.own, load)
            if isinstance(arrived, MaskedDispatched):
                y.masked_fill_(
                    (torch.arange(y.shape[1], device=y.device) >= arrived.counts[:, None])[..., None], torch.nan
                )
            # A rank without tokens has no work for the meantime, while the others have.
            overlap = Mock() if layer == 1 and len(x) else None
            with watch:
                results.append(arrived.combine(y, overlap))
            assert overlap is None or overlap.call_count == 1
        return torch.stack(results)

    def run(self, step, inputs):
        if step.padded_to is None:
            self.dispatcher.begin_step(GlobalTokenCounts(step.tokens))
            return self.forward(inputs, GlobalTokenCounts(step.tokens))
        return self._graphs[step.padded_to].replay(inputs)

    def capture(self, sizes):
        self._graphs = {size: Graph(self, size) for size in sizes}


class Graph:
    """A CUDA graph. On a CPU it runs the layers again, and they must launch just what they did the first time."""

    def __init__(self, model, size):
        self._model = model
        tokens = (size,) * model.rank.mesh.topology.dp
        self._inputs = model.inputs(0, Step(tokens), model.group)
        self._token_counts = GlobalTokenCounts(tokens, torch.ones(size, dtype=torch.bool, device=model.rank.device))
        model.forward(self._inputs, self._token_counts)
        self._launch = self._capture() if model.rank.device.type == "cuda" else partial(self._rerun, self._record()[1])

    def replay(self, inputs):
        tokens, live = inputs[0].shape[1], self._token_counts.live
        self._inputs[0].fill_(torch.nan)
        self._inputs[1].fill_(-1)
        for staged, given in zip(self._inputs, inputs, strict=True):
            staged[:, :tokens] = given
        live.copy_(torch.arange(len(live)) < tokens)
        self._model.dispatcher.begin_step(self._token_counts)
        result = self._launch()
        assert not result[:, tokens:].any(), "padding went to an expert"
        return result[:, :tokens].clone()

    def _capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self._model.forward(self._inputs, self._token_counts)
        return lambda: graph.replay() or result

    def _record(self):
        recorder = Recorder()
        return self._model.forward(self._inputs, self._token_counts, recorder), recorder.launches

    def _rerun(self, captured):
        result, launches = self._record()
        assert launches == captured, "a graph would not replay this"
        return result


def check_steps(rank, setup, steps):
    """Each step gives what a single rank does, and the reports count the tokens so far. Returns the last report."""
    model = Model(rank, setup)
    if rank.device.type == "cpu":
        model.dispatcher.end_startup()  # where nothing tells a capture from the eager steps of a start
    model.capture(sorted({step.padded_to for step in steps} - {None}))
    model.dispatcher.end_startup()
    reports, counts = [], [torch.zeros(setup.experts, dtype=torch.int64)]
    for number, step in enumerate(steps):
        inputs = [model.inputs(number, step, group) for group in range(len(step.tokens))]
        result = model.run(step, inputs[model.group])
        reports.append(model.dispatcher.end_step())
        _check_result(model, rank.mesh.attention.all_reduce(result), inputs[model.group])
        chosen = torch.cat([experts.flatten().cpu() for _, experts, _ in inputs])
        counts.append(counts[-1] + chosen.bincount(minlength=setup.experts))
    with ThreadPoolExecutor(1) as other_thread:
        reports = list(other_thread.map(lambda report: report(), reports))
    for report, expected in zip(reports, counts[1:], strict=True):
        assert (report.rank, report.first_expert) == (rank.index, model.held.start)
        assert report.expert_tokens == tuple(expected[model.held].tolist())
    return reports[-1]


def _check_result(model, result, inputs):
    x, experts, weights = (tensor.flatten(0, 1) for tensor in inputs)
    expected = run_experts(quantize(x, (1, 128)) if model.setup.fp8 else x, experts, weights, *model.whole)
    # The fused experts also quantize between their two products.
    is_coarse = model.setup.fp8 and model.rank.device.type == "cuda"
    tolerance = 1e-5 if model.setup.dtype == torch.float32 else 0.25 if is_coarse else 0.04
    result = result.flatten(0, 1)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.allclose(expected, tolerance, tolerance), f"off by {(result - expected).abs().max()}"


def check_deepep(rank, setup):
    """In auto mode, steps lie on both sides of the cap, and a graph follows a step of normal mode."""
    topology, cap = rank.mesh.topology, 12
    steps = varied_steps(topology.dp, graphs=setup.mode != "normal")
    max_tokens, others = cap * topology.attention_ranks, (1,) * (topology.dp - 1)
    full, beyond = Step((*others, max_tokens)), Step((max_tokens + 1, *others))
    steps += [full] if setup.mode == "low_latency" else [beyond, full, beyond]
    if setup.mode != "normal":
        steps.append(Step((3, *others), padded_to=4))
    check_steps(rank, replace(setup, environment={**setup.environment, CAP_VARIABLE: str(cap)}), steps)


def arrivals(rank, setup, step):
    """How many rows come to this rank in a layer, and how many tokens have an expert here."""
    model = Model(rank, setup)
    inputs = [[tensor[0] for tensor in model.inputs(0, step, group)] for group in range(len(step.tokens))]
    arrived = model.dispatcher.dispatch(*inputs[model.group], GlobalTokenCounts(step.tokens))
    chosen = torch.cat([experts for _, experts, _ in inputs]).tolist()
    return arrived.x.shape[0], sum(any(expert in model.held for expert in token) for token in chosen)


def report_with_delay(rank, setup, delay_s, slow_to_move):
    """The last rank is late for one step, or slow once it has come."""
    model, step = Model(rank, setup), Step((4,) * rank.mesh.topology.dp)
    inputs = model.inputs(0, step, model.group)
    model.run(step, inputs)
    model.dispatcher.end_step()()
    model.dispatcher.end_startup()
    rank.mesh.world.all_reduce(torch.zeros(1, device=rank.device)).item()
    delays_s = [delay_s] if rank.index == rank.mesh.world.size - 1 else []
    swap = torch.distributed.all_to_all_single

    def slow_swap(*arguments, **options):
        time.sleep(delays_s.pop() if delays_s else 0)
        return swap(*arguments, **options)

    if delays_s and not slow_to_move:
        time.sleep(delays_s.pop())
    with patch("torch.distributed.all_to_all_single", slow_swap):
        model.run(step, inputs)
    return model.dispatcher.end_step()()


def combine_once_the_first_rank_has_worked(rank, setup, folder):
    """The other ranks send their outputs only after the first has done its work of the meantime."""
    model, step, sign = Model(rank, setup), Step((4,) * rank.mesh.topology.dp), folder / "worked"
    model.dispatcher.end_startup()
    x, experts, weights = (tensor[0] for tensor in model.inputs(0, step, model.group))
    arrived = model.dispatcher.dispatch(x, experts, weights, GlobalTokenCounts(step.tokens))
    y = UNQUANTIZED.apply_experts(model.kernels, arrived, model.own, 1.0)
    if rank.index:
        wait_until(sign.exists)
    _check_result(model, arrived.combine(y, sign.touch)[None], [x[None], experts[None], weights[None]])


def limits(rank, setup):
    dispatcher = setup.open(rank)
    return dispatcher.max_tokens, dispatcher.max_graph_tokens


def uses_low_latency(rank, setup, steps):
    model = Model(rank, setup)
    layers = [
        ([tensor[0] for tensor in model.inputs(0, step, model.group)], GlobalTokenCounts(step.tokens)) for step in steps
    ]
    return [isinstance(model.dispatcher.dispatch(*inputs, counts), MaskedDispatched) for inputs, counts in layers]


def calls_of_a_step(rank, setup):
    """The collectives of Baton's own and the calls of DeepEP, in a step of the start and in a later one."""
    model, step, calls = Model(rank, setup), Step((2,) * rank.mesh.topology.dp, padded_to=2), []
    inputs, token_counts = (
        model.inputs(0, step, model.group),
        GlobalTokenCounts(step.tokens, torch.ones(2, dtype=torch.bool)),
    )
    buffer = sys.modules["deep_ep"].Buffer

    def noting(owner, name):
        method = getattr(owner, name)
        return patch.object(owner, name, lambda *args, **options: calls[-1].append(name) or method(*args, **options))

    with (
        noting(GroupCoordinator, "all_reduce"),
        noting(buffer, "low_latency_dispatch"),
        noting(buffer, "low_latency_combine"),
    ):
        for _ in range(2):
            calls.append([])
            model.dispatcher.begin_step(token_counts)
            model.forward(inputs, token_counts)
            model.dispatcher.end_startup()
    return calls


def refusal(rank, *setups):
    """With several setups, each rank has its own."""
    try:
        setups[rank.index % len(setups)].open(rank)
    except StartupError as error:
        return str(error)
    return None
