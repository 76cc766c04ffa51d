"""Puts an executor together around models that are loaded and an arena that is allocated."""

from dataclasses import dataclass

from torch import Tensor

from baton.core.config import CoreConfig
from baton.executor.caches import CacheBinder
from baton.executor.drafters import ModelDrafter
from baton.executor.drafting import DraftPlan
from baton.executor.draws import DrawGraphs
from baton.executor.executor import Executor
from baton.executor.forward import Forward
from baton.executor.graph_plan import GraphPlan
from baton.executor.graphs import DecodeGraphs
from baton.executor.guides import Guides
from baton.executor.pooler import Pooler
from baton.executor.runner import Runner
from baton.executor.sampler import Sampler
from baton.executor.tape import Tape
from baton.grammar import Vocabulary
from baton.models.base import Blueprint
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft
from baton.parallel.dispatchers.meter import MeteredDispatcher
from baton.parallel.mesh import Mesh
from baton.parallel.pipe import Pipe


@dataclass(frozen=True)
class Parts:
    blueprint: Blueprint
    config: CoreConfig
    binder: CacheBinder
    graphs: GraphPlan

    @property
    def meter(self) -> MeteredDispatcher | None:
        dispatcher = self.blueprint.dispatcher
        return dispatcher if isinstance(dispatcher, MeteredDispatcher) else None

    def executor(self, model: Decoder, mesh: Mesh, vocabulary: Vocabulary | None, original_logprobs: bool) -> Executor:
        blueprint, tables = self.blueprint, self.binder.tables
        parameters, width = blueprint.parameters, blueprint.config.hidden_size * (1 + len(blueprint.taps))
        pipe = Pipe(mesh, width, parameters.dtype, parameters.device)
        caches = self.binder.target(blueprint.config, mesh.place, self.config.drafting.most)
        incoming = pipe.empty if pipe.has_input else None
        target = self._runner(Forward(model, tables, caches), incoming, with_logits=self.graphs.samples, is_shared=True)
        sampler = Sampler(tables, blueprint.kernels, original_logprobs)
        if self.graphs.samples and target.graphs is not None and self.graphs.recorder is not None:
            sampler.graphs = DrawGraphs(target.graphs, tables.tokens, blueprint.kernels, self.graphs.recorder)
        return Executor(
            self.binder.arena,
            target,
            pipe,
            mesh.place.topology.dp,
            sampler if blueprint.has_head else Pooler(),
            Guides(vocabulary, parameters.device) if vocabulary and not pipe.has_output else None,
            tape=Tape(model, tables, caches, self.graphs.largest, self.graphs.recorder) if caches.most_drafts else None,
        )

    def drafter(self, draft: DraftPlan, model: Draft, executor: Executor) -> ModelDrafter:
        config, drafting = draft.config.config, self.config.drafting
        caches = self.binder.draft(config, draft.blueprint.place)
        forward = Forward(model, self.binder.tables, caches, token_shift=drafting.reads_next_token)
        incoming = executor.pipe.empty.new_empty((0, config.hidden_size)) if draft.config.reads_hidden else None
        runner = self._runner(forward, incoming, with_logits=False, is_shared=draft.shares_experts)
        assert isinstance(executor.sampler, Sampler)
        return ModelDrafter(model, runner, executor.sampler, drafting, draft.shares_experts)

    def _runner(self, forward: Forward, incoming: Tensor | None, with_logits: bool, is_shared: bool) -> Runner:
        graphs, groups = None, self.blueprint.place.topology.dp if is_shared else 1
        if self.graphs.recorder is not None:
            graphs = DecodeGraphs(forward, self.graphs.largest, groups, self.graphs.recorder, incoming, with_logits)
        before_pass = self.meter.begin_step if self.meter and is_shared else lambda traffic: None
        return Runner(forward, graphs, self.graphs.prompt_tokens, before_pass)
