"""A model that says whatever a grammar lets it, by llguidance's own matchers."""

from functools import cache

from baton.core.messages import Grammar
from baton.parsers.reasoning import THINK_TAGS, Thinking
from baton.server.grammars import compiler
from baton.server.grammars.source import write_grammar
from baton.server.text.tokenizer import Tokenizer
from baton.utils.grammar import new_matcher, open_vocabulary
from unit.text.replies import VOCAB_SIZE, text_files


class Refused(Exception):
    pass


class Model:
    def __init__(self, markers):
        files = text_files(markers)
        self.tokenizer = Tokenizer(files)
        (self.end,) = self.tokenizer.eos_token_ids
        self.vocabulary = open_vocabulary(files.tokenizer_json, VOCAB_SIZE, [self.end])

    def grammar(self, thinking=Thinking.OVER, answer=None, calls=None, reasoning=THINK_TAGS):
        """As the engine gets it."""
        source = write_grammar(self.tokenizer.added_token, thinking, answer, calls, reasoning)
        verdict = compiler.run(compiler.Task("adapt", source), self.vocabulary)
        if verdict.error:
            raise Refused(verdict.error)
        return Grammar(verdict.text)

    def may_say(self, grammar, text):
        matcher, tokens = new_matcher(self.vocabulary, grammar.source), self.tokenizer.encode(text)
        assert not matcher.is_error(), matcher.get_error()
        return all(token in allowed(matcher) and matcher.consume_token(token) for token in [*tokens, self.end])

    def babble(self, grammar, rng, weights=None):
        matcher, tokens = new_matcher(self.vocabulary, grammar.source), []
        while (token := _choice(rng, allowed(matcher), weights)) != self.end:
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


def _choice(rng, tokens, weights):
    return rng.choices(tokens, [weights[token] for token in tokens])[0] if weights else rng.choice(tokens)


def allowed(matcher):
    return [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]


@cache
def model_with(markers):
    return Model(markers)
