"""The real core and executor in this process, with no front end."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.config.server_args import ServerArgs
from baton.core.engine_core import EngineCore
from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed
from baton.executor.worker import RankWorker
from baton.models.config import read_config
from baton.selection.selector import Selector
from baton.utils.grammar import Vocabulary
from support.logprobs import unpacked
from support.replayed_graphs.trusting import TrustingSelector


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: object = None
    report: object = None

    @property
    def values(self):
        return [logprob.value for logprob in self.logprobs]


class InlineEngine:
    def __init__(self, folder, capture=None, selector_type=None, **flags):
        """Unless the test brings its own kind of selector, no fast path may have given way."""
        if capture is None and "device" not in flags:
            flags = {"cuda_graph_max_bs": 8} | flags  # a CPU captures every size, which takes most of a start
        args = ServerArgs(
            model_path=str(folder), **{"device": "cpu", "page_size": 4, "max_total_tokens": 1024, **flags}
        )
        config, tokenizer = read_config(folder, args.config_overrides()), folder / "tokenizer.json"
        vocabulary = tokenizer.exists() and Vocabulary(tokenizer.read_text(), config.vocab_size, config.eos_token_ids)
        usual = TrustingSelector if (args.device, args.attention_backend) == ("cpu", "triton") else Selector
        self.worker = RankWorker(
            args, config, folder, capture, vocabulary=vocabulary, selector_type=selector_type or usual
        )
        assert selector_type or not any(choice.rejected for choice in self.worker.kernels.values()), self.worker.kernels
        self.executor = self.worker.executor
        self.core = EngineCore(self.executor.kv_pool.layout, self.worker.scheduler_config)

    def run(self, submits, launch=None):
        """Returns a Reply for each (id, sample). Plans are launched ahead of results, as the step loop does it."""
        replies, waits = defaultdict(Reply), deque()
        chosen = {submit.id: len(submit.params.chosen_logprobs) for submit in submits}
        for submit in submits:
            self.core.handle(replace(submit, prompt=packed(submit.prompt)))
        while True:
            waits.extend(map(launch or self.executor.launch, iter(self.core.plan, None)))
            if not waits:
                break
            self.core.handle(waits.popleft()())
        for output in self.core.take_outputs():
            reply = replies[output.id, output.sample]
            reply.tokens += output.tokens
            reply.logprobs += unpacked(output.logprobs, len(output.tokens), chosen[output.id])
            reply.finish, reply.report = output.finish, reply.report or output.report
        assert self.core.load().used_tokens == 0
        return dict(replies)

    def sample(self, prompt, **params):
        return self.run([Submit(0, prompt, SamplingParams(**params))])[0, 0]

    def check_greedy(self, oracle, prompts, new_tokens, tolerance=2e-4, launch=None):
        """Runs the prompts together, each for its number of tokens."""
        submits = [
            Submit(id, prompt, SamplingParams(count, temperature=0, top_logprobs=0))
            for id, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True))
        ]
        replies = self.run(submits, launch)
        for submit in submits:
            reply = replies[submit.id, 0]
            assert len(reply.tokens) == submit.params.max_new_tokens
            oracle.check_greedy(submit.prompt, reply.tokens, reply.values, tolerance)
