"""The drafts that the engine proposes are those of a plain implementation, and good heads' are accepted."""

import pytest

from baton.core.messages import SamplingParams, Submit
from support.drafts import Pair, build_eagle, build_eagle3, good_pair, with_mtp
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.plain_heads import plain_head

STEPS = 3
SHARED = random_prompt(16)
# Later prompts part from the first at the edge of a page, where a head's last entry has seen the wrong next token.
WAVES = [[[*SHARED, 1, 2, 3], random_prompt(1)], [[*SHARED, 4, 5], [*SHARED[:12], 6], [*SHARED, 1, 2, 3]]]


class Recorder:
    """Follows each row's tokens through plans and results, and notes what is proposed after which."""

    def __init__(self, pair, **flags):
        self.engine = InlineEngine(pair.target, disable_adaptive_speculation=True, **pair.flags, **flags)
        self.proposals, self._rows = [], {}

    def run(self, prompts, new_tokens):
        submits = [Submit(id, prompt, SamplingParams(new_tokens, temperature=0)) for id, prompt in enumerate(prompts)]
        self.engine.run(submits, self._launch)

    def _launch(self, plan):
        wait = self.engine.executor.launch(plan)
        return lambda: self._note(plan, wait())

    def _note(self, plan, result):
        self._rows |= {new.row: list(new.tokens) for new in plan.new_requests}
        for number, span in enumerate(span for span in plan.spans if span.samples):
            self._rows[span.row] += result.tokens[number]
            if span.proposes:
                self.proposals.append((list(self._rows[span.row]), list(result.drafts[number])))
        return result

    def check(self, expected):
        assert len(self.proposals) >= 8
        assert [drafts for _, drafts in self.proposals] == [expected(tokens, STEPS) for tokens, _ in self.proposals]


def random_pair(algorithm, target, folder):
    if algorithm == "nextn":
        return Pair(algorithm, with_mtp(target, folder))
    return Pair(algorithm, target, {"eagle": build_eagle, "eagle3": build_eagle3}[algorithm](target, folder))


@pytest.mark.parametrize(
    ("algorithm", "family", "flags"),
    [
        ("eagle", "llama", {"chunked_prefill_size": 5}),
        ("eagle3", "llama", {"page_size": 1, "disable_overlap_schedule": True}),
        ("nextn", "deepseek_v3", {"chunked_prefill_size": 8}),
        ("nextn", "qwen3_5", {}),
    ],
)
def test_a_head_proposes_its_plain_chain_cold_and_after_prefix_hits(checkpoint, tmp_path, algorithm, family, flags):
    pair = random_pair(algorithm, checkpoint(family), tmp_path)
    recorder = Recorder(pair, **flags)
    for prompts in WAVES:
        recorder.run(prompts, new_tokens=4)
    recorder.check(plain_head(pair).drafts)
    assert recorder.engine.core.counters().cached_tokens


def test_a_standalone_draft_proposes_its_own_greedy_reply(checkpoint):
    draft = oracle_for(checkpoint("qwen2"))
    recorder = Recorder(Pair("standalone", checkpoint(), checkpoint("qwen2")), chunked_prefill_size=5)
    for prompts in WAVES:
        recorder.run(prompts, new_tokens=4)
    recorder.check(draft.greedy)


@pytest.mark.parametrize(
    ("algorithm", "family", "flags"),
    [
        ("eagle", "llama", {"max_total_tokens": 88, "num_reserved_decode_tokens": 0}),
        ("eagle3", "llama", {}),
        pytest.param("nextn", "qwen3_next", {}, marks=pytest.mark.stage("integration")),
    ],
)
def test_a_good_head_is_accepted_and_goes_on_from_what_was_accepted(checkpoint, tmp_path, algorithm, family, flags):
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    recorder = Recorder(pair, **flags)
    recorder.run([random_prompt(30), random_prompt(37)], new_tokens=20)
    recorder.check(plain_head(pair).drafts)
    counters = recorder.engine.core.counters()
    assert counters.accepted_drafts / counters.verifications > 0.8  # by chance it would be 1 / 288
    assert bool(counters.retractions) == bool(flags)
