"""Watches which spans an executor names as not finite."""

from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from baton.config.server_args import ServerArgs
from baton.core.engine_core import EngineCore
from baton.core.messages import SamplingParams, Submit
from baton.core.plan import DpMetadata
from baton.core.tokens import packed
from baton.executor.worker import RankWorker
from baton.models.config import read_config
from support.checkpoints import OVERFLOWING_TOKEN, VOCAB_SIZE
from support.oracle import random_prompt


class Blame:
    """Keeps what is named from the core, so that failed rows go on running beside the others."""

    def __init__(self, engine, during_launch=nullcontext):
        self._engine, self._during_launch, self._owners = engine, during_launch, {}

    def run(self, submits):
        self.ids, self.spans, self.plans = set(), [], []
        self._engine.core.flush_cache()
        marked = [replace(submit, params=replace(submit.params, seed=submit.id)) for submit in submits]
        self.replies = self._engine.run(marked, self._launch)
        assert all(0 <= token < VOCAB_SIZE for reply in self.replies.values() for token in reply.tokens)
        return self

    def _launch(self, plan):
        self.plans.append(plan)
        owners = self._owners = self._owners | {join.row: join.params.seed for join in plan.new_requests}
        with self._during_launch():
            wait = self._engine.executor.launch(plan)

        def result():
            named = [plan.spans[index] for index in wait().non_finite]
            self.spans += named
            self.ids |= {owners[span.row] for span in named}
            return replace(wait(), non_finite=())

        return result


def check_only_the_overflowing_fail(engine, during_launch=nullcontext):
    """The others reply as they do in the same batch without the fault. The engine runs a model `with_overflow`."""
    settings = SamplingParams(2, temperature=0, top_logprobs=0), SamplingParams(3, top_k=9, top_p=0.9)

    def submits(token):
        prompts = random_prompt(2), [1, token, 2], [token], random_prompt(3), random_prompt(9)
        return [Submit(id, prompt, settings[id in (2, 3)]) for id, prompt in enumerate(prompts)]

    clean, spoiled = (Blame(engine, during_launch).run(submits(token)) for token in (7, OVERFLOWING_TOKEN))
    assert (clean.ids, spoiled.ids) == (set(), {1, 2})
    assert {span.length for span in spoiled.spans} == {1, 3}
    for id in (0, 3, 4):
        assert spoiled.replies[id, 0].tokens == clean.replies[id, 0].tokens
        assert spoiled.replies[id, 0].values == pytest.approx(clean.replies[id, 0].values, abs=0.02)


def first_step_of_a_rank(rank, model, prompts):
    """For a RankPool. Takes the prompts of each DP rank, and gives the spans that this rank names."""
    rank_info, topology = rank.mesh.rank_info, rank.mesh.topology
    sizes = {"tp_size": topology.tp, "pp_size": topology.pp, "attn_dp_size": topology.dp, "ep_size": topology.ep}
    args = ServerArgs(model_path=str(model), device="cpu", dtype="float16", max_total_tokens=256, **sizes)
    worker, plans = RankWorker(args, read_config(model), model, mesh=rank.mesh), []
    for own in prompts[: topology.dp]:
        core = EngineCore(worker.executor.kv_pool.layout, worker.scheduler_config)
        for id, prompt in enumerate(own):
            core.handle(Submit(id, packed(prompt), SamplingParams(1)))
        plans.append(core.plan())
    plan = replace(plans[rank_info.dp_rank], dp_metadata=DpMetadata.of(plans))
    result = worker.executor.launch(plan)()
    worker.executor.pipe.flush()
    return [plan.spans[index].length for index in result.non_finite]
