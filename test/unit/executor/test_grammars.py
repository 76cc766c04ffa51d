"""A constrained reply is the model's likeliest among the tokens that its grammar allows."""

import json
import re

import pytest
import torch
from llguidance import LLMatcher

from baton.core.messages import FinishReason, Grammar, SamplingParams, Submit
from baton.core.tokens import packed_bias
from baton.parsers.reasoning import CLOSE, Thinking
from baton.server.grammars.source import regex_part, write_grammar
from baton.utils.grammar import new_matcher, open_vocabulary
from support.checkpoints import VOCAB_SIZE
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

END = 274
PATTERN = r"[a-c]{3}-[0-9]{2,5}(hello|the) [xy]{4}"
REGEX = Grammar(LLMatcher.grammar_from_regex(PATTERN))
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["a", "bb"]}},
    "required": ["ok", "kind"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


def constrained(grammar, new_tokens=48, **options):
    return SamplingParams(new_tokens, stop_token_ids=(END,), grammar=grammar, **{"temperature": 0} | options)


def expected(model, prompt, grammar, most=None):
    """Token by token, with transformers and a matcher of its own."""
    vocabulary = open_vocabulary((model / "tokenizer.json").read_text(), VOCAB_SIZE, [END])
    matcher, reply = new_matcher(vocabulary, grammar.source), []
    while END not in reply and len(reply) != most:
        allowed = torch.tensor(list(matcher.compute_logit_bias())) > 0
        logits = oracle_for(model).logits(prompt, [*reply, 0])[-1]
        reply.append(int(logits.masked_fill(~allowed, -torch.inf).argmax()))
        matcher.consume_token(reply[-1])
    return reply


def text_of(model, reply):
    return oracle_for(model).tokenizer.decode(reply.tokens, skip_special_tokens=True)


SETTINGS = {
    "overlap and chunks": {"chunked_prefill_size": 5},
    "no overlap": {"disable_overlap_schedule": True},
    "retraction": {"max_total_tokens": 64, "num_reserved_decode_tokens": 0},
    "drafts": {"speculative_algorithm": "STANDALONE"},
}


@pytest.fixture(params=SETTINGS)
def engine(request, checkpoint):
    flags = SETTINGS[request.param]
    draft = {"speculative_draft_model_path": str(checkpoint())} if request.param == "drafts" else {}
    engine = InlineEngine(checkpoint(), **flags, **draft)
    engine.setting = request.param
    return engine


def test_constrained_and_free_replies_share_steps(engine, checkpoint):
    model, prompts = checkpoint(), [random_prompt(length) for length in (13, 6, 9)]
    grammars = REGEX, Grammar(LLMatcher.grammar_from_json_schema(SCHEMA))
    submits = [Submit(id, prompts[id], constrained(grammar), n=2) for id, grammar in enumerate(grammars)]
    replies = engine.run([*submits, Submit(2, prompts[2], SamplingParams(20, temperature=0, top_logprobs=0))])
    for (id, _), reply in replies.items():
        if id < 2:
            assert reply.tokens == expected(model, prompts[id], grammars[id])
            assert (reply.finish.reason, reply.finish.matched) == (FinishReason.STOP, END)
    assert re.fullmatch(PATTERN, text_of(model, replies[0, 0]))
    assert json.loads(text_of(model, replies[1, 1])).keys() == {"ok", "kind"}
    oracle_for(model).check_greedy(prompts[2], replies[2, 0].tokens, replies[2, 0].values)
    counters = engine.core.counters()
    assert bool(counters.retractions) == (engine.setting == "retraction")
    assert bool(counters.accepted_drafts) == (engine.setting == "drafts")


@pytest.mark.parametrize("is_one_token", [True, False])
def test_a_reply_cannot_end_in_its_reasoning_even_if_it_is_resumed_there(engine, checkpoint, is_one_token):
    """The model likes best to end. It is resumed amid the marker, or before the token that stands for it."""
    tokenizer, prompt = oracle_for(checkpoint()).tokenizer, random_prompt(7)
    thought, ending = (tokenizer.encode(text, add_special_tokens=False) for text in ("Hm.</think", ">"))
    ending = [END - 1] if is_one_token else ending
    source = write_grammar({CLOSE: END - 1}.get if is_one_token else {}.get, Thinking.OPEN, regex_part("yes"), None)
    params = constrained(Grammar(source), logit_bias=packed_bias({END: 100.0, ending[0]: 50.0}))
    reply = engine.run([Submit(0, prompt, params, replies={0: thought})])[0, 0]
    assert reply.tokens[:1] == ending and tokenizer.decode(reply.tokens[1:-1]).strip() == "yes"
    assert (reply.finish.reason, reply.finish.matched) == (FinishReason.STOP, END)


def test_drafts_in_the_reasoning_change_nothing(engine, checkpoint):
    grammar = Grammar(write_grammar({}.get, Thinking.OPEN, regex_part("yes"), None))
    submit = Submit(0, random_prompt(7), constrained(grammar, 8, logit_bias=packed_bias({END: 100.0})))
    reply = engine.run([submit])[0, 0]
    assert reply.tokens == expected(checkpoint(), submit.prompt, grammar, most=8)
    assert reply.finish.reason is FinishReason.LENGTH
    assert bool(engine.core.counters().accepted_drafts) == (engine.setting == "drafts")


def test_a_resumed_reply_goes_on_in_its_grammar(engine, checkpoint):
    prompt = random_prompt(7)
    whole = expected(checkpoint(), prompt, REGEX)
    assert engine.run([Submit(0, prompt, constrained(REGEX), replies={0: whole[:5]})])[0, 0].tokens == whole[5:]


def test_accepted_drafts_are_masked_by_the_drafts_before_them(checkpoint):
    model = checkpoint()
    engine = InlineEngine(model, speculative_algorithm="NGRAM")
    grammar = Grammar(LLMatcher.grammar_from_regex("([ab]1[cd]2){8}"))
    reply = engine.run([Submit(0, random_prompt(4), constrained(grammar))])[0, 0]
    assert reply.tokens == expected(model, random_prompt(4), grammar)
    assert engine.core.counters().accepted_drafts > 8


def test_a_complete_grammar_ends_a_reply_that_is_too_short(engine, checkpoint):
    params = constrained(Grammar(LLMatcher.grammar_from_regex("a")), min_new_tokens=5, temperature=1, top_p=0.9, seed=1)
    reply = engine.run([Submit(0, [1, 2], params)])[0, 0]
    assert (text_of(checkpoint(), reply), reply.finish.reason) == ("a", FinishReason.STOP)


def test_a_grammar_that_fails_ends_only_its_own_sample(engine):
    broken = Submit(0, [1, 2], constrained(REGEX), replies={0: [3]})  # its reply so far does not match
    replies = engine.run([broken, Submit(1, [1, 2], constrained(REGEX))])
    assert replies[0, 0].finish.reason is FinishReason.BAD_GRAMMAR and not replies[0, 0].tokens
    assert "grammar" in replies[0, 0].finish.message and replies[1, 0].finish.reason is FinishReason.STOP
