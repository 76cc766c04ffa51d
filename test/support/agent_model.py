"""A model that is constructed to act as an agent: it thinks, calls a tool, and answers once it has the result.

Its layers add nothing, so each token decides the next, and its template ends the prompt with the cue for one line.
"""

import json
from itertools import chain, pairwise

import torch
import transformers

from support.checkpoints import build_checkpoint
from support.variants import read_tensors, rewrite

ANSWER, LOOPS, PROOF = "It is cold.", 10, "proof.txt"
ARGUMENTS = {
    "weather": {"city": "Oslo"},
    "count": {"by": 1},  # which it calls LOOPS times
    "exec_command": {"cmd": f"echo Codex > {PROOF}"},
    "Bash": {"command": f"echo Claude > {PROOF}"},
}
FLAGS = {"tool_call_parser": "qwen", "reasoning_parser": "qwen3", "served_model_name": "tiny"}
_TEMPLATE = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
  {%- if m.tool_calls %}<|{{ m.tool_calls[0].function.name }}|>{% elif m.role == 'assistant' %}<|answer|>{% endif %}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}<tool_call>{{ '\\n' ~ call.function | tojson ~ '\\n' }}</tool_call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- set known = (tools or []) | map(attribute='function.name') | select('in', NAMES) | list %}
{%- set results = messages | selectattr('role', 'eq', 'tool') | list | length %}
{%- set is_due = known and results < (LOOPS if known[0] == 'count' else 1) %}
{%- if add_generation_prompt %}<|im_start|>assistant<|{{ known[0] if is_due else 'answer' }}|>{% endif %}
""".strip()


def thought_before(name):
    return f"I need {name}."


def _lines():
    """Each line's tokens, from its cue on."""
    for name, arguments in ARGUMENTS.items():
        call = f"</think><tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        inside = call.rindex(":")  # no token is all one tag, which a grammar would take for a special token
        yield f"<|{name}|>", f"<think>{thought_before(name)}", call[:inside], call[inside:]
    yield "<|answer|>", ANSWER[:5], ANSWER[5:]


def write_agent_model(folder):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32}
    source = build_checkpoint(folder / "random", vocab_size=320, max_position_embeddings=2**17, **shape)
    tokenizer, tensors = transformers.AutoTokenizer.from_pretrained(source), read_tensors(source)
    tokenizer.add_tokens(list(chain(*_lines())))
    embeddings, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"].zero_()
    tensors["model.norm.weight"].fill_(1)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.0.{name}.weight"].zero_()
    embeddings[:] = torch.eye(32)[0]  # after any other token, it ends
    head[tokenizer.eos_token_id, 0] = 20
    steps = [step for line in _lines() for step in pairwise(tokenizer.convert_tokens_to_ids(list(line)))]
    for axis, (token, following) in enumerate(steps, 1):
        embeddings[token], head[following, axis] = torch.eye(32)[axis], 20
    model = rewrite(source, folder / "agent", tensors)
    tokenizer.chat_template = _TEMPLATE.replace("NAMES", repr(list(ARGUMENTS))).replace("LOOPS", str(LOOPS))
    tokenizer.save_pretrained(model)
    return model
