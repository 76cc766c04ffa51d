"""Tiny diffusion checkpoints, and their right answer: a plain loop over transformers' layers, with no cache."""

import functools
import re
from typing import NamedTuple

import torch
import yaml

from support.checkpoints import VOCAB_SIZE, build_checkpoint
from support.oracle import oracle_for
from support.variants import edit_json, read_tensors, rewrite

MASK = VOCAB_SIZE - 2
# transformers has none of these, so each is saved from a model of the same layers.
_SOURCES = {
    "sdar": ("qwen3", {}),
    "sdar_moe": ("qwen3_moe", {}),
    "llada2_moe": ("glm4_moe", {"attention_bias": False}),
    "llada2_dense": ("glm4_moe", {"first_k_dense_replace": 3}),
}
DIFFUSION_FAMILIES = tuple(_SOURCES)
_SHARPENING = 4  # so that some tokens are above a threshold, and others are not
_LLADA2_NAMES = (
    ("embed_tokens", "word_embeddings"),
    ("self_attn.o_proj", "attention.dense"),
    ("self_attn.q_norm", "attention.query_layernorm"),
    ("self_attn.k_norm", "attention.key_layernorm"),
    ("e_score_correction_bias", "expert_bias"),
)


class Rule(NamedTuple):
    """LowConfidence, or with `edit_threshold` JointThreshold."""

    threshold: float = 0.95
    edit_threshold: float | None = None
    max_post_edit_steps: int = 16
    penalty_lambda: float = 0.0


def with_rule(folder, rule, **more):
    is_joint = rule.edit_threshold is not None
    (path := folder / "rule.yaml").write_text(
        yaml.dump((rule._asdict() if is_joint else {"threshold": rule[0]}) | more)
    )
    return {"dllm_algorithm": "JointThreshold" if is_joint else "LowConfidence", "dllm_algorithm_config": str(path)}


class Diffusion(NamedTuple):
    folder: object
    source: object
    block: int

    def generate(self, prompt, new_tokens, rule=Rule(), choose=None):  # noqa: B008
        """Returns the reply, and the passes that each block took. `choose` takes (logits, positions)."""
        tokens, passes = list(prompt), []
        while len(tokens) < len(prompt) + new_tokens:
            tokens, count = self._fill_block(tokens, rule, choose or (lambda logits, _: (logits.argmax(-1), 1)))
            passes.append(count)
        return tokens[len(prompt) : len(prompt) + new_tokens], passes

    def reply(self, prompt, new_tokens, rule=Rule()):  # noqa: B008
        return _greedy(self, tuple(prompt), new_tokens, rule)

    def _fill_block(self, given, rule, choose):
        start = len(given) // self.block * self.block
        free = range(len(given), start + self.block)
        tokens, masked, edit_passes = [*given, *[MASK] * len(free)], set(free), 0
        for passes in range(1, 1000):
            edit_passes += not masked
            logits = self._logits(tokens)[start:].clone()
            logits[:, MASK] = -torch.inf
            for at in range(start + 1, len(tokens)):
                logits[at - start, tokens[at - 1]] -= rule.penalty_lambda
            chosen, temperature = choose(logits, torch.arange(start, len(tokens)))
            odds = (logits / temperature).softmax(-1)
            best = {at: (float(odds[at - start, chosen[at - start]]), int(chosen[at - start])) for at in free}
            changed = {at for at in masked if best[at][0] > rule.threshold}
            if masked and not changed:
                changed = {max(sorted(masked), key=lambda at: best[at][0])}
            if rule.edit_threshold is not None:
                written = (at for at in free if at not in masked and best[at][1] != tokens[at])
                changed |= {at for at in written if best[at][0] > rule.edit_threshold}
            tokens, masked = [best[at][1] if at in changed else t for at, t in enumerate(tokens)], masked - changed
            may_edit = rule.edit_threshold is not None and edit_passes < rule.max_post_edit_steps
            if not masked and not (changed and may_edit):
                return tokens, passes
        raise AssertionError("the block never ends")

    @torch.inference_mode()
    def _logits(self, tokens):
        blocks = torch.arange(len(tokens)) // self.block
        mask = torch.zeros(len(tokens), len(tokens)).masked_fill(blocks[None] > blocks[:, None], -torch.inf)
        return oracle_for(self.source).model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0]


@functools.cache
def _greedy(model, prompt, new_tokens, rule):
    return model.generate(prompt, new_tokens, rule)[0]


def build_diffusion(folder, family="sdar", block=4, **overrides):
    source_family, settings = _SOURCES[family]
    source = build_checkpoint(folder / "source", source_family, **settings | overrides)
    tensors = read_tensors(source)
    tensors["lm_head.weight"] *= _SHARPENING
    source = rewrite(source, folder / "sharp", tensors)
    keys = {"model_type": family, "architectures": None, "block_size": block, "mask_token_id": MASK}
    if source_family != "glm4_moe":
        return Diffusion(rewrite(source, folder / "model", tensors, **keys), source, block)
    model = rewrite(source, folder / "model", _as_llada2(tensors), **keys)
    own = {"model_type": "llada2_moe", "num_shared_experts": 1, "score_function": "sigmoid"}
    own |= {"num_experts": None, "use_qkv_bias": True} if family == "llada2_dense" else {"num_experts": 8}
    edit_json(model / "config.json", ("n_routed_experts", "n_shared_experts", "attention_bias"), **own)
    return Diffusion(model, source, block)


def _as_llada2(tensors):
    tensors = dict(tensors)
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attention.query_key_value")] = torch.cat(parts)
    return {
        functools.reduce(lambda name, pair: re.sub(*pair, name), _LLADA2_NAMES, name): tensor
        for name, tensor in tensors.items()
    }
