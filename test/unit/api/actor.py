"""A real front end over a back end that says its lines, one token at a time, as far as a grammar lets it."""

import asyncio
from contextlib import contextmanager

import openai
from msgspec.structs import replace

from baton.core.messages import Finish, FinishReason, Load, Output, Weights
from baton.server.frontend import Frontend, FrontendOptions
from baton.server.local import LocalWorker
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.relay import relay_router
from baton.server.types import ModelCard
from baton.utils.grammar import new_matcher, open_vocabulary
from baton.utils.modes import Mode
from baton.utils.tasks import spawn
from unit.text.replies import END, VOCAB_SIZE, text_files

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %};"
    "{% endfor %}assistant:"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
)
CARD = ModelCard("tiny", "", "", "llama", (), VOCAB_SIZE, 4096, (), {})
FORBIDDEN = "abort"  # the finish reason of a sample whose line the grammar does not allow


class Stage:
    """The back end, and what a test needs around it."""

    refusal = None
    is_healthy = True
    is_frozen = is_updating = False
    is_paused = False
    weights = Weights()
    weight_version = weights.version
    load = Load()
    loads = (load,)

    def __init__(self):
        self.on_state_change, self.on_cache_events = set(), []
        files = text_files(template=TEMPLATE)
        self.frontend = Frontend(
            self, CARD, files, Observer(Metrics("tiny", Mode.UNIFIED, self), ObserverOptions()), FrontendOptions()
        )
        self.relay = relay_router(LocalWorker(self.frontend, self, {}, {}), "")
        self._vocabulary = open_vocabulary(files.tokenizer_json, VOCAB_SIZE, self.frontend.tokenizer.eos_token_ids)

    @contextmanager
    def open_to(self, server):
        self.server = server
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as self.client:
            yield

    def reset(self, *lines, **parsers):
        """Sample i says line i, or the last."""
        self.lines, self.submits, self.aborts = lines or ("",), [], []
        self.frontend.card = replace(CARD, **parsers)

    @property
    def prompt(self):
        return self.frontend.tokenizer.decode(self.submits[-1].prompt, skip_special_tokens=False)

    def open(self, submit, sink):
        self.submits.append(submit)
        outputs = [pair for sample in submit.samples for pair in enumerate(self._say(submit, sample))]
        spawn(_play([output for _, output in sorted(outputs, key=lambda pair: pair[0])], sink))

    def abort(self, abort):
        self.aborts.append(abort)

    def _say(self, submit, sample):
        tokens = self.frontend.tokenizer.encode(self.lines[min(sample, len(self.lines) - 1)] + END)
        grammar = submit.params.grammar
        matcher = grammar and new_matcher(self._vocabulary, grammar.source)
        for position, token in enumerate(tokens):
            if matcher and not matcher.consume_token(token):
                yield Output(submit.id, sample, finish=Finish(FinishReason.ABORT))
                return
            finish = Finish(FinishReason.LENGTH) if position + 1 == submit.params.max_new_tokens else None
            finish = Finish(FinishReason.STOP, token) if position + 1 == len(tokens) else finish
            yield Output(submit.id, sample, (token,), finish=finish)
            if finish:
                return

    def chat(self, messages=({"role": "user", "content": "hi"},), **fields):
        """Each choice as (reasoning, content, calls, finish reason), once it is clear that a stream says the same."""
        request = {"model": "tiny", "messages": messages, "extra_body": fields}
        plain = self.client.chat.completions.create(**request).choices
        self.deltas = [[] for _ in plain]
        finishes = [[] for _ in plain]
        for chunk in self.client.chat.completions.create(**request, stream=True):
            (choice,) = chunk.choices
            self.deltas[choice.index].append(choice.delta)
            finishes[choice.index] += filter(None, [choice.finish_reason])
        choices = [(*_joined([choice.message]), choice.finish_reason) for choice in plain]
        assert choices == [(*_joined(deltas), *ends) for deltas, ends in zip(self.deltas, finishes, strict=True)]
        return choices


async def _play(outputs, sink):
    """Gives the reader its turn after each, as what it has not read is merged."""
    for output in outputs:
        sink(output)
        await asyncio.sleep(0)


def _joined(messages):
    reasoning, content, calls, ids = "", "", [], set()
    for message in messages:
        reasoning += getattr(message, "reasoning_content", "")
        content += message.content or ""
        for call in message.tool_calls or ():
            if call.id is not None:
                assert call.id not in ids and call.type == "function"
                ids.add(call.id)
                calls.append([call.function.name, ""])
            assert getattr(call, "index", len(calls) - 1) == len(calls) - 1
            calls[-1][1] += call.function.arguments
    return reasoning, content, [tuple(call) for call in calls]
